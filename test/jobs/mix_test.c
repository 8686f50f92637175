/* The random mix of test/mix, with each fault, on the provider that PARCEL_PROVIDER names. */
#include "run.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { STATUS_KILLED = 137 };

static unsigned occurrences(const char *text, const char *words)
{
    unsigned count = 0;
    for (; (text = strstr(text, words)) != NULL; text++)
        count++;
    return count;
}

static void run_seed(uint64_t seed, const char *fault, unsigned ranks, const char *options)
{
    bool kills = strcmp(fault, "kill") == 0;
    const struct outcome *outcome =
        run("TEST_SEED=%" PRIu64 " %s parcel-run -n %u %s \"$BUILD/test/mix/mix\" %s", seed,
            options, ranks, kills ? "--keep-going" : "", fault);
    /* A kill decides the status, so a later failure shows only as more than a line for each rank.
     */
    bool has_passed = outcome->status == (kills ? STATUS_KILLED : 0) &&
                      occurrences(outcome->output, " passed\n") == ranks - kills &&
                      occurrences(outcome->output, "\n") == ranks;
    if (!has_passed)
        fputs(outcome->output, stderr);
    cr_assert(has_passed,
              "`%s` exited with %d. To replay it, keep the other variables and run: "
              "TEST_SEED=%" PRIu64 " provider-tests --filter mix/%s",
              getenv("TEST_COMMAND"), outcome->status, seed, criterion_current_test->name);
}

static void run_mix(const char *fault, unsigned ranks, const char *options)
{
    for (uint64_t launch = 0; launch < quick_or_thorough(1, 3); launch++)
        run_seed(test_seed() + launch, fault, ranks, options);
}

static void skip_on_shm(void)
{
    if (is_provider("shm"))
        cr_skip_test("libfabric's shm can wedge the survivors of a killed or stopped peer");
}

Test(mix, no_fault)
{
    run_mix("none", 4, "");
}

Test(mix, several_lanes)
{
    run_mix("none", 3, "PARCEL_LANES=3");
}

Test(mix, small_budgets_and_a_poller)
{
    run_mix("none", 3,
            "PARCEL_BACKLOG=64K PARCEL_SEND_BUDGET=2M PARCEL_RECEIVE_BUDGET=8M PARCEL_POLLERS=1");
}

Test(mix, rank_paused)
{
    run_mix("pause", 3, "");
}

Test(mix, rank_killed)
{
    skip_on_shm();
    run_mix("kill", 4, "PARCEL_LANES=2");
}

Test(mix, rank_stopped_until_lost)
{
    skip_on_shm();
    run_mix("stop", 3, "");
}

Test(mix, rank_evicted)
{
    run_mix("evict", 3, "");
}

Test(mix, rank_aborted)
{
    run_mix("abort", 3, "PARCEL_LANES=2");
}
