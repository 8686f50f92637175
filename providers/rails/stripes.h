/* Reads, of which the long ones are spread over the rails. */
#pragma once

#include "rails/state.h"

int rails_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op);

/* NULL if the operation is the core's own. */
static inline struct stripe *as_stripe(const struct rails *rails, struct link_op *op)
{
    return (uintptr_t)op - (uintptr_t)rails->stripes < sizeof rails->stripes
               ? container_of(op, struct stripe, op)
               : NULL;
}

/* Takes a stripe's event from its rail, and returns the one for the core. */
struct link_event stripe_ended(struct rails *rails, struct stripe *stripe, int status);
/* Posts the stripes that wait. Returns whether one has failed, with its event. */
bool stripes_post_waiting(struct rails *rails, struct link_event *failure);
