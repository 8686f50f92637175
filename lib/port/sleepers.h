/* The threads asleep on a port, each with a bell (an eventfd) of its own.
 *
 * Of those that wait on all the lanes, one *leads*: it watches the links, and is woken for work.
 * The rest are woken only for their own conditions, or to take the lead when it leaves. */
#pragma once

#include "base/list.h"
#include "base/lock.h"

/* What is news to a sleeper, besides work for its lanes. */
struct interest {
    bool in_callbacks;             /* one on another thread may do what it waits for */
    const _Atomic uint64_t *count; /* or NULL. If given, only its reaching `goal` is news */
    uint64_t goal;
};

struct sleeper {
    struct list node; /* in `asleep` until rung */
    int bell;
    struct interest interest;
    bool may_follow, was_rung, was_promoted;
};

struct sleepers {
    atomic_uint count;       /* this and the next are read with no lock, to skip ringing */
    atomic_uint *interested; /* in callbacks */
    struct lock lock;        /* taken after a lane's */
    struct list asleep, spare;
    struct sleeper *leader;
};

enum ringing { RING_FOR_CALLBACKS, RING_FOR_WORK, RING_ALL };

void sleepers_init(struct sleepers *sleepers, atomic_uint *interested);
/* All must have been given back. */
void sleepers_destroy(struct sleepers *sleepers);

/* Makes some ahead of need, while the process still has descriptors. */
void sleepers_stock(struct sleepers *sleepers, size_t count);
/* NULL if the system has no descriptor or memory for one. */
struct sleeper *sleepers_take(struct sleepers *sleepers);
void sleepers_give(struct sleepers *sleepers, struct sleeper *sleeper);

/* From here on the bell rings for news. Look for work *after* this, or a wake-up can be lost.
 * Returns whether it follows another sleeper. */
bool sleepers_enlist(struct sleepers *sleepers, struct sleeper *sleeper, struct interest interest,
                     bool may_follow);
/* Whether it was woken only to lead. It is then still enlisted, and its bell is silent again. */
bool sleepers_take_promotion(struct sleepers *sleepers, struct sleeper *sleeper);
/* Leaves the list, if still on it, and silences the bell. */
void sleepers_dismiss(struct sleepers *sleepers, struct sleeper *sleeper);

void sleepers_ring_slowly(struct sleepers *sleepers, enum ringing ringing);

static inline void sleepers_ring(struct sleepers *sleepers, enum ringing ringing)
{
    if (atomic_load(ringing == RING_FOR_CALLBACKS ? sleepers->interested : &sleepers->count) > 0)
        sleepers_ring_slowly(sleepers, ringing);
}
