/* What ranks must tell each other outside any team, once one has been lost.
 *
 * One that has not heard every rank's host asks for them, since others may have, and all must
 * arrange their teams alike. And one that has finished, and waits in parcel_close, says so when a
 * shrink would otherwise wait for it. */
#pragma once

#include "layers/collective/state.h"

/* Fails as parcel_wait does, or with ENOMEM. */
int ranks_ask_for_hosts(struct teams *teams, uint64_t deadline, parcel_error *error);

/* The rest need the lock. This returns whether it is news that the sender is closing. */
bool ranks_take_message(struct teams *teams, const struct message_header *header, const parcel *p);
/* For a new team of survivors: makes sure that the next member hears of it, whatever its barrier.
 */
void ranks_announce_shrink(parcel_team *team);
/* A member of such a team has gone in good order. If it had passed the barrier, then all have made
 * the team. If not, some may have made another, and only they can say so. */
void ranks_doubt_shrink(parcel_team *team);
void ranks_say_if_closing(struct teams *teams);
