/* flow: as stream, but as items along a route that would redeliver them, into a queue. */
#include "bench.h"

#include "base/clock.h"
#include "pattern.h"

#include <parcel/flow.h>

enum { STOP };
enum { MOST_DEPTH = 8192 };
#define QUEUE_BYTES (4 * MIB)

static struct run {
    struct bench *bench;
    parcel_flow *flow;
    parcel_output *output;
    size_t size;
    void *source;
    unsigned char target[LARGEST_BODY];
    atomic_bool must_stop;
} run;

/* A chunk is left where it has arrived, which is the consumer's to use. */
static void consume(parcel_item *item, void *arg)
{
    (void)arg;
    const parcel_chunk *chunk = item->chunk_count ? item->chunks : NULL;
    if (run.bench->settings.verify &&
        !pattern_holds(chunk ? chunk->data : item->body, chunk ? chunk->size : item->body_size, 1))
        bench_fail(run.bench, "an item arrived damaged");
    memcpy(run.target, item->body, item->body_size);
    parcel_flow_finish(item, NULL);
}

static void on_done(const parcel_error *error, void *arg)
{
    (void)arg;
    bench_check(run.bench, error ? error->code : 0, error);
}

static uint64_t run_round(void *arg, uint64_t iterations)
{
    (void)arg;
    parcel_error error;
    parcel_chunk chunk = {.data = run.source, .size = run.size};
    parcel_item item = {.body = run.source, .body_size = run.size};
    if (run.size > LARGEST_BODY)
        item = (parcel_item){.chunks = &chunk, .chunk_count = 1, .completion.done = on_done};
    uint64_t start = clock_now();
    for (uint64_t i = 0; i < iterations; i++)
        if (parcel_flow_send(run.output, &item, PATIENCE_MS, &error) < 0)
            bench_fail(run.bench, "%s", error.text);
    bench_check(run.bench, parcel_flow_flush(run.flow, PATIENCE_MS, &error), &error);
    return clock_now() - start;
}

static void measure(size_t index, const char *queue)
{
    const struct bench *bench = run.bench;
    struct result result = bench_result(bench);
    parcel_error error;
    parcel_route route = {"route", "items", queue, .flags = PARCEL_REDELIVER};
    bench_check(bench, parcel_flow_bind(run.flow, &route, PATIENCE_MS, &error), &error);
    run.source = bench_take_memory(bench, run.size);
    pattern_fill(run.source, run.size, 1);
    uint64_t iterations = settings_warm_up(&bench->settings, run_round, NULL);
    result.nanoseconds = run_round(NULL, iterations);
    results_count(&result, iterations, run.size);
    results_print(&bench->settings, &result, index == 0);
    bench_give_memory(bench, run.source);
}

static void on_stop(parcel *p, void *arg)
{
    (void)p, (void)arg;
    run.must_stop = true;
}

static bool must_stop(void *arg)
{
    (void)arg;
    return run.must_stop;
}

void flow_run(struct bench *bench)
{
    parcel_error error;
    parcel_store *store = NULL;
    run.bench = bench;
    bench_check(bench, parcel_on(bench->port, STOP, on_stop, NULL), NULL);
    bench_start_pair(bench);
    if (parcel_store_of(bench->port, &store, PATIENCE_MS, &error) < 0 ||
        parcel_flow_open(bench->port, store, "bench", bench->rank == 0 ? "producer" : "consumer",
                         &run.flow, PATIENCE_MS, &error) < 0 ||
        (bench->rank == 0 && parcel_flow_output(run.flow, &(parcel_output_spec){.name = "items"},
                                                &run.output, PATIENCE_MS, &error) < 0))
        bench_fail(bench, "%s", error.text);
    for (size_t index = 0; index < bench->settings.size_count; index++) {
        char name[32];
        parcel_queue *queue = NULL;
        run.size = bench->settings.sizes[index];
        snprintf(name, sizeof name, "queue-%zu", index);
        parcel_queue_spec spec = {name,
                                  max_u64(min_u64(QUEUE_BYTES / (run.size + 1), MOST_DEPTH), 2),
                                  .handler = consume};
        if (bench->rank == 0)
            measure(index, name);
        else
            bench_check(bench, parcel_flow_declare(run.flow, &spec, &queue, PATIENCE_MS, &error),
                        &error);
    }
    if (bench->rank == 0)
        bench_check(bench, parcel_send(bench->port, 1, STOP, NULL, 0), NULL);
    else
        bench_await(bench, must_stop, NULL, "rank 0");
    bench_check(bench, parcel_flow_close(run.flow, PATIENCE_MS, &error), &error);
}
