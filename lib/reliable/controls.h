/* A stream's control messages: acks and the like, which use no byte credit, and travel behind the
 * records of whatever packet leaves next. */
#pragma once

#include "reliable/types.h"

/* A control message cannot be allowed to fail, so room for it is reserved beforehand. The room is
 * then used by controls_send, or released. */
bool controls_reserve(struct stream *stream);
void controls_send(struct stream *stream, struct wire_control control);
void controls_release(struct stream *stream);
/* Whether any is queued, or is still with the link. */
bool controls_are_unsent(const struct stream *stream);
/* The same, but of those queued it counts only the kinds from `first` to `last`. */
bool controls_of_kinds_are_unsent(const struct stream *stream, unsigned first, unsigned last);

/* For those that have found no parcel to travel with. True if they are to wait for one. */
bool controls_delay(struct stream *stream);
/* Schedules all that have been waiting so. */
void controls_end_delays(struct lane *lane);
