/* Carries out a team's schedules, as their messages come. Every function needs the teams' lock. */
#pragma once

#include "layers/collective/state.h"

/* Goes as far as it can. It may leave the lock meanwhile, and the team may be gone afterwards if
 * its user has freed it. Outside a callback, completions are left for one. */
void runner_advance(parcel_team *team, bool is_in_callback);
/* The first failure is the one that counts. runner_advance must follow. */
void runner_break(parcel_team *team, const parcel_error *failure);
/* Breaks the team if it waits for a member that has left. runner_advance must follow. */
void runner_give_up_on_departed(parcel_team *team);
/* Gives a message of the team to its receive. False if it has none yet. */
bool runner_take(parcel_team *team, const struct message_header *header, parcel *p);
/* Tells a rank that a team has broken. Fails as parcel_post does. */
int runner_tell(struct teams *teams, struct team_id id, parcel_peer rank,
                const parcel_error *failure);

void runner_drop_messages(struct list *messages);
void runner_free_operation(struct operation *operation);
/* It may be the team's last, whose schedule may then serve again. NULL if memory is short. */
struct operation *runner_new_operation(parcel_team *team);
/* Ends one of the team's holds. The last frees it. */
void runner_drop(parcel_team *team);

/* Whether a message's bytes are still at its sender. */
static inline bool runner_is_lent(const parcel *p)
{
    return parcel_chunk_count(p) == 1 && !parcel_chunks(p)->data;
}
