/* threads and contend: what a port's threads cost each other. */
#include "bench.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum { STREAMED, BURST = 64, CONTENDED_SENDS = 4000 };

#define PAUSE_BETWEEN_SENDS (100 * MICROSECOND)

struct streams {
    const struct bench *bench;
    uint64_t size, iterations;
    atomic_bool must_stop;
};

/* Only one handler of a channel runs at a time. */
static struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t handled;
} channels[MAX_THREADS];

static void count(parcel *p, void *arg)
{
    _Atomic uint64_t *handled = &channels[parcel_channel(p)].handled;
    (void)arg;
    atomic_store_explicit(handled, atomic_load_explicit(handled, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

static parcel_peer next_rank(const struct bench *bench)
{
    return (bench->rank + 1) % parcel_ranks(bench->port);
}

/* ---- threads ---- */

/* As a task runtime's worker does, it sends a little and then makes progress. */
static void stream(void *arg, unsigned thread)
{
    const struct streams *streams = arg;
    const struct bench *bench = streams->bench;
    parcel_error error;
    void *body = calloc(1, streams->size + 1);
    parcel_message message = {next_rank(bench), STREAMED, thread, .body = body,
                              .body_size = streams->size};
    for (uint64_t sent = 1; sent <= streams->iterations; sent++) {
        bench_check(bench, parcel_post(bench->port, &message, PATIENCE_MS, &error), &error);
        if (sent % BURST == 0)
            parcel_progress(bench->port, 0);
    }
    parcel_progress(bench->port, 0);
    free(body);
}

static uint64_t run_round(void *arg, uint64_t iterations)
{
    struct streams *streams = arg;
    const struct bench *bench = streams->bench;
    streams->iterations = iterations;
    uint64_t start = clock_now();
    bench_in_threads(bench, stream, streams);
    bench_drain(bench);
    uint64_t took = clock_now() - start;
    for (unsigned thread = 0; thread < bench->settings.threads; thread++)
        if (atomic_exchange(&channels[thread].handled, 0) != iterations)
            bench_fail(bench, "channel %u lost parcels, or had too many", thread);
    return bench_agree(bench, took);
}

void threads_run(struct bench *bench)
{
    bench_check(bench, parcel_on(bench->port, STREAMED, count, NULL), NULL);
    bench_start(bench);
    for (size_t index = 0; index < bench->settings.size_count; index++) {
        struct streams streams = {bench, bench->settings.sizes[index], 0, false};
        struct result result = bench_result(bench);
        uint64_t iterations = settings_warm_up(&bench->settings, run_round, &streams);
        result.nanoseconds = run_round(&streams, iterations);
        results_count(&result, iterations * bench->settings.threads * result.ranks, streams.size);
        if (bench->rank == 0)
            results_print(&bench->settings, &result, index == 0);
    }
}

/* ---- contend ---- */

static void *poll_flat_out(void *arg)
{
    struct streams *streams = arg;
    while (!streams->must_stop)
        parcel_progress(streams->bench->port, 0);
    return NULL;
}

/* The pauses let the poller settle in, as it would between a task's sends. */
void contend_run(struct bench *bench)
{
    static uint32_t samples[CONTENDED_SENDS];
    struct streams streams = {.bench = bench};
    pthread_t poller;
    bench_check(bench, parcel_on(bench->port, STREAMED, count, NULL), NULL);
    bench_start(bench);
    if (pthread_create(&poller, NULL, poll_flat_out, &streams) != 0)
        bench_fail(bench, "cannot start a thread");
    struct result result = bench_result(bench);
    for (size_t i = 0; i < CONTENDED_SENDS; i++) {
        uint64_t start = clock_now() + PAUSE_BETWEEN_SENDS * (1 + i % 16 * (i % 16) / 8);
        while (clock_now() < start)
            continue;
        start = clock_now();
        bench_check(bench, parcel_send(bench->port, next_rank(bench), STREAMED, &i, sizeof i),
                    NULL);
        uint32_t took = results_lap(&start);
        result.nanoseconds += took;
        samples[i] = 2 * took; /* samples are halved, as round trips */
    }
    streams.must_stop = true;
    pthread_join(poller, NULL);
    results_count(&result, CONTENDED_SENDS, sizeof(size_t));
    result.samples_ns = samples;
    result.sample_count = CONTENDED_SENDS;
    if (bench->rank == 0)
        results_print(&bench->settings, &result, true);
}
