/* Queues a stream's events, and announces them. */
#include "reliable/events.h"

#include "reliable/state.h"
#include "reliable/stream.h"

void events_raise(struct stream *stream, parcel_event_kind kind, parcel_action action)
{
    if (state_of(stream)->events.kinds == 0) {
        stream_begin_work(stream);
        list_append(lane_queue(stream->lane, QUEUE_EVENTS), &state_of(stream)->events.in_lane);
    }
    state_of(stream)->events.kinds |= 1U << kind;
    if (kind == PARCEL_EVENT_NO_ACTION)
        state_of(stream)->events.action = action;
}

static void announce(struct stream *stream)
{
    struct lane *lane = stream->lane;
    struct watchers *watchers = &lane->context->watchers;
    unsigned kinds = state_of(stream)->events.kinds;
    parcel_action unknown = state_of(stream)->events.action;
    state_of(stream)->events.kinds = 0;

    lane_leave_for_callback(lane);
    if (kinds & 1U << PARCEL_EVENT_NO_ACTION) {
        parcel_error error;
        peer_explain_no_action(stream->peer->id, unknown, &error);
        watchers_tell(watchers, &(parcel_event){PARCEL_EVENT_NO_ACTION, stream->peer->id,
                                                stream->channel, &error});
    }
    if (kinds & 1U << PARCEL_EVENT_FETCH_FAILED) {
        parcel_error error;
        peer_explain_status(stream->peer, &error);
        watchers_tell(watchers, &(parcel_event){PARCEL_EVENT_FETCH_FAILED, stream->peer->id,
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
    list_move(&due, lane_queue(lane, QUEUE_EVENTS));
    while (!list_empty(&due))
        announce(stream_at(list_pop(&due), events.in_lane));
}
