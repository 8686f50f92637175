/* Flush, barrier and drain; sleeping and waking. */
#include "rank.h"

#include "base/clock.h"
#include "pattern.h"

#include <poll.h>
#include <pthread.h>

enum { COUNT, SLOW, TOKEN };

static atomic_ulong handled;

static void handle_slowly(parcel *p, void *arg)
{
    (void)p, (void)arg;
    compute_for(50);
    signal_outside("handled");
}

static void ignore_outcome(parcel *reply, const parcel_error *failure, void *count)
{
    (void)failure;
    count_parcel(reply, count);
}

/* Rank 1 makes no progress, so rank 0's call and sends are stuck. */
SCENARIO(state_shows_what_is_stuck)
{
    static unsigned char bytes[MIB];
    static atomic_ulong ended;
    char text[4096] = "";
    create("backlog=64K");
    OK(parcel_on(port, 77, count_parcel, &ended));
    start();
    if (rank == 0) {
        OK(parcel_call(port, &(parcel_message){.to = 1, .action = 77}, PARCEL_FOREVER,
                       ignore_outcome, &ended, NULL, 0, &error));
        while (parcel_send(port, 1, 77, bytes, sizeof bytes) == 0)
            continue;
        compute_for(BRIEF_MS);
        FILE *memory = fmemopen(text, sizeof text - 1, "w");
        OK(parcel_report(port, "state", memory));
        fclose(memory);
        const char *call = strstr(text, "pending call for action 77, ");
        CHECK(call && strtol(strchr(call, ',') + 1, NULL, 10) >= BRIEF_MS / 2);
        CHECK(strstr(text, "rank 1: link ") && strstr(text, "[backlog full]") &&
              strstr(text, "pending send"));
        signal_outside("reported");
    }
    await_outside("reported");
}

SCENARIO(flush_waits_for_the_handler)
{
    create("");
    OK(parcel_on(port, SLOW, handle_slowly, NULL));
    start();
    if (rank == 1) {
        await_outside("timed out");
        return;
    }
    post((parcel_message){.to = 1, .action = SLOW, .channel = 3});
    FAILS(parcel_flush(port, 1, BRIEF_MS, &error), PARCEL_ETIMEDOUT,
          "peer 1 to handle 1 parcels on channel 3");
    signal_outside("timed out");
    OK(parcel_flush(port, 1, PATIENCE_MS, &error));
    CHECK(was_signalled("handled"));
}

SCENARIO(barrier_waits_for_every_rank)
{
    char name[64];
    create("");
    start();
    if (rank == ranks - 1)
        await_outside("timed out");
    if (rank == 0) {
        FAILS(parcel_barrier(port, BRIEF_MS, &error), PARCEL_ETIMEDOUT,
              "the barrier timed out waiting for rank");
        signal_outside("timed out");
    }
    for (uint64_t round = 0; round < 20; round++) {
        compute_for(pattern_mix(test_seed() + round, rank) % 3);
        snprintf(name, sizeof name, "%d entered %d", (int)rank, (int)round);
        signal_outside(name);
        barrier();
        for (size_t other = 0; other < ranks; other++) {
            snprintf(name, sizeof name, "%d entered %d", (int)other, (int)round);
            CHECK(was_signalled(name));
        }
    }
}

SCENARIO(first_sleep_needs_no_new_descriptor)
{
    create("pollers=1");
    start();
    uint64_t descriptors = entries_in("/proc/self/fd", "");
    FAILS(parcel_wait(port, NULL, NULL, BRIEF_MS, &error), PARCEL_ETIMEDOUT, NULL);
    CHECK_EQUAL(entries_in("/proc/self/fd", ""), descriptors);
}

static uint64_t processor_time(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * SECOND + (uint64_t)used.tv_nsec;
}

