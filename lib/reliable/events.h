/* The events of streams. Raising one needs no memory, so none is ever dropped; repeats of one kind
 * are merged until it has been announced. */
#pragma once

#include "reliable/types.h"

/* `action` is for the kinds that name one. */
void events_raise(struct stream *stream, parcel_event_kind kind, parcel_action action);
/* Tells the subscribers. It leaves the lane's lock meanwhile. */
void events_announce(struct lane *lane);
