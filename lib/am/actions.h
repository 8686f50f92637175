/* The table of handlers. Finding one takes no lock. All zeroes is an empty table. */
#pragma once

#include "base/lock.h"

#include <parcel/parcel.h>

enum { ACTION_BUCKETS = 64 };

/* Entries are reused but never freed, so a reader never meets a freed one. `version` is odd while
 * the entry is in use, and a reader that finds it unchanged has read the rest whole. */
struct action_entry {
    struct action_entry *next;
    atomic_uint_least64_t version;
    _Atomic parcel_action id;
    atomic_bool on_body;
    parcel_handler *_Atomic handler;
    void *_Atomic arg;
};

struct actions {
    struct action_entry *_Atomic buckets[ACTION_BUCKETS];
    struct lock lock; /* among writers */
};

/* A handler, as it was when it was found. */
struct action {
    parcel_handler *handler;
    void *arg;
    bool on_body;
    const struct action_entry *entry;
    uint64_t version;
};

/* A NULL handler removes the action. */
int actions_set(struct actions *actions, parcel_action id, parcel_handler *handler, void *arg,
                bool on_body);
void actions_destroy(struct actions *actions);

static inline bool action_is_current(const struct action *action)
{
    return atomic_load_explicit(&action->entry->version, memory_order_relaxed) == action->version;
}

static inline bool actions_find(const struct actions *actions, parcel_action id,
                                struct action *found)
{
    for (const struct action_entry *entry = actions->buckets[id % ACTION_BUCKETS]; entry;
         entry = entry->next) {
        uint64_t version = entry->version;
        if (entry->id != id || version % 2 == 0)
            continue;
        *found = (struct action){entry->handler, entry->arg, entry->on_body, entry, version};
        if (likely(action_is_current(found)))
            return true;
    }
    return false;
}