/* One turn of an application's own event loop. */
static void wait_in_own_loop(int timeout_ms)
{
    struct pollfd watched = {.fd = parcel_descriptor(port), .events = POLLIN};
    int status = parcel_arm(port);
    CHECK(watched.fd >= 0 && (status == 0 || status == PARCEL_EAGAIN));
    if (status == PARCEL_EAGAIN || poll(&watched, 1, timeout_ms) > 0)
        OK(parcel_progress(port, 0));
    else
        CHECK(timeout_ms < PATIENCE_MS);
}

static void wait_in_library(int timeout_ms)
{
    OK(parcel_progress(port, timeout_ms));
}

static void wait_elsewhere(int timeout_ms)
{
    compute_for((uint64_t)timeout_ms);
}

/* The quick bound only tells sleeping from spinning; `parcel-bench idle` gives the figure. */
static void check_idle(void (*wait)(int timeout_ms))
{
    uint64_t duration = quick_or_thorough(is_slow_machine() ? 700 : 300, 10000) * MILLISECOND;
    uint64_t used_before = processor_time();
    for (uint64_t end = clock_now() + duration, now; (now = clock_now()) < end;)
        wait((int)((end - now) / MILLISECOND) + 1);
    CHECK_AT_MOST(processor_time() - used_before, duration / quick_or_thorough(3, 50));
}

/* Before any traffic, after some, and after the other rank has gone. */
static void idle_throughout(const char *settings, void (*wait)(int timeout_ms))
{
    create(settings);
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    check_idle(wait);
    OK(parcel_send(port, 1 - rank, COUNT, NULL, 0));
    drain();
    check_idle(wait);
    barrier();
    if (rank == 0) {
        await_outside("gone");
        check_idle(wait);
    }
    CHECK(parcel_close(port, 0, NULL) < 0);
    port = NULL;
    signal_outside("gone");
}

SCENARIO(idle_in_the_library)
{
    idle_throughout("", wait_in_library);
}

SCENARIO(idle_in_the_callers_epoll)
{
    idle_throughout("lanes=2", wait_in_own_loop);
}

SCENARIO(idle_with_polling_threads)
{
    idle_throughout("pollers=1", wait_elsewhere);
}

static uint64_t laps;

static void pass_token(parcel *p, void *arg)
{
    (void)arg;
    uint32_t channel = (parcel_channel(p) + 1) % 8;
    if (++handled < laps || rank != 0)
        OK(parcel_post(
            port, &(parcel_message){.to = (rank + 1) % ranks, .action = TOKEN, .channel = channel},
            0, &error));
}

/* One lost wake-up anywhere stops the token for good. */
static void run_ring(const char *settings, uint64_t lap_count, bool in_own_loop)
{
    laps = is_slow_machine() ? lap_count / 10 : lap_count;
    create(settings);
    OK(parcel_on(port, TOKEN, pass_token, NULL));
    start();
    if (rank == 0)
        OK(parcel_send(port, 1, TOKEN, NULL, 0));
    while (in_own_loop && handled < laps)
        wait_in_own_loop(PATIENCE_MS);
    await_count(&handled, laps);
    drain();
    CHECK_EQUAL(handled, laps);
}

SCENARIO(ring_with_default_settings)
{
    run_ring("", 1000, false);
}

SCENARIO(ring_that_sleeps_at_once)
{
    run_ring("spin=0,lanes=2", 500, false);
}

SCENARIO(ring_of_sleeping_pollers)
{
    run_ring("spin=0,lanes=3,pollers=2", 500, false);
}

SCENARIO(ring_in_the_callers_epoll)
{
    run_ring("lanes=2", 500, true);
}

enum { WAKES = 300 };

static atomic_ulong asked, answered;

static void *answer_with_wakes(void *arg)
{
    for (uint64_t turn = 1; turn <= WAKES; turn++) {
        await_count(&asked, turn);
        answered++;
        parcel_wake(port);
    }
    return arg;
}

