/* Lent chunks: fetched by range, kept, withdrawn, and flushed until they have landed. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <sys/mman.h>

enum { KEEP, FETCH, COUNT, MOST_KEPT = 1024 };

static parcel *kept[MOST_KEPT];
static atomic_ulong kept_count, done, cancelled;
static unsigned char *target;

static void keep(parcel *p, void *arg)
{
    (void)arg;
    CHECK((kept[kept_count] = parcel_keep(p)) != NULL);
    kept_count++;
}

static void fetch(parcel *p, void *arg)
{
    (void)arg;
    OK(parcel_fetch(p, &(parcel_chunk){.data = target, .size = parcel_chunks(p)->size}, 1,
                    &(parcel_completion){0}, &error));
}

static unsigned char *filled(size_t size, uint64_t seed)
{
    unsigned char *bytes = malloc(size);
    CHECK(bytes);
    pattern_fill(bytes, size, seed);
    return bytes;
}

static void start_keeping(const char *settings)
{
    create_service(settings);
    OK(parcel_on_body(port, KEEP, keep, NULL));
    OK(parcel_on_body(port, FETCH, fetch, NULL));
    OK(parcel_on(port, COUNT, count_parcel, &done));
    start();
}

static void lend(parcel_action action, const void *data, size_t size, parcel_completion completion)
{
    parcel_chunk chunk = parcel_chunk_of(data, size);
    post((parcel_message){1, action, .chunks = &chunk, .chunk_count = 1, .completion = completion});
}

/* Some are fetched before the next pass, while they are still in their packets, and some after. */
SCENARIO(kept_chunks_survive_their_packets)
{
    enum { SIZE = 3000, PARCELS = 40 };
    unsigned char *bytes = filled(PARCELS * SIZE, rank);
    start_keeping("");
    for (size_t i = 0; i < PARCELS && rank == 0; i++)
        lend(KEEP, bytes + i * SIZE, SIZE, count_success(&done));
    for (size_t i = 0; i < PARCELS && rank == 1; i++) {
        await_count(&kept_count, i + 1);
        for (size_t passes = 0; passes < i % 2 * 50; passes++)
            OK(parcel_progress(port, 0));
        parcel_completion completion = count_success(&done);
        OK(parcel_fetch(kept[i], &(parcel_chunk){.data = bytes + i * SIZE, .size = SIZE}, 1,
                        &completion, &error));
        parcel_release(kept[i]);
    }
    drain();
    CHECK(done == PARCELS && pattern_holds(bytes, PARCELS * SIZE, 0));
    free(bytes);
}

SCENARIO(any_range_goes_into_any_pieces)
{
    enum { PAGE = 16 * 1024, PAGES = 50, SIZE = PAGE * PAGES, SKIPPED = 100 };
    unsigned char *source = filled(SIZE, 1);
    unsigned char *copy = filled(SIZE, 2);
    parcel_chunk pages[PAGES];
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = parcel_chunk_of(source + i * PAGE, PAGE);
    start_keeping("read_size=1M");
    parcel_completion completion = count_success(&done);
    if (rank == 0) {
        uint64_t before = counter("registrations_on_demand");
        post((parcel_message){1, KEEP, .chunks = pages, .chunk_count = PAGES,
                              .completion = completion});
        CHECK_AT_MOST(counter("registrations_on_demand") - before, 1);
        await_inside("fetched");
        CHECK_EQUAL(done, 0); /* since more ranges could follow */
        signal_outside("checked");
    } else {
        await_count(&kept_count, 1);
        parcel_chunk back[] = {parcel_chunk_of(copy + 70001, 9), parcel_chunk_of(NULL, SKIPPED),
                               parcel_chunk_of(copy + 70010 + SKIPPED, SIZE - 70010 - SKIPPED)};
        FAILS(parcel_fetch_range(kept[0], 70002, back, 3, &completion, &error), PARCEL_EINVAL,
              "beyond the chunks");
        OK(parcel_fetch_range(kept[0], 70001, back, 3, &completion, &error));
        await_count(&done, 1);
        CHECK(memcmp(copy + 70010, source + 70010, SKIPPED) != 0);
        OK(parcel_fetch_range(kept[0], 0, &(parcel_chunk){.data = copy, .size = 70010 + SKIPPED}, 1,
                              &completion, &error));
        await_count(&done, 2);
        CHECK(pattern_holds(copy, SIZE, 1));
        if (size_option("read_size") == MIB)
            CHECK_AT_MOST(counter("reads"), 8);
        signal_outside("fetched");
        await_inside("checked");
        parcel_release(kept[0]);
    }
    drain();
    free(source);
    free(copy);
}

