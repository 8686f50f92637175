/* A guest could begin a read, leave the bytes in our socket's queue, and acknowledge the send. Once
 * the memory had been used again, it would get what was meant for another. So on a link that
 * finishes begun reads, a guest's send keeps its buffers until an empty packet has left behind
 * them. One such fence serves all the sends that wait. */
#include "core/send.h"

struct fence {
    struct posted posted;
    unsigned char headroom[LINK_HEADROOM];
    struct send *sends;
};

static void let_go(struct send *sends)
{
    for (struct send *send; (send = sends) != NULL;) {
        sends = send->next_at_fence;
        lend_stop_awaiting(send, AWAITS_FENCE, 0);
    }
}

void fence_hold(struct send *send)
{
    struct stream *stream = send->op.stream;
    struct lender *lender = &stream->lender;
    const struct mr *first = send->mrs[0];
    if (!stream->link->traits.finishes_begun_reads || !first || !(first->access & LINK_FOR_GUEST))
        return;
    for (struct mr **mr = send->mrs; mr < send->mrs + send->mr_count; mr++)
        if (*mr && (*mr)->access & LINK_FOR_GUEST) {
            endpoint_deregister(stream->endpoint, *mr);
            *mr = NULL;
        }
    send->awaits |= AWAITS_FENCE;
    send->next_at_fence = lender->unfenced;
    lender->unfenced = send;
    stream_schedule_transmit(stream);
}

/* A send fails only with its connection, and so with the reads. */
static void fence_ended(struct posted *posted, int status)
{
    struct fence *fence = container_of(posted, struct fence, posted);
    struct send *sends = fence->sends;
    (void)status;
    cache_give(&posted->stream->lane->cache, fence);
    let_go(sends);
}

void fence_pump(struct stream *stream)
{
    struct lender *lender = &stream->lender;
    struct link *link = stream->link;
    struct fence *fence = cache_take(&stream->lane->cache, sizeof *fence);
    if (!fence) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return;
    }
    *fence = (struct fence){{.ended = fence_ended, .stream = stream}, .sends = lender->unfenced};
    struct link_piece nothing = {fence->headroom + LINK_HEADROOM, 0, NULL};
    int status =
        stream_has_link_room(stream)
            ? link->methods->send(link, stream->connection->address, &nothing, 1, &fence->posted.op)
            : PARCEL_EAGAIN;
    if (status < 0) {
        stream_put_off(stream, status, &lender->fence_refusals);
        cache_give(&stream->lane->cache, fence);
        return;
    }
    lender->fence_refusals = 0;
    lender->unfenced = NULL;
    if (status == LINK_DONE)
        fence_ended(&fence->posted, 0);
    else
        stream_track(stream, &fence->posted);
}

void fence_abandon(struct stream *stream)
{
    struct send *sends = stream->lender.unfenced;
    stream->lender.unfenced = NULL;
    let_go(sends);
}
