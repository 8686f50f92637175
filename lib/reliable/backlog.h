/* Bounds the memory of unsent parcels: who gets "try again", and when they hear of room. */
#pragma once

#include "base/budget.h"
#include "reliable/types.h"

/* False means "try again", and a PARCEL_EVENT_ROOM will follow. */
bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation);
/* Whether that much would be admitted as an ordinary reservation. */
bool backlog_can_spare(const struct stream *stream, size_t size);
/* For more memory that belongs to a parcel already admitted, with the reservation `first`. */
struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size);
void backlog_release(struct stream *stream, struct reservation *reservation);
/* A send lacks registrations. A PARCEL_EVENT_ROOM follows the second of these. */
void backlog_await_mrs(struct stream *stream);
void backlog_offer_mrs(struct stream *stream);

void backlog_offer_room(struct lane *lane);
void backlog_abandon(struct stream *stream);