SCENARIO(wake_reaches_every_kind_of_wait)
{
    pthread_t thread;
    create("spin=0");
    start();
    FAILS(parcel_arm(port), PARCEL_ESTATE, NULL);
    CHECK_EQUAL((uint64_t)parcel_progress(port, 5), 0);
    FAILS(parcel_wait(port, NULL, NULL, 5, &error), PARCEL_ETIMEDOUT, NULL);
    CHECK(pthread_create(&thread, NULL, answer_with_wakes, NULL) == 0);
    for (uint64_t turn = 1; turn <= WAKES; turn++) {
        asked++;
        parcel_wake(port);
        while (answered < turn && turn % 3 == 0)
            CHECK(parcel_progress(port, PATIENCE_MS) > 0);
        while (answered < turn && turn % 3 == 1)
            wait_in_own_loop(PATIENCE_MS);
        await_count(&answered, turn);
    }
    pthread_join(thread, NULL);
}

/* Rank 1 gives up on a drain, at any stage of it, and sends more before it closes. */
SCENARIO(close_after_a_timed_out_drain_loses_nothing)
{
    static unsigned char bytes[MIB];
    for (int attempts = 1; attempts <= 6; attempts++) {
        create("");
        OK(parcel_on(port, COUNT, count_parcel, &handled));
        start();
        barrier();
        for (int attempt = 0; rank == 1 && attempt < attempts && parcel_drain(port, 0, NULL) < 0;
             attempt++)
            compute_for(5);
        if (rank == 0)
            drain();
        else
            post((parcel_message){.body = bytes, .body_size = sizeof bytes});
        finish();
        CHECK_EQUAL(handled, rank == 0 ? (uint64_t)attempts : 0);
    }
}

static void keep_lane_busy(parcel *p, void *arg)
{
    (void)p, (void)arg;
    if (handled < 1000)
        OK(parcel_send(port, 0, TOKEN, NULL, 0));
}

static void *send_on_second_lane(void *arg)
{
    for (int i = 0; i < 1000; i++)
        OK(parcel_post(port, &(parcel_message){.channel = 1}, 0, &error));
    return arg;
}

/* The second lane's lock is left biased to a thread that has gone. */
SCENARIO(busy_lane_does_not_starve_another)
{
    pthread_t thread;
    create("lanes=2");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    OK(parcel_on(port, TOKEN, keep_lane_busy, NULL));
    start();
    CHECK(pthread_create(&thread, NULL, send_on_second_lane, NULL) == 0 &&
          pthread_join(thread, NULL) == 0);
    OK(parcel_send(port, 0, TOKEN, NULL, 0));
    await_count(&handled, 1000);
}

static void *handle_one_more(void *arg)
{
    (void)arg;
    signal_outside("inside");
    await_count(&handled, 1);
    return NULL;
}

/* The first time, it does not return until another thread has handled a parcel. */
static void outlast_another_thread(parcel *p, void *count)
{
    pthread_t thread;
    if (handled == 0)
        CHECK(pthread_create(&thread, NULL, handle_one_more, NULL) == 0 &&
              pthread_join(thread, NULL) == 0);
    count_parcel(p, count);
}

/* Its packets are all waiting when the rank first looks, so that one poll takes many of them. */
SCENARIO(slow_handler_leaves_buffers_for_other_channels)
{
    enum { PACKETS = 16 };
    static atomic_ulong slow;
    create("lanes=1,channels=2");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    OK(parcel_on(port, SLOW, outlast_another_thread, &slow));
    start();
    drain();
    if (rank == 1) {
        signal_outside("away");
        await_outside("sent");
        await_count(&slow, PACKETS);
        return;
    }
    await_inside("away");
    for (int sent = 0; sent < PACKETS; sent++)
        post((parcel_message){.to = 1, .action = SLOW, .flags = PARCEL_NOW});
    signal_outside("sent");
    await_inside("inside");
    post((parcel_message){.to = 1, .action = COUNT, .channel = 1});
}
