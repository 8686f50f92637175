/* The sender's side of a withdrawal. am/withdrawals.c has the receiver's. */
#include "transfer/withdrawal.h"

#include "base/clock.h"
#include "reliable/controls.h"
#include "reliable/stream.h"
#include "transfer/send.h"

/* The receiver ignores a request that comes while it is reading, so the tick repeats it. */
static void ask(struct send *send)
{
    struct stream *stream = send->completion.stream;
    if (send->awaits & AWAITS_ACK && controls_reserve(stream))
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_WITHDRAW,
                                                    .a = send->id,
                                                    .b = send->ordinal});
    stream_watch(stream);
}

static int withdraw_from(struct stream *stream, const void *arg, uint64_t deadline)
{
    int count = 0;
    list_each (node, &stream->transfer->sender.sends) {
        struct send *send = send_at(node);
        if (send->completion.callbacks.arg != arg ||
            !completion_is_wanted(&send->completion.callbacks))
            continue;
        if (!send->evicts_at) {
            list_append(&stream->lane->transfer->withdrawals, &send->in_withdrawals);
            send->evicts_at = NEVER;
            send->is_overdue = false;
            ask(send);
        }
        send->evicts_at = min_u64(send->evicts_at, deadline);
        count++;
    }
    if (count > 0) {
        outbox_pump(stream);
        lane_want_clock(stream->lane);
    }
    return count;
}

int withdrawal_begin(struct context *context, parcel_peer peer, const void *arg, int grace_ms)
{
    int count = 0;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        uint64_t deadline =
            grace_ms < 0 ? NEVER : lane_now(lane) + (uint64_t)grace_ms * MILLISECOND + 1;
        lane_lock(lane);
        for (struct stream *stream = NULL; (stream = streams_after(lane, stream)) != NULL;)
            if ((peer == PARCEL_ALL_PEERS || peer == stream->peer->id) && peer_lives(stream->peer))
                count += withdraw_from(stream, arg, deadline);
        lane_unlock(lane);
    }
    return count;
}

void withdrawal_keep_time(struct lane *lane, uint64_t now, bool is_tick)
{
    if (likely(list_empty(&lane->transfer->withdrawals)))
        return;
    lane_want_clock(lane);
    if (!is_tick)
        return;

    list_each (node, &lane->transfer->withdrawals) {
        struct send *send = container_of(node, struct send, in_withdrawals);
        struct stream *stream = send->completion.stream;
        if (!peer_lives(stream->peer))
            continue;
        /* It takes two ticks, since the first may end a pause in which the peer waited for us. */
        bool was_overdue = send->is_overdue;
        send->is_overdue = now >= send->evicts_at;
        if (was_overdue && stream->peer->transport != TRANSPORT_SELF)
            peer_fail(stream->peer, "it was evicted, since it kept a buffer that was withdrawn");
        else if (outbox_is_acknowledged(stream))
            ask(send);
        else
            stream_watch(stream);
    }
}
