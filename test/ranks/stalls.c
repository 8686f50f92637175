/* Peers that stall, and ranks that compute: neither may hold up anyone else. */
#include "service.h"

#include "base/clock.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { COUNT, FETCH };

static atomic_ulong handled, failed, failed_fetches;
static char *address;

/* ---- Ranks that compute ---- */

static void start_counting(const char *settings)
{
    create_service(settings);
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
}

/* Rank 0 stays out of the library until rank 1 has that many. */
static void expect_arrival_unaided(uint64_t count)
{
    if (rank == 0) {
        await_outside("arrived");
        return;
    }
    await_count(&handled, count);
    signal_outside("arrived");
}

SCENARIO(first_parcel_leaves_while_its_sender_computes)
{
    start_counting("");
    if (rank == 0)
        post((parcel_message){1, COUNT, .flags = PARCEL_NOW});
    expect_arrival_unaided(1);
}

SCENARIO(batch_leaves_while_its_sender_computes)
{
    start_counting("");
    drain();
    for (int i = 0; i < 3 && rank == 0; i++)
        OK(parcel_send(port, 1, COUNT, &i, sizeof i));
    expect_arrival_unaided(3);
}

/* The small ones need more credit than the receiver ever gives at once. */
SCENARIO(backlog_and_large_parcels_leave_while_their_sender_computes)
{
    enum { SMALL = 2000 };
    static unsigned char bytes[MIB];
    start_counting("receive_budget=8M,cross_memory=off");
    drain();
    for (int i = 0; i <= SMALL && rank == 0; i++)
        OK(parcel_send(port, 1, COUNT, bytes, i < SMALL ? 500 : sizeof bytes));
    if (rank == 0)
        signal_outside("sent");
    await_outside("sent");
    expect_arrival_unaided(SMALL + 1);
}

static bool is_true(void *arg)
{
    (void)arg;
    return true;
}

SCENARIO(wait_that_is_over_at_once_still_pushes)
{
    start_counting("");
    drain();
    for (int i = 0; i < 3 && rank == 0; i++)
        OK(parcel_send(port, 1, COUNT, NULL, 0));
    OK(parcel_wait(port, is_true, NULL, 0, &error));
    expect_arrival_unaided(3);
}

/* Rank 1 answers every parcel but the last, whose ack must leave whether or not it was delayed. */
SCENARIO(last_ack_leaves_while_its_sender_computes)
{
    enum { TURNS = 20 };
    static char bytes[1000];
    atomic_ulong returned = 0;
    parcel_chunk chunk = parcel_chunk_of(bytes, sizeof bytes);
    start_counting("");
    for (uint64_t turn = 1; turn <= TURNS; turn++) {
        await_count(&handled, turn - 1 + rank);
        if (rank == 0 || turn < TURNS)
            post((parcel_message){1 - rank, COUNT, .chunks = &chunk, .chunk_count = 1,
                                  .completion = count_success(&returned)});
    }
    if (rank == 0) {
        await_count(&returned, TURNS);
        signal_outside("returned");
    }
    await_outside("returned");
    drain();
}

static atomic_ulong packets_before_ack;

static void note_packets(parcel *p, void *count)
{
    packets_before_ack = packets();
    count_parcel(p, count);
}

/* The conversation teaches rank 1 to hold its acks for an answer. It goes on until rank 1 finds
 * that it holds one, and that answer never comes. */
SCENARIO(delayed_ack_leaves_while_its_sender_computes)
{
    static char bytes[1000];
    static atomic_ulong returned;
    parcel_chunk chunk = parcel_chunk_of(bytes, sizeof bytes);
    parcel_message message = {1 - rank, COUNT, .chunks = &chunk, .chunk_count = 1,
                              .completion = count_success(&returned)};
    uint64_t deadline = deadline_after(PATIENCE_MS);
    uint64_t turn = 0;
    create_service("");
    OK(parcel_on(port, COUNT, note_packets, &handled));
    start();
    if (counter("peers_local") > 0) {
        finish();
        skip("the local link never delays an ack");
    }
    drain();
    if (rank == 0) {
        await_inside("drained");
        while (!was_signalled("held")) {
            if (handled == turn) {
                post(message);
                turn++;
            }
            CHECK(parcel_progress(port, 1) >= 0 && clock_now() < deadline);
        }
        await_count(&returned, turn);
        signal_outside("returned");
    } else {
        signal_outside("drained");
        for (await_count(&handled, ++turn); packets() > packets_before_ack;
             await_count(&handled, ++turn))
            post(message);
        signal_outside("held");
        await_outside("returned");
        CHECK(packets() > packets_before_ack);
    }
    drain();
}