/* Memory that cannot be written to, which some providers will not register. */
SCENARIO(read_only_chunks_are_sent)
{
    unsigned char *bytes =
        mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pattern_fill(bytes, MIB, rank);
    target = bytes;
    start_keeping("");
    if (rank == 0) {
        CHECK(mprotect(bytes, MIB, PROT_READ) == 0);
        lend(FETCH, bytes, MIB, count_success(&done));
    }
    drain();
    CHECK(pattern_holds(bytes, MIB, 0));
}

static void check_target(parcel *p, void *arg)
{
    (void)arg;
    CHECK(pattern_holds(target, 16 * MIB, *(const uint64_t *)parcel_body(p)));
}

SCENARIO(flush_can_wait_for_fetches_too)
{
    target = filled(16 * MIB, 0);
    start_keeping("");
    OK(parcel_on(port, 9, check_target, NULL));
    barrier();
    for (uint64_t seed = 1; seed <= 3 && rank == 0; seed++) {
        pattern_fill(target, 16 * MIB, seed);
        post((parcel_message){1, FETCH, .chunks = &(parcel_chunk){.data = target, .size = 16 * MIB},
                              .chunk_count = 1});
        OK(parcel_flush_fetches(port, 1, PATIENCE_MS, &error));
        OK(parcel_send(port, 1, 9, &seed, sizeof seed));
    }
    drain();
    free(target);
}

static void expect_withdrawal(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(failure && failure->code == PARCEL_ECANCELED && strstr(failure->text, "withdrawn"));
    cancelled++;
}

static void count_release(void *arg)
{
    (void)arg;
    cancelled++;
}

/* The first has been kept unfetched. The second is withdrawn before its receiver has looked. */
SCENARIO(withdrawn_buffers_come_back_from_a_healthy_peer)
{
    target = filled(MIB, 1);
    start_keeping("");
    barrier();
    if (rank == 0) {
        lend(KEEP, target, MIB, (parcel_completion){.done = expect_withdrawal, .arg = target});
        await_inside("kept");
        lend(KEEP, target, MIB, (parcel_completion){.done = expect_withdrawal, .arg = target});
        CHECK(parcel_withdraw(port, 1, &done, 0) == 0 &&
              parcel_withdraw(port, 1, target, PATIENCE_MS) == 2);
        signal_outside("asked");
        await_count(&cancelled, 2);
        OK(parcel_send(port, 1, COUNT, NULL, 0));
    } else {
        await_count(&kept_count, 1);
        signal_outside("kept");
        await_outside("asked");
        await_count(&done, 1);
        FAILS(parcel_fetch(kept[0], &(parcel_chunk){.data = target, .size = MIB}, 1,
                           &(parcel_completion){0}, &error),
              PARCEL_ECANCELED, "withdrawn");
        while (kept_count > 0)
            parcel_release(kept[--kept_count]);
    }
    drain();
    CHECK_EQUAL(peers_lost, 0);
    free(target);
}

static bool waits_for_credit(void)
{
    char text[4096] = "";
    FILE *memory = fmemopen(text, sizeof text - 1, "w");
    CHECK(memory);
    OK(parcel_report(port, "state", memory));
    fclose(memory);
    return strstr(text, "[waits for credit]") != NULL;
}

/* Rank 1 polls, but keeps all that comes, so the later parcels never leave rank 0. Each fits a
 * packet, since a chunk that is left to be read takes no credit. */
