/* Several NICs. */
#include "base/clock.h"
#include "pattern.h"
#include "rank.h"

#include <stdlib.h>

enum { CHUNKS = 24 };
#define CHUNK_SIZE (2 * MIB + 5)

static void check_chunk(parcel *p, void *count)
{
    uint64_t number = atomic_fetch_add((atomic_ulong *)count, 1);
    CHECK(pattern_holds(parcel_chunks(p)->data, CHUNK_SIZE, number));
    if (number == CHUNKS / 3 && getenv("TEST_MIDWAY"))
        CHECK(system(getenv("TEST_MIDWAY")) == 0); // NOLINT(cert-env33-c): the test's own command
}

static bool has_striped(void)
{
    return counter("bytes_read_striped") > CHUNK_SIZE;
}

static void say_if_striped(parcel *p, void *arg)
{
    (void)arg;
    OK(parcel_reply(p, &(parcel_message){.body = "y", .body_size = has_striped()}, &error));
}

/* A rail that is still connecting is passed over, so cutting it then would show nothing. */
static void bring_rails_into_use(parcel_chunk chunk)
{
    parcel_message question = {1, 2, .chunks = &chunk, .chunk_count = 1};
    for (size_t is_striped = 0, count = 0; !is_striped; count++) {
        parcel *reply = NULL;
        CHECK(count < 10000);
        OK(parcel_call_wait(port, &question, &reply, PATIENCE_MS, &error));
        is_striped = parcel_body_size(reply);
        parcel_release(reply);
    }
}

static bool has_all(void *count)
{
    return *(atomic_ulong *)count == CHUNKS;
}

/* Rank 1 runs $TEST_MIDWAY in mid-stream, and at the end says how the bytes came. */
SCENARIO(stream_is_striped)
{
    static atomic_ulong count;
    static atomic_ulong chatter;
    static unsigned char bytes[CHUNKS][CHUNK_SIZE];
    create("");
    OK(parcel_on(port, 1, check_chunk, &count));
    OK(parcel_on(port, 2, say_if_striped, NULL));
    OK(parcel_on(port, 3, count_parcel, &chatter));
    start();
    uint64_t too_late = deadline_after(PATIENCE_MS);
    if (rank == 0 && getenv("TEST_MIDWAY"))
        bring_rails_into_use(parcel_chunk_of(bytes[0], CHUNK_SIZE));
    for (size_t i = 0; rank == 0 && i < CHUNKS; i++) {
        parcel_chunk chunk = parcel_chunk_of(bytes[i], CHUNK_SIZE);
        pattern_fill(bytes[i], CHUNK_SIZE, i);
        post((parcel_message){1, 1, .chunks = &chunk, .chunk_count = 1,
                              .completion = count_success(&count)});
    }
    while (rank == 1 && getenv("TEST_CHATTERS") &&
           parcel_wait(port, has_all, &count, BRIEF_MS, NULL) == PARCEL_ETIMEDOUT) {
        CHECK(clock_now() < too_late);
        OK(parcel_send(port, 0, 3, NULL, 0));
        OK(parcel_flush(port, 0, PATIENCE_MS, &error));
    }
    drain();
    CHECK_EQUAL(count, CHUNKS);
    if (rank == 1)
        printf("%s, %u rails lost\n", has_striped() ? "striped" : "on one rail",
               (unsigned)counter("rails_lost"));
}

SCENARIO(each_rank_names_its_nic)
{
    char nic[64];
    create("");
    start();
    OK(parcel_get(port, "nic", nic, sizeof nic));
    printf("%s\n", nic);
}

static bool has_lost_its_peer(void *arg)
{
    (void)arg;
    return parcel_peer_state(port, 1 - rank, NULL) != 0;
}

/* After $TEST_MIDWAY only the liveness connection works. The window would take long to fill. */
SCENARIO(sender_of_a_trickle_finds_a_dead_path)
{
    static atomic_ulong count;
    create("stall_timeout=1s");
    OK(parcel_on(port, 1, count_parcel, &count));
    start();
    if (rank == 0) {
        OK(parcel_send(port, 1, 1, NULL, 0));
        drain();
        CHECK(system(getenv("TEST_MIDWAY")) == 0); // NOLINT(cert-env33-c): the test's own command
        for (int sent = 0; parcel_wait(port, has_lost_its_peer, NULL, 2 * BRIEF_MS, NULL) < 0;
             sent++)
            CHECK(sent < 50 && (parcel_send(port, 1, 1, NULL, 0) == 0 || has_lost_its_peer(NULL)));
    } else {
        (void)!parcel_drain(port, PATIENCE_MS, NULL);
        OK(parcel_wait(port, has_lost_its_peer, NULL, PATIENCE_MS, &error));
    }
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, "nothing has got through");
    port = NULL;
}