/* Each parcel is larger than the whole budget, and ranks 1 and 2 are computing. */
SCENARIO(oversize_parcel_for_a_busy_rank_holds_up_no_other)
{
    void *body = calloc(1, 2 * MIB);
    start_counting("send_budget=1M");
    barrier();
    for (parcel_peer to = 1; to < ranks && rank == 0; to++) {
        await_inside(to == 1 ? "1 computes" : "2 computes");
        OK(parcel_send_wait(port, to, COUNT, body, 2 * MIB, PATIENCE_MS, &error));
    }
    if (rank == 3) {
        await_count(&handled, 1);
        signal_outside("arrived");
    } else if (rank == 0) {
        await_inside("arrived");
    } else {
        signal_outside(rank == 1 ? "1 computes" : "2 computes");
        await_outside("arrived");
    }
    drain();
    free(body);
}

/* ---- Guests that stop ---- */

static void count_failure(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(failure && failure->code == PARCEL_EPEER && strstr(failure->text, "evicted"));
    failed++;
}

static parcel_peer last_guest;

static void watch(const parcel_event *event, void *arg)
{
    (void)arg;
    if (event->kind == PARCEL_EVENT_PEER_JOINED)
        last_guest = event->peer;
    if (event->kind == PARCEL_EVENT_FETCH_FAILED)
        failed_fetches += event->peer == last_guest && event->error->code == PARCEL_EPEER;
}

static void fetch_with_no_done(parcel *p, void *into)
{
    OK(parcel_fetch(p, &(parcel_chunk){.data = into, .size = 32 * MIB}, 1, &(parcel_completion){0},
                    &error));
    handled++;
}

static void lend_and_stop(void)
{
    static char lent[32 * MIB];
    parcel_chunk chunk = parcel_chunk_of(lent, sizeof lent);
    await_outside("listening");
    create_service("cross_memory=off");
    start();
    parcel_peer server = connect_to(address);
    census_of(server);
    post((parcel_message){server, FETCH, .flags = PARCEL_NOW, .chunks = &chunk, .chunk_count = 1,
                          .completion = count_success(&handled)});
    raise(SIGSTOP);
}

/* The guests stay stopped throughout, in the middle of transfers both ways. */
SCENARIO(evicted_guests_hold_nothing)
{
    enum { GUESTS = 2 };
    pid_t guests[GUESTS];
    void *bytes = calloc(1, 32 * MIB);
    parcel_chunk chunk = parcel_chunk_of(bytes, 32 * MIB);
    skip_on_shm();
    address = shared_memory(64);
    for (int i = 0; i < GUESTS; i++)
        guests[i] = spawn(lend_and_stop);
    create_service("peer_timeout=off,listen=127.0.0.1:0,cross_memory=off");
    OK(parcel_on_body(port, FETCH, fetch_with_no_done, bytes));
    OK(parcel_watch(port, watch, NULL));
    start();
    OK(parcel_get(port, "address", address, 64));
    uint64_t descriptors = descriptors_but_eventfds();
    signal_outside("listening");
    await_count(&handled, GUESTS);
    parcel_peer first = last_guest == (UINT64_C(1) << 32 | 1) ? last_guest + 1 : last_guest - 1;
    for (int i = 0; i < GUESTS; i++)
        for (int sends = 0; sends < 2; sends++)
            post((parcel_message){i ? last_guest : first, COUNT, .chunks = &chunk, .chunk_count = 1,
                                  .completion = {.done = count_failure, .arg = bytes}});
    FAILS(parcel_evict(port, 0, "", &error), PARCEL_EINVAL, "itself");
    OK(parcel_evict(port, first, "it is too slow", &error));
    CHECK(parcel_withdraw(port, PARCEL_ALL_PEERS, bytes, BRIEF_MS) == 2);
    await_count(&failed, 2 * GUESTS);
    await_count(&failed_fetches, 1);
    FAILS(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error), PARCEL_EPEER, "evicted");
    for (uint64_t deadline = deadline_after(PATIENCE_MS);
         counter("guests") > 0 || descriptors_but_eventfds() > descriptors;)
        CHECK(parcel_progress(port, 1) >= 0 && clock_now() < deadline);
    CHECK(counter("backlog_bytes") == 0 && counter("held_bytes") == 0);
    for (int i = 0; i < GUESTS; i++)
        kill_and_reap(guests[i], SIGKILL);
    free(bytes);
}

