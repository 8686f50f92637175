/* Adds and removes handlers. */
#include "core/core.h"

#include <stdlib.h>

static int add(struct action_entry *_Atomic *bucket, parcel_action id, struct action wanted)
{
    struct action_entry *entry = *bucket;
    while (entry && entry->version % 2 == 1)
        entry = entry->next;
    if (!entry) {
        if ((entry = calloc(1, sizeof *entry)) == NULL)
            return PARCEL_ENOMEM;
        entry->next = *bucket;
        *bucket = entry;
    }
    entry->id = id;
    entry->handler = wanted.handler;
    entry->arg = wanted.arg;
    entry->on_body = wanted.on_body;
    entry->version++;
    return 0;
}

void actions_take_collectives(struct context *context)
{
    if (!atomic_exchange(&context->takes_collectives, true))
        lanes_defer(context, WORK_OFFER_MEMORY);
}

int actions_set(struct context *context, parcel_action id, parcel_handler *handler, void *arg,
                bool on_body)
{
    struct actions *actions = &context->actions;
    struct action present;
    int status = 0;
    lock_acquire(&actions->lock);
    bool is_present = actions_find(actions, id, &present);
    if (is_present && handler)
        status = PARCEL_EEXIST;
    else if (is_present)
        ((struct action_entry *)without_const(present.entry))->version++;
    else if (handler)
        status = add(&actions->buckets[id % ACTION_BUCKETS], id,
                     (struct action){.handler = handler, .arg = arg, .on_body = on_body});
    lock_release(&actions->lock);
    if (stream_kind_of(id) == STREAM_COLLECTIVES && actions_find(actions, id ^ 1, &present))
        actions_take_collectives(context);
    return status;
}

void actions_destroy(struct actions *actions)
{
    for (int bucket = 0; bucket < ACTION_BUCKETS; bucket++)
        for (struct action_entry *next = actions->buckets[bucket]; next;) {
            struct action_entry *entry = next;
            next = entry->next;
            free(entry);
        }
}
