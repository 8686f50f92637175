/* Asks for lent buffers back before their receiver has finished with them, and agrees to that. A
 * receiver that agrees never reads them, and a parcel that has not reached its handler never does.
 */
#include "core/core.h"

#include <stdlib.h>

/* ---- The sender ---- */

/* Sends get these only when one is withdrawn, so that other programs do not pay for the index. */
struct withdrawal {
    struct hash_node by_arg;
    struct send *send;
    struct list in_lane; /* once it has been asked for */
    uint64_t evicts_at;
    uint32_t asked_by; /* the packets sent by the first tick after it was last asked for */
    bool is_overdue, was_asked;
};

struct search {
    const void *arg;
    int grace_ms;
    int count; /* of the sends that it has found */
};

void withdraw_forget(struct send *send)
{
    hash_table_remove(&send->op.stream->lender.by_arg, &send->withdrawal->by_arg);
    list_remove(&send->withdrawal->in_lane);
    free(send->withdrawal);
}

static bool index_new_sends(struct lender *lender, struct list *sends)
{
    struct list *last = sends->previous;
    while (last != sends && !send_at(last)->withdrawal)
        last = last->previous;
    for (struct list *node = last->next; node != sends; node = node->next) {
        struct send *send = send_at(node);
        if ((send->withdrawal = malloc(sizeof *send->withdrawal)) == NULL)
            return false;
        *send->withdrawal = (struct withdrawal){.send = send, .evicts_at = NEVER};
        list_init(&send->withdrawal->in_lane);
        if (completion_is_wanted(&send->op.callbacks))
            hash_table_add(&lender->by_arg, &send->withdrawal->by_arg,
                           (uintptr_t)send->op.callbacks.arg);
    }
    return true;
}

static bool index_stream(struct stream *stream, struct search *search)
{
    struct lender *lender = &stream->lender;
    (void)search;
    return index_new_sends(lender, &lender->counted) && index_new_sends(lender, &lender->sends);
}

/* The receiver ignores a request that comes while it is reading, so the tick repeats it. */
static void ask(struct send *send)
{
    struct stream *stream = send->op.stream;
    send->withdrawal->was_asked = true;
    stream_watch(stream);
    if (!(send->awaits & AWAITS_ACK) || !controls_reserve(stream, 1))
        return;
    if (!send->by_ordinal.link)
        hash_table_add(&stream->lender.by_ordinal, &send->by_ordinal, send->ordinal);
    controls_send(stream, (struct wire_control){WIRE_CONTROL_WITHDRAW, .a = send->ordinal});
}

static bool withdraw_from(struct stream *stream, struct search *search)
{
    struct lane *lane = stream->lane;
    struct hash_node *node = hash_table_find(&stream->lender.by_arg, (uintptr_t)search->arg);
    if (!node)
        return true;
    uint64_t deadline = search->grace_ms < 0
                            ? NEVER
                            : lane_now(lane) + (uint64_t)search->grace_ms * MILLISECOND + 1;
    for (; node; node = hash_table_find_next(node), search->count++) {
        struct withdrawal *withdrawal = container_of(node, struct withdrawal, by_arg);
        if (!list_linked(&withdrawal->in_lane)) {
            list_append(&lane->withdrawals, &withdrawal->in_lane);
            ask(withdrawal->send);
        }
        withdrawal->evicts_at = min_u64(withdrawal->evicts_at, deadline);
    }
    outbox_pump(stream);
    lane->work |= WORK_READ_CLOCK;
    return true;
}

/* Says whether every visit succeeded. */
static bool visit_streams(struct context *context, parcel_peer peer,
                          bool (*visit)(struct stream *, struct search *), struct search *search)
{
    bool is_ok = true;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        for (struct stream *stream = NULL; (stream = stream_after(lane, peer, stream)) != NULL;)
            is_ok &= !peer_lives(stream->peer) || visit(stream, search);
        lane_unlock(lane);
    }
    return is_ok;
}

