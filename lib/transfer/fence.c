/* Sends a bare header behind a guest's reads. One serves all the sends that wait. */
#include "transfer/fence.h"

#include "reliable/stream.h"
#include "transfer/send.h"

struct fence {
    struct posted posted;
    struct wire_header packet;
    struct stream *stream;
    struct send *sends;
};

static void let_go(struct send *sends)
{
    for (struct send *send; (send = sends) != NULL;) {
        sends = send->next_at_fence;
        send_stop_awaiting(send, AWAITS_FENCE, 0);
    }
}

void fence_hold(struct send *send)
{
    struct stream *stream = send->completion.stream;
    struct sender *sender = &stream->transfer->sender;
    const struct mr *first = send->mrs[0];
    if (!stream->link->traits.finishes_begun_reads || !first || !(first->access & LINK_FOR_GUEST))
        return;
    for (struct mr **mr = send->mrs; mr < send->mrs + send->mr_count; mr++)
        if (*mr && (*mr)->access & LINK_FOR_GUEST) {
            endpoint_deregister(stream->endpoint, *mr);
            *mr = NULL;
        }
    send->awaits |= AWAITS_FENCE;
    send->next_at_fence = sender->unfenced;
    sender->unfenced = send;
    stream_schedule_transmit(stream);
}

/* A send fails only with its connection, and so with the reads. */
static void fence_ended(struct posted *posted, int status)
{
    struct fence *fence = container_of(posted, struct fence, posted);
    struct send *sends = fence->sends;
    (void)status;
    stream_give_memory(fence->stream, fence);
    let_go(sends);
}

void fence_pump(struct stream *stream)
{
    struct sender *sender = &stream->transfer->sender;
    if (likely(!sender->unfenced))
        return;
    struct fence *fence = stream_take_memory(stream, sizeof *fence);
    if (!fence) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return;
    }
    *fence =
        (struct fence){{.ended = fence_ended}, outbox_greeting(stream), stream, sender->unfenced};
    struct link_piece piece = {&fence->packet, sizeof fence->packet, NULL};
    int status = stream_has_link_room(stream)
                     ? stream->link->methods->send(stream->link, stream->address, &piece, 1,
                                                   &fence->posted.op)
                     : PARCEL_EAGAIN;
    if (!stream_link_accepted(stream, status, &sender->fence_refusals)) {
        stream_give_memory(stream, fence);
        return;
    }
    sender->unfenced = NULL;
    if (status == LINK_DONE)
        fence_ended(&fence->posted, 0);
    else
        stream_track(stream, &fence->posted);
}

void fence_abandon(struct stream *stream)
{
    struct send *sends = stream->transfer->sender.unfenced;
    stream->transfer->sender.unfenced = NULL;
    let_go(sends);
}
