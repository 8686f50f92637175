/* The one loop behind every blocking call and polling thread: poll, spin, yield, then sleep. */
#pragma once

#include "lane/lane.h"
#include "progress/sleepers.h"

/* How long some lanes have had nothing to do. It outlasts a call, so that a loop of short waits
 * spins only once. */
struct idleness {
    _Atomic uint64_t mark, since;
};

/* The lanes `first`, `first + step`, ... of an engine. */
struct lane_set {
    unsigned first, step;
    struct idleness *idleness;
};

struct waiting {
    struct context *context;
    bool is_oversubscribed;
    struct sleepers sleepers;
    _Alignas(CACHE_LINE) struct idleness idleness; /* of all the lanes */
};

struct wait {
    struct lane_set lanes;
    bool (*until)(void *arg); /* never called again once true */
    void *arg;
    bool has_condition; /* callbacks on other threads can make it true; else a bell will ring */
    int timeout_ms;
};

void waiting_init(struct waiting *waiting, struct context *context);
void waiting_destroy(struct waiting *waiting);

static inline struct lane_set waiting_all_lanes(struct waiting *waiting)
{
    return (struct lane_set){0, 1, &waiting->idleness};
}

/* One pass over the lanes. Unless it `insists`, it skips those that other threads are using. */
bool waiting_pass(struct waiting *waiting, struct lane_set lanes, bool insists);
/* Returns false at the time-out. */
bool waiting_run(struct waiting *waiting, const struct wait *wait);
/* Waits on all the lanes. */
bool waiting_until(struct waiting *waiting, bool (*until)(void *arg), void *arg, int timeout_ms);

/* Sleeps, with no progress, until a condition holds that comes with the host's `wake`. */
void waiting_aside(struct waiting *waiting, bool (*until)(void *arg), void *arg, int timeout_ms);

/* Changes whenever anything gets done on the lanes. */
uint64_t waiting_mark(const struct waiting *waiting, struct lane_set lanes);
/* Arms the lanes, for an enlisted sleeper, and brings *wake_at forward to when it must look again.
 * False if there is work to do first. */
bool waiting_arm(struct waiting *waiting, struct lane_set lanes, uint64_t now, uint64_t *wake_at);
