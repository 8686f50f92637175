/* Starting, closing, and what the library leaves behind. */
#include "rank.h"

#include "pattern.h"

#include <signal.h>
#include <unistd.h>

enum { COUNT, FORWARD, STOP, TOTALS };

static atomic_ulong handled, completed;

SCENARIO(first_contact_between_all_ranks)
{
    create("");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    barrier();
    for (parcel_peer to = 0; to < ranks; to++)
        if (to != rank)
            OK(parcel_send(port, to, COUNT, "12345678", 8));
    await_count(&handled, ranks - 1);
    finish();
    CHECK_EQUAL(handled, ranks - 1);
}

/* Rank 1 makes no progress until rank 0's sends have all returned. */
SCENARIO(send_to_an_absent_rank_does_not_block)
{
    static unsigned char bytes[MIB];
    create("");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    if (rank == 0) {
        OK(parcel_send(port, 1, COUNT, bytes, 8));
        OK(parcel_send(port, 1, COUNT, bytes, sizeof bytes));
        parcel_push(port);
        OK(parcel_progress(port, 0));
        signal_outside("sent");
    }
    await_outside("sent");
    CHECK_EQUAL(handled, 0);
    finish();
    CHECK_EQUAL(handled, 2 * rank);
}

SCENARIO(different_providers_are_refused)
{
    if (getenv("TEST_HOSTS"))
        skip("shm cannot start in a job that spans hosts");
    create(rank == 0 ? "provider=shm" : "provider=tcp");
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_EJOB,
          rank == 0 ? "but this port uses shm" : "rank 0 uses provider shm");
}

SCENARIO(wrong_job_key_is_refused)
{
    setenv("PARCEL_KEY", "0123456789abcdef0123456789abcdef", 1);
    create("");
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_EREFUSED,
          "another access key (PARCEL_KEY)");
}

static atomic_ulong forwarded;

static void forward(parcel *p, void *arg)
{
    uint64_t hops = *(const uint64_t *)parcel_body(p) - 1;
    (void)arg;
    handled++;
    if (hops == 0)
        return;
    forwarded++;
    OK(parcel_send(port, pattern_mix(hops, forwarded) % ranks, FORWARD, &hops, sizeof hops));
}

static void add_up(parcel *p, void *sum)
{
    *(uint64_t *)sum += *(const uint64_t *)parcel_body(p);
}

/* Each round's port closes while parcels are still hopping, and the next carries the count. */
SCENARIO(close_waits_for_forwarded_parcels)
{
    enum { HOPS = 20, TOKENS = 5 };
    uint64_t rounds = quick_or_thorough(is_slow_machine() ? 1 : 5, 300);
    uint64_t sum = 0;
    for (uint64_t round = 0; round < rounds; round++) {
        create(round % 2 ? "pollers=1" : "");
        OK(parcel_on(port, FORWARD, forward, NULL));
        start();
        for (int token = 0; token < TOKENS; token++)
            OK(parcel_send(port, (rank + 1) % ranks, FORWARD, &(uint64_t){HOPS}, sizeof(uint64_t)));
        compute_for(pattern_mix(test_seed() + round, rank) % 20);
        finish();
    }
    create("");
    OK(parcel_on(port, TOTALS, add_up, &sum));
    start();
    OK(parcel_send(port, 0, TOTALS, &(uint64_t){handled}, sizeof(uint64_t)));
    finish();
    CHECK_EQUAL(sum, rank == 0 ? rounds * ranks * TOKENS * HOPS : 0);
}

static void check_last_words(parcel *p, void *shape)
{
    CHECK(shape_matches(*(struct shape *)shape, p));
    handled++;
}

SCENARIO(last_parcel_before_close_arrives)
{
    for (uint64_t round = 0; round < quick_or_thorough(4, 500); round++) {
        struct shape shape = {.seed = round, .body_size = round % 2 ? MIB : 16};
        create("");
        OK(parcel_on(port, COUNT, check_last_words, &shape));
        start();
        if (rank == 0) {
            compute_for(pattern_mix(test_seed(), round) % 200);
        } else {
            struct cargo *cargo = cargo_create(shape);
            parcel_message message = cargo_message(cargo);
            cargo_fill(cargo);
            if (round % 4 < 2)
                message.completion = count_success(&completed);
            completed = 0;
            post(message);
            await_count(&completed, round % 4 < 2);
            cargo_destroy(cargo);
        }
        finish();
        CHECK_EQUAL(handled, rank == 0 ? (round + 1) * (ranks - 1) : 0);
    }
}

static void request_stop(parcel *p, void *arg)
{
    (void)p, (void)arg;
    parcel_stop(port);
}

SCENARIO(handler_can_request_shutdown)
{
    create(rank == 0 ? "" : "pollers=1");
    OK(parcel_on(port, STOP, request_stop, NULL));
    start();
    OK(parcel_send(port, 1 - rank, STOP, NULL, 0));
    FAILS(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error), PARCEL_ESTOPPED, NULL);
    FAILS(parcel_progress(port, PATIENCE_MS), PARCEL_ESTOPPED, NULL);
}

struct ending {
    int outcomes, releases;
};

static void on_cut_off(const parcel_error *failure, void *arg)
{
    struct ending *ending = arg;
    CHECK(failure && failure->code == PARCEL_ECLOSED && failure->peer == 1 &&
          ending->releases == 0);
    FAILS(parcel_send(port, 1, COUNT, NULL, 0), PARCEL_ESTATE, NULL);
    ending->outcomes++;
}

