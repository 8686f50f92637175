/* Adds and removes handlers. */
#include "engine/actions.h"

#include "base/hash.h"

#include <stdlib.h>
#include <string.h>

parcel_action parcel_action_named(const char *name)
{
    uint64_t hash = hash_bytes(name, strlen(name));
    return (parcel_action)(hash ^ hash >> 32) | UINT32_C(1) << 31;
}

static int activate(struct action *_Atomic *bucket, const struct action *wanted)
{
    struct action *action = atomic_load(bucket);
    while (action && !(action->id == wanted->id && action->handler == wanted->handler &&
                       action->arg == wanted->arg && action->two_phase == wanted->two_phase))
        action = action->next;
    if (!action) {
        action = malloc(sizeof *action);
        if (!action)
            return PARCEL_ENOMEM;
        *action = *wanted;
        action->next = atomic_load(bucket);
        atomic_store(bucket, action);
    }
    atomic_store(&action->active, true);
    return 0;
}

int actions_set(struct actions *actions, parcel_action id, parcel_handler *handler, void *arg,
                bool two_phase)
{
    int status = 0;
    lock_acquire(&actions->lock);
    struct action *present = actions_find(actions, id);
    if (present && handler)
        status = PARCEL_EEXIST;
    else if (present)
        atomic_store(&present->active, false);
    else if (handler)
        status = activate(
            &actions->buckets[id % ACTION_BUCKETS],
            &(struct action){.id = id, .two_phase = two_phase, .handler = handler, .arg = arg});
    lock_release(&actions->lock);
    return status;
}

void actions_destroy(struct actions *actions)
{
    for (int bucket = 0; bucket < ACTION_BUCKETS; bucket++)
        for (struct action *next = actions->buckets[bucket]; next;) {
            struct action *action = next;
            next = action->next;
            free(action);
        }
}
