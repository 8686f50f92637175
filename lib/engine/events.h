/* Events and their subscribers. Raising one needs no memory, so none is ever dropped. */
#pragma once

#include "base/list.h"
#include "base/lock.h"

#include <parcel/parcel.h>

struct lane;
struct stream;

/* All zeroes is an empty set. */
struct watchers {
    struct watcher *_Atomic first;
    struct lock lock; /* among writers */
};

/* The events that a stream has yet to announce. Repeats of one kind are merged. */
struct stream_events {
    struct list in_lane;
    unsigned kinds; /* a bit for each parcel_event_kind */
};

int watchers_add(struct watchers *watchers, parcel_watcher *callback, void *arg);
int watchers_remove(struct watchers *watchers, parcel_watcher *callback, void *arg);
/* Runs user code: no lock may be held. */
void watchers_tell(struct watchers *watchers, const parcel_event *event);
void watchers_destroy(struct watchers *watchers);

void events_raise(struct stream *stream, parcel_event_kind kind);
/* Announces the streams' events. It leaves the lane's lock meanwhile. */
void events_announce(struct lane *lane);
