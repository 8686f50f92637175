/* Bounds the memory of unsent parcels: who gets "try again", and when they hear of room. */
#pragma once

#include "base/list.h"
#include "memory/budget.h"

struct lane;
struct stream;

/* The send budget's halves. A callback cannot wait for room, so it alone may use the second.
 * Replies are never refused, and count against neither. */
enum account { ACCOUNT_ORDINARY, ACCOUNT_OVERDRAFT, ACCOUNT_REPLIES, ACCOUNTS };

struct backlog {
    struct quota quotas[ACCOUNTS];
    struct list in_lane; /* while a refused sender waits for room */
    size_t wanted;       /* the size last refused */
    bool lacks_mrs;      /* there is no room until one of the stream's sends has ended */
};

/* False means "try again", and a PARCEL_EVENT_ROOM will follow. */
bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation);
/* Whether that much would be admitted as an ordinary reservation. */
bool backlog_can_spare(const struct stream *stream, size_t size);
/* For more memory that belongs to a parcel already admitted, on the reservation `first`. */
struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size);
void backlog_release(struct stream *stream, struct reservation *reservation);
/* Promises a PARCEL_EVENT_ROOM once `lacks_mrs` has been cleared. */
void backlog_await_mrs(struct stream *stream);

void backlog_offer_room(struct lane *lane);
void backlog_abandon(struct stream *stream);
