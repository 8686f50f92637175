/* Tells an output that has refused an item when to try again. */
#pragma once

#include "layers/flow/producer.h"

/* `route` is the one whose chosen sender had no room, or NULL for another reason. */
void room_note_refusal(parcel_output *output, struct route *route);
/* For a sender that has refused an item, and now has room. */
void room_note_sender(struct sender *sender);
/* For a change of the wiring, of a connection, or of the flow's error. */
void room_note_change(parcel_flow *flow);
/* Runs the handlers that are due, and leaves the lock meanwhile. */
void room_report(parcel_flow *flow);
