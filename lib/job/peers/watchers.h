/* The subscribers to a port's events. Any thread may use them without a lane's lock. */
#pragma once

#include "base/lock.h"

#include <parcel/parcel.h>

/* All zeroes is an empty set. */
struct watchers {
    struct lock lock;
    struct watcher *slots; /* a removed one leaves a hole, so that a walk under way misses none */
    size_t count;
};

int watchers_add(struct watchers *watchers, parcel_watcher *callback, void *arg);
int watchers_remove(struct watchers *watchers, parcel_watcher *callback, void *arg);
/* Runs user code: no lock may be held. */
void watchers_tell(struct watchers *watchers, const parcel_event *event);
void watchers_destroy(struct watchers *watchers);