int withdraw_sends(struct context *context, parcel_peer peer, const void *arg, int grace_ms)
{
    struct search search = {arg, grace_ms, 0};
    /* All that can fail comes first, so that a call that fails has withdrawn nothing. */
    if (!visit_streams(context, peer, index_stream, &search))
        return PARCEL_ENOMEM;
    visit_streams(context, peer, withdraw_from, &search);
    return search.count;
}

void withdraw_tick(struct lane *lane, uint64_t now)
{
    list_each (struct withdrawal, withdrawal, &lane->withdrawals, in_lane) {
        struct stream *stream = withdrawal->send->op.stream;
        if (!peer_lives(stream->peer))
            continue;
        /* It takes two ticks, since the first may end a pause in which the peer waited for us. */
        bool was_overdue = withdrawal->is_overdue;
        withdrawal->is_overdue = now >= withdrawal->evicts_at;
        if (withdrawal->was_asked)
            withdrawal->asked_by = stream->outbox.last_sent;
        withdrawal->was_asked = false;
        if (was_overdue && stream->peer->transport != TRANSPORT_SELF)
            peer_fail(stream->peer, "it was evicted, since it kept a buffer that was withdrawn");
        else if (outbox_confirm_delivery(stream, withdrawal->asked_by))
            ask(withdrawal->send);
        stream_watch(stream);
    }
}

/* ---- The receiver ---- */

enum { MOST_OF_GUEST = 1 << 14 }; /* beyond that a request is ignored, and is repeated later */

static void agree(struct stream *stream, uint64_t ordinal)
{
    controls_send(stream, (struct wire_control){WIRE_CONTROL_WITHDRAWN, .a = ordinal});
}

static void give_up(parcel *p)
{
    p->is_withdrawn = true;
    if (p->state == RECEIVE_DELIVERED)
        return;
    p->state = RECEIVE_READY;
    list_remove(&p->in_waiting);
    stream_schedule_receive(p->stream);
}

/* For a parcel whose record has yet to be read. */
static void remember(struct stream *stream, uint64_t ordinal)
{
    struct hash_table *withdrawn = &stream->inbox.withdrawn;
    if ((withdrawn->count == MOST_OF_GUEST && peer_is_guest(stream->peer)) ||
        hash_table_find(withdrawn, ordinal))
        return;
    struct hash_node *node = malloc(sizeof *node);
    if (!node || !controls_reserve(stream, 1)) {
        free(node);
        return;
    }
    hash_table_add(withdrawn, node, ordinal);
    agree(stream, ordinal);
}

void withdraw_if_asked(parcel *p)
{
    struct stream *stream = p->stream;
    struct hash_node *node = hash_table_find(&stream->inbox.withdrawn, p->ordinal);
    if (!node)
        return;
    hash_table_remove(&stream->inbox.withdrawn, node);
    free(node);
    controls_release(stream, p->owes_ack);
    p->owes_ack = false;
    give_up(p);
}

void withdraw_take_request(struct stream *stream, uint64_t ordinal)
{
    if (ordinal >= stream->inbox.taken) {
        remember(stream, ordinal);
        return;
    }
    struct hash_node *node = hash_table_find(&stream->inbox.parcels, ordinal);
    parcel *p = node ? container_of(node, parcel, by_ordinal) : NULL;
    if (!p || p->is_withdrawn || p->is_fetched || p->state == RECEIVE_READING)
        return;
    if (p->owes_ack) { /* it agrees when any ranges under way have ended */
        give_up(p);
        parcel_ack_if_due(p, stream);
    } else if (p->state != RECEIVE_DELIVERED && controls_reserve(stream, 1)) {
        give_up(p);
        agree(stream, ordinal);
    }
}

static void free_node(struct hash_node *node)
{
    free(node);
}

void withdraw_close_stream(struct stream *stream)
{
    hash_table_clear(&stream->inbox.withdrawn, free_node);
    hash_table_clear(&stream->inbox.parcels, NULL);
    hash_table_clear(&stream->lender.by_ordinal, NULL);
    hash_table_clear(&stream->lender.by_arg, NULL);
}
