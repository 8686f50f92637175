/* alltoall: in each step every rank sends one parcel to every other, and waits for theirs. */
#include "bench.h"
#include "footprint.h"

enum { EXCHANGED };

struct exchange {
    const struct bench *bench;
    uint64_t size, handled, expected;
    void *source, *target;
};

static void take(parcel *p, void *arg)
{
    struct exchange *exchange = arg;
    memcpy(exchange->target, parcel_body(p), parcel_body_size(p));
    exchange->handled++;
}

static bool has_all(void *arg)
{
    const struct exchange *exchange = arg;
    return exchange->handled >= exchange->expected;
}

static uint64_t run_round(void *arg, uint64_t steps)
{
    struct exchange *exchange = arg;
    const struct bench *bench = exchange->bench;
    size_t ranks = parcel_ranks(bench->port);
    parcel_error error;
    uint64_t start = clock_now();
    for (uint64_t step = 0; step < steps; step++) {
        for (size_t distance = 1; distance < ranks; distance++)
            bench_check(bench,
                        parcel_send_wait(bench->port, (bench->rank + distance) % ranks, EXCHANGED,
                                         exchange->source, exchange->size, PATIENCE_MS, &error),
                        &error);
        exchange->expected += ranks - 1;
        bench_await(bench, has_all, exchange, "the other ranks");
    }
    return bench_agree(bench, clock_now() - start);
}

void alltoall_run(struct bench *bench)
{
    static struct exchange exchange;
    if (bench->has_pollers || bench->settings.threads > 1)
        bench_fail(bench, "alltoall has one thread in each rank");
    bench_check(bench, parcel_on(bench->port, EXCHANGED, take, &exchange), NULL);
    bench_start(bench);
    exchange.bench = bench;
    for (size_t index = 0; index < bench->settings.size_count; index++) {
        struct result result = bench_result(bench);
        exchange.size = bench->settings.sizes[index];
        exchange.source = memset(bench_take_memory(bench, exchange.size), 1, exchange.size);
        exchange.target = bench_take_memory(bench, exchange.size);
        bench_drain(bench);
        uint64_t steps = settings_warm_up(&bench->settings, run_round, &exchange);
        result.nanoseconds = run_round(&exchange, steps);
        results_count(&result, steps * result.ranks * (result.ranks - 1), exchange.size);
        results_add_footprint(&result);
        if (bench->rank == 0)
            results_print(&bench->settings, &result, index == 0);
        bench_drain(bench);
        bench_give_memory(bench, exchange.source);
        bench_give_memory(bench, exchange.target);
    }
}
