/* In a large job, a rank's address is looked up at first contact. Parcels for it wait in their
 * stream meanwhile, so no send blocks.
 *
 * The asker's own address record goes from neighbour to neighbour until it reaches that rank, whose
 * record comes back in the same way. So no one process has to serve the job, or to survive. */
#pragma once

#include "job/liveness/state.h"

/* Sends the questions that other threads have asked for. */
void lookups_review(struct liveness *liveness);
/* Repeats them by other ways, and in the end gives up. */
void lookups_tick(struct liveness *liveness, uint64_t tick);
/* Acts on a FRAME_LOOK_UP. */
void lookups_take(struct connection *connection);
