/* call: rank 0 calls rank 1, which replies with as many bytes. One call at a time gives the
 * latency, and many at a time the rate. Payloads are bodies, copied into the
 * receiver's own buffer. */
#include "bench.h"

#include "base/clock.h"
#include "pattern.h"

#include <stdlib.h>

enum { ECHO, STOP, MOST_IN_FLIGHT = 1024 };
#define MOST_BYTES_IN_FLIGHT MIB

/* One thread's calls, on the channel of the same number. */
struct caller {
    _Alignas(CACHE_LINE) struct calling *calling;
    uint32_t channel;
    uint64_t made, answered, sampled_at;
    void *source, *target;
    atomic_bool is_finished;
};

struct calling {
    struct bench *bench;
    uint64_t size, iterations, depth;
    uint32_t *samples;
    atomic_bool must_stop;
    struct caller callers[MAX_THREADS];
};

static void on_echo(parcel *request, void *arg)
{
    struct calling *calling = arg;
    parcel_error error;
    parcel_message reply = {.body = calling->callers[parcel_channel(request)].target,
                            .body_size = parcel_body_size(request)};
    memcpy(calling->callers[parcel_channel(request)].target, parcel_body(request), reply.body_size);
    bench_check(calling->bench, parcel_reply(request, &reply, &error), &error);
}

static void on_stop(parcel *p, void *calling)
{
    (void)p;
    ((struct calling *)calling)->must_stop = true;
}

static void on_reply(parcel *reply, const parcel_error *error, void *arg);

static void make_call(struct caller *caller)
{
    const struct calling *calling = caller->calling;
    parcel_error error;
    parcel_message request = {.to = 1,
                              .action = ECHO,
                              .channel = caller->channel,
                              .body = caller->source,
                              .body_size = calling->size};
    if (calling->bench->settings.verify)
        pattern_fill(caller->source, calling->size, caller->made);
    caller->made++;
    bench_check(
        calling->bench,
        parcel_call(calling->bench->port, &request, PATIENCE_MS, on_reply, caller, NULL, 0, &error),
        &error);
}

/* Replies on one channel are handled one at a time, so the calls made here need no lock. */
static void on_reply(parcel *reply, const parcel_error *error, void *arg)
{
    struct caller *caller = arg;
    const struct calling *calling = caller->calling;
    bench_check(calling->bench, error ? error->code : 0, error);
    if (parcel_body_size(reply) != calling->size ||
        (calling->bench->settings.verify &&
         !pattern_holds(parcel_body(reply), calling->size, caller->answered)))
        bench_fail(calling->bench, "a reply arrived damaged, or for another call");
    memcpy(caller->target, parcel_body(reply), calling->size);
    if (calling->samples && caller->channel == 0)
        calling->samples[caller->answered] = results_lap(&caller->sampled_at);
    caller->answered++;
    while (caller->made < calling->iterations && caller->made - caller->answered < calling->depth)
        make_call(caller);
    if (caller->answered == calling->iterations)
        caller->is_finished = true;
}

static bool is_set(void *flag)
{
    return *(atomic_bool *)flag;
}

static void run_caller(void *arg, unsigned thread)
{
    struct caller *caller = &((struct calling *)arg)->callers[thread];
    caller->made = caller->answered = 0;
    caller->is_finished = false;
    caller->sampled_at = clock_now();
    make_call(caller);
    bench_await(caller->calling->bench, is_set, &caller->is_finished, "replies");
}

static uint64_t run_round(void *arg, uint64_t iterations)
{
    struct calling *calling = arg;
    calling->iterations = iterations;
    uint64_t start = clock_now();
    bench_in_threads(calling->bench, run_caller, calling);
    return clock_now() - start;
}

static void measure(struct calling *calling, size_t index)
{
    static uint32_t samples[MAX_SAMPLES];
    const struct settings *settings = &calling->bench->settings;
    struct result result = bench_result(calling->bench);
    result.size = calling->size = settings->sizes[index];
    calling->depth = 1;
    uint64_t iterations = settings_warm_up(settings, run_round, calling);
    result.one_way_ns = (double)run_round(calling, iterations) / (double)(2 * iterations);
    result.samples_ns = calling->samples = samples;
    result.sample_count = min_u64(iterations, MAX_SAMPLES);
    run_round(calling, result.sample_count);
    calling->samples = NULL;

    calling->depth =
        max_u64(min_u64(MOST_BYTES_IN_FLIGHT / max_u64(calling->size, 1), MOST_IN_FLIGHT), 1);
    iterations = settings_warm_up(settings, run_round, calling);
    result.nanoseconds = run_round(calling, iterations);
    result.parcels = iterations * settings->threads;
    result.bytes = 2 * result.parcels * result.size;
    results_print(settings, &result, index == 0);
}

static void serve(void *arg, unsigned thread)
{
    struct calling *calling = arg;
    (void)thread;
    bench_await(calling->bench, is_set, &calling->must_stop, "rank 0");
}

void call_run(struct bench *bench)
{
    static struct calling calling;
    uint64_t largest = 0;
    calling.bench = bench;
    bench_check(bench, parcel_on(bench->port, ECHO, on_echo, &calling), NULL);
    bench_check(bench, parcel_on(bench->port, STOP, on_stop, &calling), NULL);
    bench_start_pair(bench);
    for (size_t index = 0; index < bench->settings.size_count; index++)
        largest = max_u64(largest, bench->settings.sizes[index]);
    for (uint32_t channel = 0; channel < bench->settings.threads; channel++)
        calling.callers[channel] =
            (struct caller){.calling = &calling,
                            .channel = channel,
                            .source = memset(bench_take_memory(bench, largest), 1, largest),
                            .target = memset(bench_take_memory(bench, largest), 2, largest)};
    bench_drain(bench);
    for (size_t index = 0; bench->rank == 0 && index < bench->settings.size_count; index++)
        measure(&calling, index);
    if (bench->rank == 0)
        bench_check(bench, parcel_send(bench->port, 1, STOP, NULL, 0), NULL);
    else
        bench_in_threads(bench, serve, &calling);
    bench_drain(bench);
    for (uint32_t channel = 0; channel < bench->settings.threads; channel++) {
        bench_give_memory(bench, calling.callers[channel].source);
        bench_give_memory(bench, calling.callers[channel].target);
    }
}
