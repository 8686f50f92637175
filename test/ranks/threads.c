/* What a port's threads and lanes do to each other. */
#include "rank.h"

#include "base/clock.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

enum { FIRST, SET, LONG, WORKERS = 4 };

static atomic_ulong handled, flag, waiters_back;
static atomic_bool must_stop;

static void set_flag(parcel *p, void *arg)
{
    (void)p, (void)arg;
    compute_for(BRIEF_MS); /* so that the other thread is asleep */
    flag++;
}

static void outlast_the_waiter(parcel *p, void *arg)
{
    (void)p, (void)arg;
    for (uint64_t deadline = deadline_after(PATIENCE_MS / 2); waiters_back == 0; compute_for(1))
        CHECK(clock_now() < deadline);
}

static void *await_flag(void *arg)
{
    (void)arg;
    await_count(&flag, 1);
    waiters_back++;
    return NULL;
}

/* The last two parcels share a packet, and nothing else comes to wake rank 1. */
SCENARIO(waiter_wakes_before_the_next_handler_ends)
{
    pthread_t thread;
    create("stall_timeout=off,peer_timeout=off");
    OK(parcel_on(port, FIRST, count_parcel, &handled));
    OK(parcel_on(port, SET, set_flag, NULL));
    OK(parcel_on(port, LONG, outlast_the_waiter, NULL));
    start();
    drain();
    if (rank == 0) {
        await_inside("waiting");
        for (parcel_action action = FIRST; action <= LONG; action++)
            OK(parcel_send(port, 1, action, NULL, 0));
        parcel_push(port);
        await_outside("woken");
        return;
    }
    CHECK(pthread_create(&thread, NULL, await_flag, NULL) == 0);
    signal_outside("waiting");
    await_flag(NULL);
    CHECK(pthread_join(thread, NULL) == 0);
    signal_outside("woken");
}

static void *poll_flat_out(void *arg)
{
    (void)arg;
    while (!must_stop)
        OK(parcel_progress(port, 0));
    return NULL;
}

static long sleeps_so_far(void)
{
    struct rusage usage;
    CHECK(getrusage(RUSAGE_THREAD, &usage) == 0);
    return usage.ru_nvcsw;
}

/* Sleeps are counted, and not timed. A sender that keeps losing the lock sleeps again and again. */
SCENARIO(polling_thread_lets_a_sender_in)
{
    pthread_t poller;
    uint64_t unlucky = 0;
    if (is_slow_machine())
        skip("a slow pass makes any sender nap");
    create("");
    OK(parcel_on(port, FIRST, count_parcel, &handled));
    start();
    CHECK(pthread_create(&poller, NULL, poll_flat_out, NULL) == 0);
    for (int i = 0; i < 20000; i++) {
        long before = sleeps_so_far();
        OK(parcel_send(port, 0, FIRST, NULL, 0));
        unlucky += sleeps_so_far() - before > 2;
    }
    must_stop = true;
    CHECK(pthread_join(poller, NULL) == 0);
    CHECK_AT_MOST(unlucky, 200);
}

static void *send_and_leave(void *channels)
{
    uint32_t channel = parcel_thread_channel(port);
    *(atomic_ulong *)channels |= 1UL << channel;
    CHECK_EQUAL(parcel_thread_channel(port), channel);
    OK(parcel_progress_channel(port, channel, 0));
    for (int i = 0; i < 3; i++)
        post((parcel_message){1 - rank, FIRST, channel, .flags = 0});
    return NULL;
}

/* Each thread makes a lane its own, leaves parcels in it, and ends. */
SCENARIO(lanes_of_absent_threads_are_served)
{
    pthread_t threads[WORKERS];
    atomic_ulong channels = 0;
    cpu_set_t cpus;
    create("lanes=AUTO");
    start();
    CHECK(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    CHECK_EQUAL(size_option("lanes"), min_u64((uint64_t)CPU_COUNT(&cpus), 64));
    finish();
    create("lanes=4");
    OK(parcel_on(port, FIRST, count_parcel, &handled));
    start();
    for (int i = 0; i < WORKERS; i++)
        CHECK(pthread_create(&threads[i], NULL, send_and_leave, &channels) == 0 &&
              pthread_join(threads[i], NULL) == 0);
    CHECK_EQUAL(channels, 15);
    for (uint64_t deadline = deadline_after(PATIENCE_MS); handled < 3 * WORKERS;)
        CHECK(parcel_progress(port, 0) >= 0 && clock_now() < deadline);
}

static void *send_and_end(void *arg)
{
    (void)arg;
    OK(parcel_progress_channel(port, 1, 0));
    for (int i = 0; i < 4; i++)
        post((parcel_message){1, FIRST, 1, .flags = 0});
    return NULL;
}

SCENARIO(batch_leaves_a_lane_whose_thread_has_gone)
{
    pthread_t thread;
    create("lanes=2");
    OK(parcel_on(port, FIRST, count_parcel, &handled));
    start();
    post((parcel_message){1 - rank, FIRST, 1, .flags = 0});
    drain();
    if (rank == 0) {
        compute_for(3 * BRIEF_MS); /* so that the first contact needs no more pushing */
        CHECK(pthread_create(&thread, NULL, send_and_end, NULL) == 0 &&
              pthread_join(thread, NULL) == 0);
        await_outside("arrived");
    } else {
        await_count(&handled, 5);
        signal_outside("arrived");
    }
}

static void release_the_other(parcel *p, void *arg)
{
    (void)p, (void)arg;
    waiters_back++;
}

static void *await_release(void *arg)
{
    (void)arg;
    await_count(&waiters_back, 1);
    return NULL;
}

static void await_release_in_two_threads(void)
{
    pthread_t other;
    CHECK(pthread_create(&other, NULL, await_release, NULL) == 0);
    await_release(NULL);
    pthread_join(other, NULL);
}

static void outlast_the_next_parcel(const parcel_error *failure, void *arg)
{
    CHECK(!failure);
    OK(parcel_send(port, 0, SET, NULL, 0));
    outlast_the_waiter(NULL, arg);
}

static void fetch_slowly(parcel *p, void *arg)
{
    static uint64_t word;
    OK(parcel_fetch(p, &(parcel_chunk){.data = &word, .size = sizeof word}, 1,
                    &(parcel_completion){.done = outlast_the_next_parcel, .arg = arg}, &error));
}

SCENARIO(slow_completion_of_a_fetch_holds_up_no_parcel)
{
    create("");
    OK(parcel_on_body(port, LONG, fetch_slowly, NULL));
    OK(parcel_on(port, SET, release_the_other, NULL));
    start();
    post((parcel_message){0, LONG, .chunks = &(parcel_chunk){.data = &rank, .size = sizeof rank},
                          .chunk_count = 1});
    await_release_in_two_threads();
}

/* Both channels are on one lane, and both parcels have come before either thread polls. */
SCENARIO(slow_handler_of_own_parcel_holds_up_no_other_channel)
{
    create("");
    OK(parcel_on(port, LONG, outlast_the_waiter, NULL));
    OK(parcel_on(port, SET, release_the_other, NULL));
    start();
    for (int round = 0; round < 2; round++) { /* the first makes the streams */
        waiters_back = 0;
        post((parcel_message){0, round ? LONG : SET, 0, .flags = PARCEL_NOW});
        post((parcel_message){0, SET, 1, .flags = PARCEL_NOW});
        await_release_in_two_threads();
        drain();
    }
}