SCENARIO(withdrawn_parcels_that_wait_for_credit_come_back)
{
    start_keeping("receive_budget=4M,channels=1");
    size_t size = min_u64(12000, size_option("packet_size") * 3 / 4);
    uint64_t sends = min_u64(750 * KIB / size, MOST_KEPT);
    target = filled(size, 1);
    barrier();
    for (uint64_t i = 0; i < sends && rank == 0; i++)
        lend(KEEP, target, size, (parcel_completion){.release = count_release, .arg = target});
    if (rank == 0) {
        await_inside("kept");
        for (uint64_t deadline = deadline_after(PATIENCE_MS / 2); !waits_for_credit();)
            CHECK(parcel_progress(port, 1) >= 0 && clock_now() < deadline);
        CHECK(parcel_withdraw(port, 1, target, PATIENCE_MS) > 0);
        await_count(&cancelled, sends);
        memset(target, 0, size);
        signal_outside("returned");
    } else {
        await_count(&kept_count, 1);
        signal_outside("kept");
        await_inside("returned");
        OK(parcel_on_body(port, KEEP, NULL, NULL));
        OK(parcel_on_body(port, KEEP, count_parcel, &done));
        while (kept_count > 0)
            parcel_release(kept[--kept_count]);
    }
    drain();
    CHECK_EQUAL(peers_lost, 0);
    free(target);
}

SCENARIO(withdrawn_chunk_comes_back_after_a_range_was_read)
{
    target = filled(MIB, 1);
    start_keeping("");
    barrier();
    if (rank == 0) {
        lend(KEEP, target, MIB, (parcel_completion){.done = expect_withdrawal, .arg = target});
        await_inside("read");
        CHECK(parcel_withdraw(port, 1, target, PATIENCE_MS) == 1);
        await_count(&cancelled, 1);
        OK(parcel_send(port, 1, COUNT, NULL, 0));
    } else {
        parcel_completion completion = count_success(&done);
        parcel_chunk piece = {.data = target, .size = 64};
        await_count(&kept_count, 1);
        OK(parcel_fetch_range(kept[0], 0, &piece, 1, &completion, &error));
        await_count(&done, 1);
        signal_outside("read");
        await_count(&done, 2);
        FAILS(parcel_fetch_range(kept[0], 0, &piece, 1, &completion, &error), PARCEL_ECANCELED,
              "withdrawn");
        parcel_release(kept[0]);
    }
    drain();
    CHECK_EQUAL(peers_lost, 0);
    free(target);
}

SCENARIO(flush_of_fetches_reports_a_peer_that_was_lost_with_them)
{
    target = filled(MIB, 1);
    start_keeping("");
    barrier();
    if (rank == 0) {
        lend(KEEP, target, MIB, (parcel_completion){.release = count_release});
        OK(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error));
        OK(parcel_evict(port, 1, "it is too slow", &error));
        await_count(&cancelled, 1);
        OK(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error));
        FAILS(parcel_flush_fetches(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error), PARCEL_EPEER,
              "too slow");
    } else {
        await_count(&peers_lost, 1);
        parcel_release(kept[0]);
    }
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    free(target);
}

enum { SENDS = 8 };

/* One lent buffer for many sends, and one large transfer. Rank 1 stays away meanwhile, since a
 * registration ends with the last send that has it. */
static void lend_one_buffer_many_times(void)
{
    target = filled(16 * MIB, rank);
    start_keeping("");
    barrier();
    if (rank == 0) {
        await_inside("away");
        uint64_t before = counter("registrations_on_demand");
        for (int i = 0; i < SENDS; i++)
            lend(FETCH, target, i < SENDS - 1 ? 256 * KIB : 16 * MIB, count_success(&done));
        CHECK_AT_MOST(counter("registrations_on_demand") - before, 2);
        signal_outside("lent");
    } else {
        signal_outside("away");
        await_outside("lent");
    }
    drain();
    CHECK(pattern_holds(target, 16 * MIB, 0));
    free(target);
}

SCENARIO(sends_of_one_buffer_share_a_registration)
{
    lend_one_buffer_many_times();
}

SCENARIO(transfers_take_few_registrations_and_round_trips)
{
    if (!is_provider("verbs") && !is_provider("tcp"))
        skip("the number of round trips is known only for tcp and verbs");
    lend_one_buffer_many_times();
    if (rank == 1) {
        CHECK_AT_MOST(4, counter("reads_in_flight_peak"));
        CHECK_EQUAL(counter("validity_round_trips"), 0);
    }
}
