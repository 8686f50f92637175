/* Keeps the subscribers, and tells them of events. */
#include "engine/events.h"

#include "engine/stream.h"

#include <stdlib.h>

/* As with actions, entries are switched off and reused but never freed, so readers take no lock. */
struct watcher {
    struct watcher *_Atomic next;
    atomic_bool active;
    parcel_watcher *callback;
    void *arg;
};

/* The link that leads to the matching entry, or else the list's end. */
static struct watcher *_Atomic *find(struct watchers *watchers, parcel_watcher *callback, void *arg,
                                     bool active)
{
    struct watcher *_Atomic *place = &watchers->first;
    for (struct watcher *at = *place; at; at = *place) {
        if (at->callback == callback && at->arg == arg && at->active == active)
            break;
        place = &at->next;
    }
    return place;
}

int watchers_add(struct watchers *watchers, parcel_watcher *callback, void *arg)
{
    lock_acquire(&watchers->lock);
    struct watcher *_Atomic *place = find(watchers, callback, arg, false);
    struct watcher *watcher = *place;
    if (!watcher && (watcher = malloc(sizeof *watcher)) != NULL) {
        *watcher = (struct watcher){.callback = callback, .arg = arg};
        *place = watcher;
    }
    if (watcher)
        watcher->active = true;
    lock_release(&watchers->lock);
    return watcher ? 0 : PARCEL_ENOMEM;
}

int watchers_remove(struct watchers *watchers, parcel_watcher *callback, void *arg)
{
    lock_acquire(&watchers->lock);
    struct watcher *watcher = *find(watchers, callback, arg, true);
    if (watcher)
        watcher->active = false;
    lock_release(&watchers->lock);
    return watcher ? 0 : PARCEL_EINVAL;
}

void watchers_tell(struct watchers *watchers, const parcel_event *event)
{
    for (struct watcher *watcher = watchers->first; watcher; watcher = watcher->next)
        if (watcher->active)
            watcher->callback(event, watcher->arg);
}

void watchers_destroy(struct watchers *watchers)
{
    for (struct watcher *next = watchers->first; next;) {
        struct watcher *watcher = next;
        next = watcher->next;
        free(watcher);
    }
}

void events_raise(struct stream *stream, parcel_event_kind kind)
{
    if (stream->events.kinds == 0) {
        stream_begin_work(stream);
        list_append(&stream->lane->eventful, &stream->events.in_lane);
    }
    stream->events.kinds |= 1U << kind;
}

static void announce(struct stream *stream)
{
    struct lane *lane = stream->lane;
    struct watchers *watchers = &lane->engine->watchers;
    unsigned kinds = stream->events.kinds;
    parcel_action unknown = stream->flush.unknown_action;
    stream->events.kinds = 0;

    lane_leave_for_callback(lane);
    if (kinds & 1U << PARCEL_EVENT_NO_ACTION) {
        parcel_error error;
        peer_explain_no_action(stream->peer->id, unknown, &error);
        watchers_tell(watchers, &(parcel_event){PARCEL_EVENT_NO_ACTION, stream->peer->id,
                                                stream->channel, &error});
    }
    if (kinds & 1U << PARCEL_EVENT_ROOM)
        watchers_tell(watchers,
                      &(parcel_event){PARCEL_EVENT_ROOM, stream->peer->id, stream->channel, NULL});
    lane_return_from_callback(lane);
    stream_end_work(stream);
}

void events_announce(struct lane *lane)
{
    struct list due;
    list_move(&due, &lane->eventful);
    while (!list_empty(&due))
        announce(container_of(list_pop(&due), struct stream, events.in_lane));
}
