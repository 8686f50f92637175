/* The public functions for teams. */
#include "base/clock.h"
#include "base/error.h"
#include "base/hash.h"
#include "layers/collective/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A loss only breaks the team, since the survivors need it in order to shrink. */
int parcel_team_of_job(parcel_port *port, parcel_team **team, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    struct teams *teams = NULL;
    parcel_team *made = NULL;
    *team = NULL;
    if (parcel_ranks(port) == 0)
        return fail(error, PARCEL_ESTATE, "the port has not been started");
    int status = teams_open(port, &teams, error);
    if (status < 0 ||
        (status = teams_add(teams, teams->all_ranks, teams->rank_count, 0, &made, error)) < 0)
        return status;
    /* The allgather reads the first half of the array, so it fills the second. */
    uint64_t *hosts = teams->hosts + teams->rank_count;
    status = parcel_allgather(made, &teams->own_host, hosts, sizeof *hosts, NULL,
                              milliseconds_until(deadline), error);
    if (status == 0)
        memcpy(teams->hosts, hosts, teams->rank_count * sizeof *hosts);
    else if (status == PARCEL_EPEER)
        status = ranks_ask_for_hosts(teams, deadline, error);
    if (status < 0) {
        parcel_team_cancel(made);
        return status;
    }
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

/* With the lock held. */
static void give_up(parcel_team *team, int code, const char *what)
{
    parcel_error error;
    parcel_peer own = team->ranks[team->layout.own];
    fail_peer(&error, code, own, "rank %" PRIu64 " has %s the team", own, what);
    runner_break(team, &error);
    runner_advance(team, false);
}

void parcel_team_cancel(parcel_team *team)
{
    struct teams *teams = team->teams;
    lock_acquire(&teams->lock);
    give_up(team, PARCEL_ECANCELED, "cancelled the operations of");
    lock_release(&teams->lock);
    parcel_wake(teams->port);
}

/* With the lock held. A member that has begun another operation must not wait for us. */
static void release(parcel_team *team)
{
    struct family *family = team->family;
    if (!list_empty(&team->messages) || !list_empty(&team->operations))
        give_up(team, PARCEL_EINVAL, "freed");
    if (team->failure.code < 0 &&
        (family->failure || (family->failure = malloc(sizeof team->failure)) != NULL))
        *family->failure = team->failure;
    runner_drop(team);
}

int parcel_team_free(parcel_team *team)
{
    if (!team)
        return 0;
    struct teams *teams = team->teams;
    lock_acquire(&teams->lock);
    bool is_idle = list_empty(&team->operations);
    if (is_idle && team->survivors)
        release(team->survivors); /* its barrier has no buffers, and so ends at once */
    if (is_idle)
        release(team);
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
    census->count = 0;
    for (size_t member = 0; member < census->team->layout.size; member++) {
        const struct teams *teams = census->team->teams;
        parcel_peer rank = census->team->ranks[member];
        if (parcel_peer_state(teams->port, rank, NULL) == 0 && !teams->is_closing[rank])
            census->living[census->count++] = rank;
    }
    return census->count != census->team->count_refuted;
}

/* A member may have said that it is closing since it was counted. */
static void propose(parcel_team *survivors)
{
    struct teams *teams = survivors->teams;
    lock_acquire(&teams->lock);
    survivors->is_proposed = true;
    ranks_announce_shrink(survivors);
    for (size_t member = 0; member < survivors->layout.size; member++)
        if (teams->is_closing[survivors->ranks[member]])
            runner_break(survivors, &(parcel_error){PARCEL_EPEER, survivors->ranks[member],
                                                    "a member is closing its port"});
    lock_release(&teams->lock);
}

/* Makes a team of those that seem to be left, unless an earlier call has, and passes its barrier.
 */
static int try_survivors(parcel_team *team, struct census *census, uint64_t deadline,
                         parcel_error *error)
{
    if (team->survivors)
        return parcel_team_wait(team->survivors, milliseconds_until(deadline), error);
    int status =
        parcel_wait(team->teams->port, has_changed, census, milliseconds_until(deadline), error);
    if (status == 0)
        status = teams_add(team->teams, census->living, census->count, team->lineage,
                           &team->survivors, error);
    if (!team->survivors)
        return status;
    propose(team->survivors);
    return parcel_team_barrier(team->survivors, NULL, milliseconds_until(deadline), error);
}

/* A team's id depends on its members, so its barrier is passed only if all of them count the same
 * survivors. Every loss reaches every rank, so in the end they do. */
int parcel_team_shrink(parcel_team *team, parcel_team **survivors, int timeout_ms,
                       parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    struct census census = {team, malloc(team->layout.size * sizeof *census.living), 0};
    int status = census.living ? PARCEL_EPEER : fail_plainly(error, PARCEL_ENOMEM);
    while (status == PARCEL_EPEER) {
        status = try_survivors(team, &census, deadline, error);
        if (status == 0 || status == PARCEL_ETIMEDOUT || status == PARCEL_ESTOPPED ||
            !team->survivors)
            break;
        team->count_refuted = status == PARCEL_EPEER ? team->survivors->layout.size : 0;
        parcel_team_free(team->survivors);
        team->survivors = NULL;
    }
    free(census.living);
    *survivors = status == 0 ? team->survivors : NULL;
    if (*survivors) {
        lock_acquire(&team->teams->lock);
        team->survivors->is_proposed = false;
        lock_release(&team->teams->lock);
        team->survivors = NULL;
    }
    return status == PARCEL_ETIMEDOUT
               ? fail(error, status,
                      "timed out waiting for the team's survivors to agree on who is left")
               : status;
}