static void offer_and_stop(void)
{
    static char lent[2 * MIB];
    await_outside("listening");
    create_service("cross_memory=off,peer_timeout=off");
    start();
    parcel_peer server = connect_to(address);
    census_of(server);
    OK(parcel_send(port, server, FETCH, NULL, 0));
    await_inside("computing");
    post((parcel_message){server, COUNT, 0, PARCEL_NOW, lent, sizeof lent,
                          .completion = count_success(&handled)});
    raise(SIGSTOP);
}

static void offer_and_wait(void)
{
    static char lent[2 * MIB];
    await_outside("all wait");
    create_service("cross_memory=off");
    start();
    post((parcel_message){connect_to(address), COUNT, 0, PARCEL_NOW, lent, sizeof lent,
                          .completion = count_success(&handled)});
    await_count(&handled, 1);
    finish();
}

/* Each parcel needs the lease, which a stopped guest keeps for half a second. The count of those
 * that have had it shows whether the healthy guest had to wait for them all. */
SCENARIO(stopped_guests_waits_for_the_lease_do_not_add_up)
{
    enum { STOPPED = 16 };
    static atomic_ulong connected;
    pid_t guests[STOPPED];
    if (is_slow_machine())
        skip("a healthy guest takes several leases to start here");
    skip_on_shm();
    address = shared_memory(64);
    for (int i = 0; i < STOPPED; i++)
        guests[i] = spawn(offer_and_stop);
    pid_t healthy = spawn(offer_and_wait);
    start_counting("peer_timeout=off,listen=127.0.0.1:0,cross_memory=off,receive_budget=2M");
    OK(parcel_on(port, FETCH, count_parcel, &connected));
    OK(parcel_get(port, "address", address, 64));
    signal_outside("listening");
    await_count(&connected, STOPPED);
    signal_outside("computing");
    for (int i = 0; i < STOPPED; i++)
        CHECK(waitpid(guests[i], NULL, WUNTRACED) == guests[i]);
    signal_outside("all wait");
    await_count(&handled, 1);
    CHECK_AT_MOST(counter("held_bytes"), STOPPED * 2 * MIB * 3 / 4);
    for (int i = 0; i < STOPPED; i++)
        kill_and_reap(guests[i], SIGKILL);
    for (uint64_t end = deadline_after(PATIENCE_MS); counter("guests") > 0;)
        CHECK(parcel_progress(port, 1) >= 0 && clock_now() < end);
    reap(healthy);
}

/* libfabric's shm has room for 256 addresses in its whole life. */
SCENARIO(a_server_outlasts_hundreds_of_guests)
{
    char at[64];
    create_service("listen=127.0.0.1:0,pollers=1");
    start();
    OK(parcel_get(port, "address", at, sizeof at));
    parcel_port *server = port;
    create("");
    start();
    for (int guest = 0; guest < (is_slow_machine() ? 20 : 300); guest++) {
        parcel_peer peer = connect_to(at);
        FAILS(parcel_call_wait(port, &(parcel_message){.to = peer, .action = COUNT}, NULL,
                               PATIENCE_MS, &error),
              PARCEL_ENOACTION, NULL);
        OK(parcel_disconnect(port, peer, PATIENCE_MS, &error));
    }
    finish();
    port = server;
}

SCENARIO(time_outs_say_what_often_lies_behind_them)
{
    create("min_ranks=2");
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_EJOB, "min_ranks is 2");
    finish();
    start_counting("");
    FAILS(parcel_wait(port, NULL, NULL, 1, &error), PARCEL_ETIMEDOUT, "a job of one");
    OK(parcel_send(port, 0, 77, NULL, 0));
    FAILS(parcel_flush(port, 0, PATIENCE_MS, &error), PARCEL_ENOACTION, "77");
    FAILS(parcel_wait(port, NULL, NULL, 1, &error), PARCEL_ETIMEDOUT,
          "action 77, which had no handler");
}
