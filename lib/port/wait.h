/* The one loop behind every blocking call and polling thread: poll, spin, yield, then sleep. */
#pragma once

#include "core/core.h"
#include "port/homes.h"
#include "port/sleepers.h"

/* How long some lanes have had nothing to do. It outlasts a call, so that a loop of short waits
 * spins only once. */
struct idleness {
    _Alignas(CACHE_LINE) _Atomic uint64_t mark;
    _Atomic uint64_t since;
};

/* The lanes `first`, `first + step`, ... of a core. */
struct lane_set {
    unsigned first, step;
    struct idleness *idleness;
    bool prefers_own; /* of them, which homes.h chooses */
};

struct waiting {
    struct context *context;
    bool is_oversubscribed;
    struct sleepers sleepers;
    struct idleness idleness; /* of all the lanes */
    struct idleness lane_idleness[MAX_LANES];
    struct homes homes;
};

struct wait {
    struct lane_set lanes;
    bool (*until)(void *arg); /* never called again once true */
    void *arg;
    struct interest interest;
    int timeout_ms;
};

void waiting_init(struct waiting *waiting, struct context *context);
void waiting_destroy(struct waiting *waiting);

static inline struct lane_set waiting_all_lanes(struct waiting *waiting)
{
    return (struct lane_set){0, 1, &waiting->idleness, false};
}

static inline struct lane_set waiting_own_lanes(struct waiting *waiting)
{
    return (struct lane_set){0, 1, &waiting->idleness, true};
}

static inline struct lane_set waiting_one_lane(struct waiting *waiting, unsigned lane)
{
    return (struct lane_set){lane, MAX_LANES, &waiting->lane_idleness[lane], false};
}

static IN_LINE bool waiting_pass_locked(struct waiting *waiting, struct lane *lane)
{
    if (unlikely(lane->armed) && atomic_load(&waiting->sleepers.count) == 0)
        lane->armed = false;
    return pass_run(lane);
}

static IN_LINE void waiting_unlock(struct waiting *waiting, struct lane *lane, bool got_on)
{
    if (!got_on)
        biased_lock_discount(&lane->lock);
    lane_unlock(lane);
    if (got_on)
        sleepers_ring(&waiting->sleepers, RING_FOR_CALLBACKS);
}

/* One pass over the lanes. */
bool waiting_pass(struct waiting *waiting, struct lane_set lanes);
/* Sends what has been batched on this thread's lanes. */
void waiting_push(struct waiting *waiting);
/* Returns false at the time-out. */
bool waiting_run(struct waiting *waiting, const struct wait *wait);
/* Waits on all the lanes. */
bool waiting_until(struct waiting *waiting, bool (*until)(void *arg), void *arg, int timeout_ms);

/* The same until callbacks have brought a count to `goal`. No other callback wakes the thread. */
bool waiting_for_count(struct waiting *waiting, const _Atomic uint64_t *count, uint64_t goal,
                       int timeout_ms);
/* Sleeps, with no progress, until a condition holds that comes with the host's `wake`. */
void waiting_aside(struct waiting *waiting, bool (*until)(void *arg), void *arg, int timeout_ms);

/* Changes whenever anything gets done on the lanes. */
uint64_t waiting_mark(const struct waiting *waiting, struct lane_set lanes);
/* Arms the lanes, for an enlisted sleeper, and brings *wake_at forward to when it must look again.
 * False if there is work to do first. */
bool waiting_arm(struct waiting *waiting, struct lane_set lanes, uint64_t now, uint64_t *wake_at);
