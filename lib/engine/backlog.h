/* Bounds the memory of unsent parcels: who gets "try again", and when they hear of room. */
#pragma once

#include "base/list.h"
#include "memory/budget.h"

struct lane;
struct stream;

struct backlog {
    struct share share;
    struct list in_lane; /* while a refused sender waits for room */
    size_t wanted;       /* the size last refused */
};

/* False means "try again", and a PARCEL_EVENT_ROOM will follow. */
bool backlog_admit(struct stream *stream, size_t size, struct loan *loan);
/* Whether that much would be admitted as an ordinary loan. */
bool backlog_can_spare(const struct stream *stream, size_t size);
/* For memory that belongs to a parcel already admitted. */
struct loan backlog_overdraw(struct stream *stream, size_t size);
void backlog_repay(struct stream *stream, struct loan *loan);
/* Promises a PARCEL_EVENT_ROOM once more of the backlog has gone. */
void backlog_await_room(struct stream *stream, size_t size);

void backlog_offer_room(struct lane *lane);
void backlog_abandon(struct stream *stream);
