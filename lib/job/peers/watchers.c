/* Keeps the subscribers, and tells them of events. */
#include "job/peers/watchers.h"

#include <stdlib.h>

struct watcher {
    parcel_watcher *callback;
    void *arg;
};

/* The index of the matching slot, or else the count. */
static size_t find(const struct watchers *watchers, parcel_watcher *callback, const void *arg)
{
    size_t index = 0;
    while (index < watchers->count &&
           (watchers->slots[index].callback != callback || watchers->slots[index].arg != arg))
        index++;
    return index;
}

int watchers_add(struct watchers *watchers, parcel_watcher *callback, void *arg)
{
    lock_acquire(&watchers->lock);
    size_t index = find(watchers, NULL, NULL);
    struct watcher *slots = watchers->slots;
    if (index == watchers->count && (slots = realloc(slots, (index + 1) * sizeof *slots)) != NULL) {
        watchers->slots = slots;
        watchers->count++;
    }
    if (slots)
        slots[index] = (struct watcher){callback, arg};
    lock_release(&watchers->lock);
    return slots ? 0 : PARCEL_ENOMEM;
}

int watchers_remove(struct watchers *watchers, parcel_watcher *callback, void *arg)
{
    lock_acquire(&watchers->lock);
    size_t index = find(watchers, callback, arg);
    bool is_found = callback && index < watchers->count;
    if (is_found)
        watchers->slots[index] = (struct watcher){0};
    lock_release(&watchers->lock);
    return is_found ? 0 : PARCEL_EINVAL;
}

void watchers_tell(struct watchers *watchers, const parcel_event *event)
{
    lock_acquire(&watchers->lock);
    for (size_t index = 0; index < watchers->count; index++) {
        struct watcher watcher = watchers->slots[index];
        lock_release(&watchers->lock);
        if (watcher.callback)
            watcher.callback(event, watcher.arg);
        lock_acquire(&watchers->lock);
    }
    lock_release(&watchers->lock);
}

void watchers_destroy(struct watchers *watchers)
{
    free(watchers->slots);
}
