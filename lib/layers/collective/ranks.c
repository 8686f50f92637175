/* What ranks must tell each other outside any team, once one has been lost.
 *
 * One that has not heard every rank's host asks for them, since others may have, and all must
 * arrange their teams alike. And one that has finished, and waits in parcel_close, says so when a
 * shrink would otherwise wait for it. */
#include "base/clock.h"
#include "base/error.h"
#include "layers/collective/state.h"

#include <string.h>

/* The serial of a message of FAMILY_OF_RANKS. */
enum kind_of_news { HOST_IS_ASKED, HOST_IS_TOLD, RANK_IS_CLOSING };

/* It is too small to be refused for room, and a rank that has gone needs no news. */
static void tell(struct teams *teams, parcel_peer rank, struct message_header header)
{
    struct {
        struct message_header header;
        uint64_t host;
    } body = {header, teams->own_host};
    int status = parcel_send(teams->port, rank, teams->copied, &body, sizeof body);
    (void)status;
}

bool ranks_take_message(struct teams *teams, struct message_header header, const parcel *p)
{
    parcel_peer rank = parcel_source(p);
    if (header.serial == HOST_IS_ASKED)
        tell(teams, rank, (struct message_header){FAMILY_OF_RANKS, HOST_IS_TOLD, 0});
    if (header.serial == HOST_IS_TOLD)
        memcpy(&teams->hosts[rank], (const struct message_header *)parcel_body(p) + 1,
               min_u64(parcel_body_size(p) - sizeof header, sizeof *teams->hosts));
    return header.serial == RANK_IS_CLOSING && !atomic_exchange(&teams->is_closing[rank], true);
}

/* ---- Shrinks ---- */

void ranks_announce_shrink(parcel_team *team)
{
    tell(team->teams, team->ranks[(team->layout.own + 1) % team->layout.size],
         (struct message_header){team->id.family, team->id.serial, SIGNATURE_OF_SHRINK});
}

void ranks_doubt_shrink(parcel_team *team)
{
    size_t partners[MOST_PARTNERS];
    for (size_t count = plan_partners(&team->layout, partners); count > 0;)
        tell(team->teams, team->ranks[partners[--count]],
             (struct message_header){team->id.family, team->id.serial, SIGNATURE_OF_DOUBT});
}

void ranks_say_if_closing(struct teams *teams)
{
    if (!teams->has_begun_closing || teams->awaited_shrinks == 0 ||
        atomic_exchange(&teams->is_closing[parcel_rank(teams->port)], true))
        return;
    for (parcel_peer rank = 0; rank < teams->rank_count; rank++)
        tell(teams, rank, (struct message_header){FAMILY_OF_RANKS, RANK_IS_CLOSING, 0});
}

/* ---- Hosts ---- */

struct inquiry {
    struct teams *teams;
    parcel_peer answered; /* the ranks below this */
};

/* Only a rank that closes without having made a team has no handler. */
static void note_refusal(const parcel_error *error, void *is_closing)
{
    if (error && error->code == PARCEL_ENOACTION)
        *(atomic_bool *)is_closing = true;
}

static bool all_have_answered(void *arg)
{
    struct inquiry *inquiry = arg;
    struct teams *teams = inquiry->teams;
    lock_acquire(&teams->lock);
    while (inquiry->answered < teams->rank_count &&
           (teams->hosts[inquiry->answered] || teams->is_closing[inquiry->answered] ||
            parcel_peer_state(teams->port, inquiry->answered, NULL) < 0))
        inquiry->answered++;
    lock_release(&teams->lock);
    return inquiry->answered == teams->rank_count;
}

int ranks_ask_for_hosts(struct teams *teams, uint64_t deadline, parcel_error *error)
{
    static const struct message_header question = {FAMILY_OF_RANKS, HOST_IS_ASKED, 0};
    for (parcel_peer rank = 0; rank < teams->rank_count; rank++) {
        parcel_message message = {
            rank, teams->copied, .body = &question, .body_size = sizeof question,
            .completion = {.done = note_refusal, .arg = &teams->is_closing[rank]}};
        if (parcel_post(teams->port, &message, 0, error) == PARCEL_ENOMEM)
            return PARCEL_ENOMEM;
    }
    struct inquiry inquiry = {teams, 0};
    int status =
        parcel_wait(teams->port, all_have_answered, &inquiry, milliseconds_until(deadline), error);
    if (status == PARCEL_ETIMEDOUT)
        fail_peer(error, status, inquiry.answered,
                  "timed out waiting for rank %zu to make the job's team",
                  (size_t)inquiry.answered);
    return status;
}