static void on_released(void *ending)
{
    ((struct ending *)ending)->releases++;
}

SCENARIO(close_fails_what_is_left)
{
    static unsigned char bytes[MIB];
    static struct ending endings[100];
    create("");
    start();
    barrier();
    if (rank == 0) {
        await_outside("absent");
        for (size_t i = 0; i < count_of(endings); i++)
            post((parcel_message){.to = 1,
                                  .body = bytes,
                                  .body_size = (size_t)1 << i % 18,
                                  .completion = {on_cut_off, on_released, &endings[i]}});
        FAILS(parcel_close(port, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "unfinished transfers");
        for (size_t i = 0; i < count_of(endings); i++)
            CHECK(endings[i].outcomes == 1 && endings[i].releases == 1);
        signal_outside("closed");
    } else {
        signal_outside("absent");
        await_outside("closed");
        CHECK(parcel_close(port, BRIEF_MS, NULL) < 0);
    }
    port = NULL;
}

static void on_fetch_failed(const parcel_error *failure, void *arg)
{
    CHECK(failure);
    count_parcel(NULL, arg);
}

static void keep_in(parcel *p, void *place)
{
    *(parcel **)place = parcel_keep(p);
    handled++;
}

/* Rank 0 closes, gets its buffer back and reuses it. Only then does rank 1 read it. */
SCENARIO(buffer_taken_back_is_never_accepted)
{
    static unsigned char bytes[MIB];
    parcel *kept = NULL;
    create("");
    OK(parcel_on_body(port, COUNT, keep_in, &kept));
    start();
    if (rank == 0) {
        parcel_chunk chunk = {.data = bytes, .size = sizeof bytes};
        post((parcel_message){.to = 1,
                              .chunks = &chunk,
                              .chunk_count = 1,
                              .completion = {.done = on_fetch_failed, .arg = &completed}});
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        FAILS(parcel_close(port, 0, &error), PARCEL_ETIMEDOUT, NULL);
        memset(bytes, 0xee, sizeof bytes);
        signal_outside("reused");
        await_outside("read");
    } else {
        await_count(&handled, 1);
        await_inside("reused");
        parcel_completion completion = {.done = on_fetch_failed, .arg = &completed};
        int status = parcel_fetch(kept, &(parcel_chunk){.data = bytes, .size = sizeof bytes}, 1,
                                  &completion, NULL);
        CHECK(status == 0 || status == PARCEL_EPEER);
        completed += status < 0;
        parcel_release(kept);
        CHECK(parcel_close(port, 5 * BRIEF_MS, NULL) < 0);
        signal_outside("read");
    }
    port = NULL;
    CHECK_EQUAL(completed, 1);
}

static void cycle(void)
{
    static unsigned char bytes[MIB];
    create("lanes=2,pollers=2");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    CHECK(parcel_descriptor(port) >= 0);
    post((parcel_message){.to = 1 - rank, .channel = 1, .body = bytes, .body_size = sizeof bytes});
    finish();
}

/* A joined thread can stay listed for a moment. */
static void await_thread_count(uint64_t most)
{
    for (int waited = 0; entries_in("/proc/self/task", "") > most; waited++) {
        CHECK(waited < PATIENCE_MS);
        compute_for(1);
    }
}

/* The first cycle loads libfabric, which stays. */
SCENARIO(cycles_leave_nothing_behind)
{
    char own_files[32];
    uint64_t cycles = quick_or_thorough(5, 100);
    snprintf(own_files, sizeof own_files, "-%d-", (int)getpid());
    uint64_t threads = entries_in("/proc/self/task", "") + is_slow_machine(); /* a sanitizer's */
    cycle();
    uint64_t descriptors = entries_in("/proc/self/fd", "");
    for (uint64_t i = 0; i < cycles; i++)
        cycle();
    CHECK_EQUAL(handled, cycles + 1);
    CHECK_EQUAL(entries_in("/proc/self/fd", ""), descriptors);
    CHECK_EQUAL(entries_in("/dev/shm", own_files), 0);
    await_thread_count(threads);
}

static void note_signal(int number)
{
    (void)number;
    completed++;
}

SCENARIO(signal_handlers_are_left_alone)
{
    struct sigaction before[SIGSYS + 1];
    struct sigaction after;
    signal(SIGINT, note_signal);
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, NULL, &before[number]);
    create("pollers=1");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    for (int number = 1; number <= SIGSYS; number++)
        CHECK(sigaction(number, NULL, &after) == 0 &&
              after.sa_handler == before[number].sa_handler);
    raise(SIGINT);
    OK(parcel_send(port, 1 - rank, COUNT, NULL, 0));
    drain();
    CHECK(completed == 1 && handled == 1);
}

SCENARIO(two_ports_in_one_process_stay_apart)
{
    create("");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    parcel_port *first = port;
    create("");
    OK(parcel_on(port, COUNT, count_parcel, &completed));
    start();
    OK(parcel_send(first, 1 - rank, COUNT, NULL, 0));
    OK(parcel_send(first, 1 - rank, COUNT, NULL, 0));
    OK(parcel_send(port, 1 - rank, COUNT, NULL, 0));
    finish();
    CHECK(completed == 1 && handled == 0);
    port = first;
    finish();
    CHECK_EQUAL(handled, 2);
}
