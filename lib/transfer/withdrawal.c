/* The sender's side of a withdrawal. am/withdrawals.c has the receiver's. */
#include "transfer/withdrawal.h"

#include "base/clock.h"
#include "reliable/controls.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "transfer/send.h"

#include <stdlib.h>

struct search {
    const void *arg;
    int grace_ms;
    int count; /* of the sends that it has found */
};

static bool index_new_sends(struct stream *stream, struct search *search)
{
    (void)search;
    struct sender *sender = &stream->transfer->sender;
    struct list *last = sender->sends.previous;
    while (last != &sender->sends && !send_at(last)->withdrawal)
        last = last->previous;
    for (struct list *node = last->next; node != &sender->sends; node = node->next) {
        struct send *send = send_at(node);
        if ((send->withdrawal = malloc(sizeof *send->withdrawal)) == NULL)
            return false;
        *send->withdrawal = (struct withdrawal){.send = send, .evicts_at = NEVER};
        list_init(&send->withdrawal->in_lane);
        if (completion_is_wanted(&send->completion.callbacks))
            hash_table_add(&sender->by_arg, &send->withdrawal->by_arg,
                           (uintptr_t)send->completion.callbacks.arg);
    }
    return true;
}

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

static bool withdraw_from(struct stream *stream, struct search *search)
{
    struct hash_node *node =
        hash_table_find(&stream->transfer->sender.by_arg, (uintptr_t)search->arg);
    if (!node)
        return true;
    uint64_t deadline = search->grace_ms < 0
                            ? NEVER
                            : lane_now(stream->lane) + (uint64_t)search->grace_ms * MILLISECOND + 1;
    for (; node; node = hash_table_find_next(node), search->count++) {
        struct withdrawal *withdrawal = container_of(node, struct withdrawal, by_arg);
        if (!list_linked(&withdrawal->in_lane)) {
            list_append(&stream->lane->transfer->withdrawals, &withdrawal->in_lane);
            ask(withdrawal->send);
        }
        withdrawal->evicts_at = min_u64(withdrawal->evicts_at, deadline);
    }
    outbox_pump(stream);
    lane_want_clock(stream->lane);
    return true;
}

/* Says whether every visit succeeded. */
static bool visit_streams(struct context *context, parcel_peer peer,
                          bool (*visit)(struct stream *, struct search *), struct search *search)
{
    bool is_ok = true;
    uint32_t numbers = (uint32_t)context->options.channels * STREAM_KINDS;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        struct stream *stream = NULL;
        if (peer == PARCEL_ALL_PEERS)
            while ((stream = streams_after(lane, stream)) != NULL)
                is_ok &= !peer_lives(stream->peer) || visit(stream, search);
        else
            for (uint32_t number = 0; number < numbers; number++) {
                stream = stream_find(lane, peer, number / STREAM_KINDS, number % STREAM_KINDS);
                is_ok &= !stream || !peer_lives(stream->peer) || visit(stream, search);
            }
        lane_unlock(lane);
    }
    return is_ok;
}

int withdrawal_begin(struct context *context, parcel_peer peer, const void *arg, int grace_ms)
{
    struct search search = {arg, grace_ms, 0};
    /* All that can fail comes first, so that a call that fails has withdrawn nothing. */
    if (!visit_streams(context, peer, index_new_sends, &search))
        return PARCEL_ENOMEM;
    visit_streams(context, peer, withdraw_from, &search);
    return search.count;
}

void withdrawal_keep_time(struct lane *lane, uint64_t now, bool is_tick)
{
    if (likely(list_empty(&lane->transfer->withdrawals)))
        return;
    lane_want_clock(lane);
    if (!is_tick)
        return;

    list_each (node, &lane->transfer->withdrawals) {
        struct withdrawal *withdrawal = container_of(node, struct withdrawal, in_lane);
        struct send *send = withdrawal->send;
        struct stream *stream = send->completion.stream;
        if (!peer_lives(stream->peer))
            continue;
        /* It takes two ticks, since the first may end a pause in which the peer waited for us. */
        bool was_overdue = withdrawal->is_overdue;
        withdrawal->is_overdue = now >= withdrawal->evicts_at;
        if (was_overdue && stream->peer->transport != TRANSPORT_SELF)
            peer_fail(stream->peer, "it was evicted, since it kept a buffer that was withdrawn");
        else if (outbox_is_acknowledged(stream))
            ask(send);
        else
            stream_watch(stream);
    }
}
