/* A stream's holds, its places in the lane's queues, and its errors. */
#include "reliable/stream.h"

#include "reliable/state.h"

/* How often a send or read is tried before its error fails the peer. */
enum { LINK_ATTEMPTS = 8 };

void stream_hold(struct stream *stream)
{
    state_of(stream)->holds++;
}

void stream_drop(struct stream *stream)
{
    if (unlikely(--state_of(stream)->holds == 0))
        stream->lane->context->reliable->callbacks->close(stream);
}

void stream_begin_work(struct stream *stream)
{
    state_of(stream)->work.begun++;
    stream_hold(stream);
}

void stream_end_work(struct stream *stream)
{
    state_of(stream)->work.ended++;
    stream_drop(stream);
}

struct stream_work stream_work_so_far(const struct stream *stream)
{
    return state_of(stream)->work;
}

bool stream_is_torn_down(const struct stream *stream)
{
    return state_of(stream)->is_torn_down;
}

/* ---- Queues ---- */

void stream_schedule_receive(struct stream *stream)
{
    list_append_once(lane_queue(stream->lane, QUEUE_RECEIVE), &state_of(stream)->in_receive);
}

void stream_schedule_transmit(struct stream *stream)
{
    list_append_once(lane_queue(stream->lane, QUEUE_TRANSMIT), &state_of(stream)->in_transmit);
}

void stream_retry_later(struct stream *stream)
{
    list_append_once(lane_queue(stream->lane, QUEUE_RETRY), &state_of(stream)->in_retry);
}

void stream_signal(struct stream *stream, unsigned flags)
{
    state_of(stream)->outbox.header_due = true;
    state_of(stream)->outbox.header_flags |= (uint8_t)flags;
    stream_schedule_transmit(stream);
}

void stream_watch(struct stream *stream)
{
    list_append_once(lane_queue(stream->lane, QUEUE_WATCHED), &state_of(stream)->watchdog.in_lane);
}

struct stream *streams_next_to_receive(struct lane *lane)
{
    return stream_at(list_pop(lane_queue(lane, QUEUE_RECEIVE)), in_receive);
}

void streams_transmit(struct lane *lane, void (*pump)(struct stream *stream))
{
    struct list due;
    list_move(&due, lane_queue(lane, QUEUE_TRANSMIT));
    while (!list_empty(&due)) {
        struct stream *stream = stream_at(list_pop(&due), in_transmit);
        if (peer_lives(stream->peer))
            pump(stream);
    }
}

void streams_retry(struct lane *lane)
{
    while (lane_has(lane, QUEUE_RETRY)) {
        struct stream *stream = stream_at(list_pop(lane_queue(lane, QUEUE_RETRY)), in_retry);
        stream_schedule_receive(stream);
        stream_schedule_transmit(stream);
    }
}

void streams_retry_transmits(struct lane *lane)
{
    list_each (node, lane_queue(lane, QUEUE_RETRY))
        stream_schedule_transmit(stream_at(node, in_retry));
}

bool streams_still_need_pushing(struct lane *lane)
{
    list_each (node, lane_queue(lane, QUEUE_PUSHED))
        if (list_empty(&state_of(stream_at(node, in_pushed))->outbox.queue))
            list_remove(node);
    return lane_has(lane, QUEUE_PUSHED);
}

struct stream *streams_after(struct lane *lane, struct stream *stream)
{
    struct list *all = &lane->reliable->streams;
    struct list *next = stream ? state_of(stream)->in_lane.next : all->next;
    return next == all ? NULL : stream_at(next, in_lane);
}

/* ---- The link, and troubles ---- */

bool stream_has_link_room(const struct stream *stream)
{
    return endpoint_has_room(stream->endpoint, state_of(stream)->posted);
}

void stream_track(struct stream *stream, struct posted *posted)
{
    endpoint_track(stream->endpoint, posted, &state_of(stream)->posted);
}

void stream_reject(struct stream *stream, const char *offence)
{
    lane_count(stream->lane, PACKETS_DROPPED, 1);
    peer_fail(stream->peer, "it sent %s", offence);
}

void stream_count_link_error(struct stream *stream, unsigned *errors)
{
    if (peer_lives(stream->peer) && ++*errors == LINK_ATTEMPTS)
        peer_fail(stream->peer, "%s", stream->link->trouble.text);
}

bool stream_link_accepted(struct stream *stream, int status, unsigned *refusals)
{
    if (likely(status >= 0)) {
        *refusals = 0;
        return true;
    }
    lane_count(stream->lane, status == PARCEL_EAGAIN ? STALLS_LINK : RETRIES, 1);
    if (!state_of(stream)->watchdog.was_put_off)
        stream_trace(stream, (struct trace_event){.kind = TRACE_LINK_BUSY});
    if (status == PARCEL_ESYSTEM || status == PARCEL_ENOMEM)
        state_of(stream)->watchdog.shortage = SHORT_IN_LINK;
    else if (status != PARCEL_EAGAIN)
        stream_count_link_error(stream, refusals);
    state_of(stream)->watchdog.was_put_off = true;
    stream_watch(stream);
    stream_retry_later(stream);
    return false;
}

void stream_lacks(struct stream *stream, enum shortage shortage)
{
    state_of(stream)->watchdog.shortage = shortage;
    stream_watch(stream);
    stream_retry_later(stream);
}
