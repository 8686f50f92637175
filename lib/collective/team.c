/* The public functions for teams. */
#include "base/clock.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/host.h"
#include "collective/runner.h"
#include "collective/teams.h"

#include <stdlib.h>
#include <string.h>

static int add_job_team(struct teams *teams, parcel_team **team, parcel_error *error)
{
    parcel_peer *ranks = malloc(teams->rank_count * sizeof *ranks);
    if (!ranks)
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t rank = 0; rank < teams->rank_count; rank++)
        ranks[rank] = rank;
    int status = teams_add(teams, ranks, teams->rank_count, 0, team, error);
    free(ranks);
    return status;
}

/* The barrier is passed once every rank has its handler. */
int parcel_team_of_job(parcel_port *port, parcel_team **team, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    struct teams *teams = NULL;
    parcel_team *made = NULL;
    *team = NULL;
    if (parcel_ranks(port) == 0)
        return fail(error, PARCEL_ESTATE, "the port has not been started");
    int status = teams_open(port, &teams, error);
    if (status < 0 || (status = add_job_team(teams, &made, error)) < 0 ||
        (status = parcel_barrier(port, timeout_ms, error)) < 0)
        return status;
    uint64_t own = host_id();
    uint64_t *hosts =
        teams->hosts + teams->rank_count; /* apart, since the allgather reads the rest */
    if ((status = parcel_allgather(made, &own, hosts, sizeof own, NULL,
                                   milliseconds_until(deadline), error)) < 0)
        return status;
    memcpy(teams->hosts, hosts, teams->rank_count * sizeof *hosts);
    teams_arrange(made);
    *team = made;
    return 0;
}

int parcel_team_create(parcel_team *sibling, const parcel_peer *ranks, size_t count, uint64_t tag,
                       parcel_team **team, parcel_error *error)
{
    *team = NULL;
    if (!ranks)
        return fail(error, PARCEL_EINVAL, "a team needs an array of ranks");
    return teams_add(sibling->teams, ranks, count,
                     hash_pair(tag, hash_bytes(ranks, count * sizeof *ranks)), team, error);
}

int parcel_team_free(parcel_team *team)
{
    if (!team)
        return 0;
    struct teams *teams = team->teams;
    lock_acquire(&teams->lock);
    bool is_idle = list_empty(&team->operations);
    if (is_idle) {
        team->family->failure = team->failure;
        runner_drop(team);
    }
    lock_release(&teams->lock);
    return is_idle ? 0 : PARCEL_ESTATE;
}

size_t parcel_team_size(const parcel_team *team)
{
    return team->layout.size;
}

size_t parcel_team_index(const parcel_team *team)
{
    return team->layout.own;
}

parcel_peer parcel_team_rank(const parcel_team *team, size_t index)
{
    return index < team->layout.size ? team->ranks[index] : PARCEL_NO_PEER;
}

/* ---- Shrinking ---- */

struct census {
    const parcel_team *team;
    parcel_peer *living;
    size_t count;
};

static bool has_changed(void *arg)
{
    struct census *census = arg;
    size_t before = census->count;
    census->count = 0;
    for (size_t member = 0; member < census->team->layout.size; member++)
        if (parcel_peer_state(census->team->teams->port, census->team->ranks[member], NULL) == 0)
            census->living[census->count++] = census->team->ranks[member];
    return census->count != before;
}

/* Its barrier has no buffers, so breaking it ends that at once. */
static void give_up(parcel_team *team)
{
    parcel_error error;
    fail(&error, PARCEL_ETIMEDOUT, "a member timed out waiting for the survivors to agree");
    lock_acquire(&team->teams->lock);
    runner_break(team, &error);
    runner_advance(team, false);
    lock_release(&team->teams->lock);
    parcel_team_free(team);
}

/* A team's id depends on its members, so its barrier is passed only if all of them count the same
 * survivors. Every loss reaches every rank, so in the end they do. */
int parcel_team_shrink(parcel_team *team, parcel_team **survivors, int timeout_ms,
                       parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    struct census census = {team, malloc(team->layout.size * sizeof *census.living), SIZE_MAX};
    int status = census.living ? PARCEL_EPEER : fail_plainly(error, PARCEL_ENOMEM);
    *survivors = NULL;
    while (status == PARCEL_EPEER) {
        parcel_team *made = NULL;
        if ((status = parcel_wait(team->teams->port, has_changed, &census,
                                  milliseconds_until(deadline), error)) < 0 ||
            (status = teams_add(team->teams, census.living, census.count, team->lineage, &made,
                                error)) < 0)
            break;
        if ((status = parcel_team_barrier(made, NULL, milliseconds_until(deadline), error)) == 0)
            *survivors = made;
        else
            give_up(made);
    }
    free(census.living);
    return status == PARCEL_ETIMEDOUT
               ? fail(error, status,
                      "timed out waiting for the team's survivors to agree on who is left")
               : status;
}
