/* A sender's ring of small items that have not been acknowledged. */
#pragma once

#include "layers/flow/producer.h"

enum { RING_BODY = 104 };

static inline bool ring_fits(const parcel_item *item)
{
    return item->chunk_count == 0 && item->body_size <= RING_BODY && !(item->flags & PARCEL_NOW) &&
           !has_completion(&item->completion);
}

/* The sender must have room. False if the item needs a request after all. */
bool ring_send(struct sender *sender, const parcel_item *item);
/* Ends the items that it can, and leaves the ACK's others on the `sent` list. */
void ring_take_ack(struct sender *sender, const struct control *ack);
/* Moves all to the `sent` list. */
void ring_unpack(struct sender *sender);
