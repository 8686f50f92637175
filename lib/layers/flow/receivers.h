/* The consumer's ends of the streams. */
#pragma once

#include "layers/flow/consumer.h"

/* Shows a parcel as an item. False if it has no trailer. It needs no lock. */
bool item_parse(const parcel *p, parcel_item *item, struct trailer *trailer);
/* Returns the item if it is for the caller to give to its queue's handler. */
struct received *receivers_take_item(parcel_flow *flow, parcel *p);
void receivers_take_control(parcel_flow *flow, parcel_peer from, const struct control *control);
void receivers_lose_peer(parcel_flow *flow, parcel_peer peer);
void receiver_destroy(struct receiver *receiver);
void receivers_flush_acks(parcel_flow *flow);
/* Drops the waiting items that have been cleared, or all of a retired queue's. */
void receivers_drop_waiting(parcel_queue *queue);
/* Tells the queue's producers that it takes no more. */
void receivers_reset(parcel_queue *queue, const char *why);
/* The same, for those that have no unfinished item in it. */
void receivers_reset_idle(parcel_queue *queue, int status, const char *why);
/* Ends a taken item. It takes the lock itself. `failure` goes with a status other than 0. */
void received_finish(const parcel_item *item, int status, const char *failure);
