/* The table of handlers, read with no lock. All zeroes is an empty table. */
#pragma once

#include "base/lock.h"

#include <parcel/parcel.h>

enum { ACTION_BUCKETS = 64 };

/* Entries are only ever added and switched off, so a reader never meets a freed one. */
struct action {
    struct action *next;
    parcel_action id;
    atomic_bool active;
    bool two_phase;
    parcel_handler *handler;
    void *arg;
};

struct actions {
    struct action *_Atomic buckets[ACTION_BUCKETS];
    struct lock lock; /* among writers */
};

/* A NULL handler removes the action. */
int actions_set(struct actions *actions, parcel_action id, parcel_handler *handler, void *arg,
                bool two_phase);
void actions_destroy(struct actions *actions);

static inline struct action *actions_find(const struct actions *actions, parcel_action id)
{
    struct action *action =
        atomic_load_explicit(&actions->buckets[id % ACTION_BUCKETS], memory_order_acquire);
    while (action &&
           !(action->id == id && atomic_load_explicit(&action->active, memory_order_acquire)))
        action = action->next;
    return action;
}

static inline bool action_is_active(const struct action *action)
{
    return atomic_load_explicit(&action->active, memory_order_relaxed);
}

/* For a run of parcels, most of which have the same action as the last. */
static inline const struct action *actions_find_again(const struct actions *actions,
                                                      const struct action *last, parcel_action id)
{
    return likely(last->id == id && action_is_active(last)) ? last : actions_find(actions, id);
}
