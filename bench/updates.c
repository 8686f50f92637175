/* updates: fine-grained random updates of a table, with one send call for each. */
#include "bench.h"

#include "base/clock.h"
#include "table.h"

enum { UPDATE };
enum { LOOK_AHEAD = 1024 }; /* updates between two progress calls, as HPCC allows */

static struct table table;

static void on_update(parcel *p, void *arg)
{
    (void)arg;
    table_apply(&table, *(const uint64_t *)parcel_body(p));
}

/* Every rank gets rank 0's time, so that all choose the same rounds. */
static uint64_t run_round(void *arg, uint64_t steps)
{
    const struct bench *bench = arg;
    parcel_error error;
    bench_drain(bench);
    uint64_t start = clock_now();
    for (uint64_t step = 0; step < steps; step++) {
        uint64_t word = table_word(table.rank, step);
        parcel_peer owner = table_owner(&table, word);
        if (owner == table.rank)
            table_apply(&table, word);
        else if (parcel_send_wait(bench->port, owner, UPDATE, &word, sizeof word, PATIENCE_MS,
                                  &error) < 0)
            bench_fail(bench, "%s", error.text);
        if (step % LOOK_AHEAD == LOOK_AHEAD - 1)
            parcel_progress(bench->port, 0);
    }
    bench_drain(bench);
    uint64_t mine = clock_now() - start;
    table_verify(&table, steps);
    return bench_agree(bench, mine);
}

void updates_run(struct bench *bench)
{
    if (bench->has_pollers || bench->settings.threads > 1)
        bench_fail(bench, "updates has one thread in each rank, as its table has no lock");
    bench_check(bench, parcel_on(bench->port, UPDATE, on_update, NULL), NULL);

    bench_start(bench);
    table = table_create(bench->rank, parcel_ranks(bench->port));
    struct result result = bench_result(bench);
    uint64_t steps = settings_warm_up(&bench->settings, run_round, bench);
    result.nanoseconds = run_round(bench, steps);
    results_count(&result, steps * table.ranks, sizeof(uint64_t));
    if (bench->rank == 0)
        results_print(&bench->settings, &result, true);
    free(table.entries);
}
