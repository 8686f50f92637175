/* Picks the queue that an item goes to, by its route's policy. */
#pragma once

#include "layers/flow/producer.h"

/* Fails with ENOENT, EINVAL or EREFUSED. The sender may have no room. */
int balancer_choose(struct route *route, const parcel_item *item, struct sender **sender,
                    parcel_error *error);
