/* The producer's ends of the streams. */
#pragma once

#include "layers/flow/producer.h"

void sender_add(struct sender *sender, struct delivery *delivery);
/* Opens the stream if need be, and sends what the window and the port have room for. */
void sender_push(struct sender *sender);
void sender_destroy(struct sender *sender);

/* Moves items off lost connections, drops those that have been cleared, and pushes the rest. */
void senders_review(parcel_flow *flow);
/* Frees the senders and connections that have no more use. */
void senders_collect(parcel_flow *flow);
void senders_fail_all(parcel_flow *flow);
void senders_lose_peer(parcel_flow *flow, parcel_peer peer, const parcel_error *why);
void senders_take_control(parcel_flow *flow, parcel_peer from, const struct control *control);
/* The sent delivery that an answer is for, or NULL. */
struct delivery *senders_find_answered(parcel_flow *flow, parcel_peer from,
                                       const struct trailer *trailer);
