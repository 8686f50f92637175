/* A stream's troubles with its link and its peer, and the events that it raises. */
#include "core/stream.h"

/* How often a post is tried before its error fails the peer. */
enum { LINK_ATTEMPTS = 8 };

bool stream_reject(struct stream *stream, const char *offence)
{
    stream->lane->counters.of[PACKETS_DROPPED]++;
    peer_fail(stream->peer, "it sent %s", offence);
    return false;
}

bool stream_lacks(struct stream *stream, enum shortage shortage)
{
    stream->watchdog.shortage = shortage;
    stream_watch(stream);
    stream_retry_later(stream);
    return false;
}

void stream_put_off(struct stream *stream, int status, unsigned *refusals)
{
    stream->lane->counters.of[status == PARCEL_EAGAIN ? STALLS_LINK : RETRIES]++;
    if (!stream->watchdog.was_put_off)
        stream_trace(stream, (struct trace_event){.kind = TRACE_LINK_BUSY});
    if (status == PARCEL_ESYSTEM || status == PARCEL_ENOMEM)
        stream->watchdog.shortage = SHORT_IN_LINK;
    else if (status != PARCEL_EAGAIN && ++*refusals == LINK_ATTEMPTS)
        peer_fail(stream->peer, "%s", stream->link->trouble.text);
    stream->watchdog.was_put_off = true;
    stream_watch(stream);
    stream_retry_later(stream);
}

uint64_t stream_validity(const struct stream *stream)
{
    /* Scrambled, since the memory of a word that is gone may come to hold the token itself. */
    return (stream->peer->token ^ stream->number) * UINT64_C(0x9e3779b97f4a7c15) | 1;
}

/* ---- Events ---- */

void stream_raise(struct stream *stream, parcel_event_kind kind)
{
    if (stream->events == 0) {
        stream_begin_work(stream);
        list_append(&stream->lane->to_announce, &stream->in_announce);
        stream->lane->work |= WORK_ANNOUNCE;
    }
    stream->events |= 1U << kind;
}

static void announce(struct stream *stream)
{
    struct lane *lane = stream->lane;
    struct watchers *watchers = &lane->context->watchers;
    parcel_peer peer = stream->peer->id;
    parcel_action unknown = stream->lender.unhandled_action;
    unsigned kinds = stream->events;
    parcel_error error;
    stream->events = 0;
    lane_leave_for_callback(lane);
    if (kinds & 1U << PARCEL_EVENT_NO_ACTION) {
        peer_explain_no_action(peer, unknown, &error);
        watchers_tell(watchers,
                      &(parcel_event){PARCEL_EVENT_NO_ACTION, peer, stream->channel, &error});
    }
    if (kinds & 1U << PARCEL_EVENT_FETCH_FAILED) {
        peer_explain_status(stream->peer, &error);
        watchers_tell(watchers,
                      &(parcel_event){PARCEL_EVENT_FETCH_FAILED, peer, stream->channel, &error});
    }
    if (kinds & 1U << PARCEL_EVENT_ROOM)
        watchers_tell(watchers, &(parcel_event){PARCEL_EVENT_ROOM, peer, stream->channel, NULL});
    lane_return_from_callback(lane);
    stream_end_work(stream);
}

void streams_announce(struct lane *lane)
{
    struct list due;
    list_move(&due, &lane->to_announce);
    lane->work &= ~(unsigned)WORK_ANNOUNCE;
    while (!list_empty(&due))
        announce(stream_at(list_pop(&due), in_announce));
}
