/* The threads asleep on a port, each with a bell (an eventfd) of its own. */
#pragma once

#include "base/list.h"
#include "base/lock.h"

struct sleeper {
    struct list node; /* in `asleep` until rung */
    int bell;
    bool has_condition; /* any thread's progress may be what it waits for */
    bool was_rung;
};

struct sleepers {
    atomic_uint count, with_conditions; /* read with no lock, to skip ringing */
    struct lock lock;                   /* taken after a lane's */
    struct list asleep, spare;
};

void sleepers_init(struct sleepers *sleepers);
/* All must have been given back. */
void sleepers_destroy(struct sleepers *sleepers);

/* Makes some ahead of need, while the process still has descriptors. */
void sleepers_stock(struct sleepers *sleepers, size_t count);
/* NULL if the system has no descriptor or memory for one. */
struct sleeper *sleepers_take(struct sleepers *sleepers);
void sleepers_give(struct sleepers *sleepers, struct sleeper *sleeper);

/* From here on the bell rings for news. Look for work *after* this, or a wake-up can be lost. */
void sleepers_enlist(struct sleepers *sleepers, struct sleeper *sleeper, bool has_condition);
/* Leaves the list, if still on it, and silences the bell. */
void sleepers_dismiss(struct sleepers *sleepers, struct sleeper *sleeper);

void sleepers_ring_slowly(struct sleepers *sleepers, bool all);

static inline void sleepers_ring_all(struct sleepers *sleepers)
{
    if (atomic_load(&sleepers->count) > 0)
        sleepers_ring_slowly(sleepers, true);
}

static inline void sleepers_ring_those_with_conditions(struct sleepers *sleepers)
{
    if (atomic_load(&sleepers->with_conditions) > 0)
        sleepers_ring_slowly(sleepers, false);
}
