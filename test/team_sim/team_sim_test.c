/* Runs random collectives on simulated ports, and checks every result and every failure. */
#include "ports.h"

#include "base/util.h"
#include "support/setting.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdio.h>

enum { TURNS = 8 };

/* They outlive the ports, which may have them until they close. */
static struct trial trials[MOST_MEMBERS][TURNS];
static uint64_t shrinks, successes;

static parcel_team *join(parcel_port *port)
{
    parcel_team *team = NULL;
    REQUIRE(parcel_team_of_job(port, &team, PARCEL_FOREVER, NULL) == 0 ||
                world_has_died(parcel_rank(port)),
            "the job made no team");
    return team;
}

static void count_outcome(const parcel_error *error, void *count)
{
    (void)error;
    ++*(size_t *)count;
}

/* Each round starts afresh, since the members may have failed in different turns. */
static int run_round(parcel_port *port, parcel_team *team, parcel_error *error)
{
    static size_t outcomes[MOST_MEMBERS];
    parcel_peer own = parcel_rank(port);
    parcel_completion completion = {.done = count_outcome, .arg = &outcomes[own]};
    bool blocks = below(2);
    size_t turn = 0;
    int status = 0;
    outcomes[own] = 0;
    for (; turn < TURNS && status == 0; turn++) {
        trial_free(&trials[own][turn]);
        trials[own][turn] =
            trial_make(team, pattern_mix(world.seed, turn), world.seed % 16 ? 11 : 16);
        status = trial_start(&trials[own][turn], team, blocks ? NULL : &completion, PARCEL_FOREVER,
                             error);
        REQUIRE(outcomes[own] == 0, "a completion ran inside its call");
        REQUIRE(status < 0 || !blocks || trial_is_right(&trials[own][turn]), "turn %zu is wrong",
                turn);
    }
    size_t accepted = turn - (status < 0);
    if (!world_has_died(own))
        status = parcel_team_wait(team, PARCEL_FOREVER, error);
    REQUIRE(world_has_died(own) || blocks || outcomes[own] == accepted, "%zu outcomes of %zu",
            outcomes[own], accepted);
    for (turn = 0; turn < TURNS && status == 0; turn++, successes++)
        REQUIRE(trial_is_right(&trials[own][turn]), "turn %zu is wrong", turn);
    return status;
}

static size_t living_members(const parcel_team *team)
{
    size_t count = 0;
    for (size_t member = 0; member < parcel_team_size(team); member++)
        count += !world_has_died(parcel_team_rank(team, member));
    return count;
}

/* A rank that has finished can no longer die, and nor can any other: it would not join their
 * shrink. */
static void survive(parcel_port *port)
{
    parcel_error error;
    parcel_team *team = join(port);
    while (team) {
        int status = run_round(port, team, &error);
        if (world_has_died(parcel_rank(port)))
            return;
        REQUIRE(status == 0 || (status == PARCEL_EPEER && world_has_died(error.peer)), "%s",
                error.text);
        if (status == 0 && living_members(team) == parcel_team_size(team)) {
            world.deaths_left = 0;
            return;
        }
        parcel_team *broken = team;
        status = parcel_team_shrink(broken, &team, PARCEL_FOREVER, &error);
        if (world_has_died(parcel_rank(port)))
            return;
        REQUIRE(status == 0 && parcel_team_free(broken) == 0, "a shrink failed");
        shrinks++;
    }
}

static void open_world(uint64_t seed, size_t ranks)
{
    world = (struct world){seed, pattern_mix(seed, 1), .ranks = ranks};
    for (size_t rank = 0, hosts = 1 + below(4); rank < ranks; rank++)
        world.hosts[rank] = below(hosts);
}

static void close_world(void)
{
    for (size_t rank = 0; rank < world.ranks; rank++)
        for (size_t turn = 0; turn < TURNS; turn++)
            trial_free(&trials[rank][turn]);
}

Test(teams, every_schedule_gives_right_results_or_a_named_loss)
{
    uint64_t schedules =
        setting("TEST_SCHEDULES", quick_or_thorough(is_slow_machine() ? 60 : 300, 20000));
    uint64_t refusals = 0;
    for (uint64_t seed = test_seed(); seed < test_seed() + schedules; seed++) {
        open_world(seed, 1 + seed % 17);
        world.refusal = below(2) ? 100 : 0;
        world.deaths_left = (unsigned)below(min_u64(world.ranks, 4));
        world_run(survive);
        refusals += world.refusals;
        close_world();
    }
    printf("%" PRIu64 " schedules: %" PRIu64 " results, %" PRIu64 " shrinks, %" PRIu64
           " refusals\n",
           schedules, successes, shrinks, refusals);
    cr_assert(schedules < 50 || (shrinks > 0 && refusals > 0));
}

static void broadcast(parcel_port *port)
{
    static unsigned char bytes[MOST_MEMBERS][8192];
    REQUIRE(parcel_broadcast(join(port), bytes[parcel_rank(port)], sizeof *bytes, 4, NULL,
                             PARCEL_FOREVER, NULL) == 0,
            "a broadcast failed");
}

Test(teams, a_broadcast_crosses_to_each_host_once)
{
    open_world(test_seed(), 13);
    for (size_t rank = 0; rank < world.ranks; rank++)
        world.hosts[rank] = rank % 3;
    world_run(broadcast);
    cr_assert_eq(world.bytes_between_hosts, 2 * 8192);
}
