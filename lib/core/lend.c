/* Follows a send that lends its buffers, or leaves bytes for its receiver to read, from its
 * admission to its end. */
#include "base/error.h"
#include "core/receive.h"

/* A copy counts in the backlog, and lent bytes do not. */
#define MOST_TO_COPY MIB
#define MOST_TO_GATHER (4 * MIB)

/* ---- The end of a send ---- */

static IN_LINE void release_resources(struct send *send)
{
    struct stream *stream = send->op.stream;
    struct cache *cache = &stream->lane->cache;
    while (send->mr_count > 0)
        endpoint_deregister(stream->endpoint, send->mrs[--send->mr_count]);
    while (unlikely(send->given_count > 0))
        cache_give(cache, send->given[--send->given_count]);
    if (unlikely(send->staging))
        cache_give(cache, send->staging);
    backlog_release(stream, &send->reservation);
    lane_count_transfer(stream->lane, false);
}

void lend_refuse(struct send *send)
{
    release_resources(send);
    op_retire(&send->op);
}

void lend_stop_awaiting(struct send *send, unsigned what, int status)
{
    struct stream *stream = send->op.stream;
    send->awaits &= ~what;
    if (!(send->awaits & AWAITS_ACK) && send->by_ordinal.link)
        hash_table_remove(&stream->lender.by_ordinal, &send->by_ordinal);
    if (!(send->awaits & (AWAITS_ACK | AWAITS_FENCE)))
        list_remove(&send->op.in_stream);
    if (likely(send->awaits == 0)) {
        stream->backlog.lacks_mrs = false;
        release_resources(send);
        if (unlikely(send->withdrawal))
            withdraw_forget(send);
        op_end(&send->op, status);
    } else if (!(send->awaits & AWAITS_ACK)) {
        op_settle(&send->op, status);
    }
}

bool lend_take_acks(struct stream *stream, unsigned count)
{
    for (; count > 0 && !list_empty(&stream->lender.counted); count--)
        lend_stop_awaiting(send_at(stream->lender.counted.next), AWAITS_ACK, 0);
    return count == 0;
}

/* NULL unless it awaits an ack. */
static struct send *find_send(struct stream *stream, uint64_t ordinal)
{
    struct hash_node *found = hash_table_find(&stream->lender.by_ordinal, ordinal);
    return found ? container_of(found, struct send, by_ordinal) : NULL;
}

/* A guest could begin a read, leave the bytes in our socket's queue, and acknowledge the send. Once
 * the memory had been used again, it would get what was meant for another. So the send closes its
 * regions, and keeps its buffers until a later packet, its fence, has left behind any such read. */
static void await_fence(struct send *send)
{
    struct stream *stream = send->op.stream;
    for (size_t i = 0; i < send->mr_count; i++)
        endpoint_deregister(stream->endpoint, send->mrs[i]);
    send->mr_count = 0;
    send->awaits |= AWAITS_FENCE;
    send->next_at_fence = stream->lender.unfenced;
    stream->lender.unfenced = send;
    stream_schedule_transmit(stream);
}

void lend_pass_fence(struct send *fenced)
{
    for (struct send *send; (send = fenced) != NULL;) {
        fenced = send->next_at_fence;
        lend_stop_awaiting(send, AWAITS_FENCE, 0);
    }
}

static void take_ack(struct send *send, int status)
{
    const struct mr *first = send->mr_count > 0 ? send->mrs[0] : NULL;
    if (first && first->access & LINK_FOR_GUEST &&
        send->op.stream->link->traits.finishes_begun_reads)
        await_fence(send);
    bool returns_tail = status == PARCEL_ECANCELED && send->awaits & AWAITS_TAIL;
    lend_stop_awaiting(send, AWAITS_ACK, status);
    if (returns_tail)
        outbox_return_tail(&send->tail);
}

static void take_refusal(struct stream *stream, const struct wire_control *control)
{
    struct lender *lender = &stream->lender;
    struct send *send = find_send(stream, control->a);
    for (struct list *node = lender->counted.next;
         !send && node != &lender->counted && send_at(node)->ordinal <= control->a;
         node = node->next)
        send = send_at(node)->ordinal == control->a ? send_at(node) : NULL;
    bool is_reported = control->c || (send && send->op.callbacks.done);
    call_refuse(stream, control->c, PARCEL_ENOACTION);
    if (send)
        take_ack(send, PARCEL_ENOACTION);
    lender->unhandled++;
    if (is_reported)
        return;
    lender->unhandled_action = (parcel_action)control->b;
    lender->has_unreported = true;
    stream_raise(stream, PARCEL_EVENT_NO_ACTION);
}

bool lend_take_control(struct stream *stream, const struct wire_control *control)
{
    if (control->a >= stream->outbox.parcels)
        return false;
    if (control->kind == WIRE_CONTROL_NO_ACTION) {
        take_refusal(stream, control);
        return true;
    }
    struct send *send = find_send(stream, control->a);
    if (send)
        take_ack(send, control->kind == WIRE_CONTROL_ACK ? 0 : PARCEL_ECANCELED);
    return send || control->kind == WIRE_CONTROL_WITHDRAWN; /* which may be said twice */
}

void lend_abandon(struct stream *stream)
{
    struct lender *lender = &stream->lender;
    /* Before any buffer goes back, so that a peer which is still reading will not believe it. */
    if (lender->validity_word)
        atomic_store((_Atomic uint64_t *)lender->validity_word, 0);
    cpu_fence_for_devices();
    list_each (struct send, send, &lender->counted, op.in_stream)
        lend_stop_awaiting(send, AWAITS_ACK, stream->peer->status);
    list_each (struct send, send, &lender->sends, op.in_stream)
        lend_stop_awaiting(send, AWAITS_ACK, stream->peer->status);
    lend_pass_fence(lender->unfenced);
    lender->unfenced = NULL;
}

/* ---- Arranging for the pieces that stay behind ---- */

static struct wire_iov iov_of(const struct mr *mr, const void *data, size_t size)
{
    return (struct wire_iov){size, (uintptr_t)data - (mr ? mr->link.origin : 0),
                             mr ? mr->link.key : 0};
}

/* It may leave the lock. A peer on the local link is of our own user, and shares the pool anyway.
 */
static int expose(struct stream *stream, const void *data, size_t size, struct mr **mr)
{
    return unlikely(peer_is_guest(stream->peer)) && peer_is_on_network(stream->peer)
               ? endpoint_register_alone(stream->endpoint, data, size, LINK_FOR_GUEST,
                                         stream->connection->address, mr)
               : endpoint_register(stream->endpoint, data, size, LINK_FOR_RANKS, mr);
}

static int expose_for_send(struct send *send, const void *data, size_t size)
{
    int status = expose(send->op.stream, data, size, &send->mrs[send->mr_count]);
    send->mr_count += status == 0;
    return status;
}

static int expose_validity_word(struct stream *stream, struct wire_validity *validity)
{
    struct lender *lender = &stream->lender;
    uint64_t value = stream_validity(stream);
    if (!lender->validity_word) {
        struct mr *mr = NULL;
        void *word = cache_take(&stream->lane->cache, sizeof value);
        int status = word ? expose(stream, word, sizeof value, &mr)
                          : fail_plainly(&stream->link->trouble, PARCEL_ENOMEM);
        if (word && status == 0 && !lender->validity_word && !stream->is_torn_down) {
            lender->validity_word = memcpy(word, &value, sizeof value);
            lender->validity_mr = mr;
        } else {
            endpoint_deregister(stream->endpoint, mr);
            cache_give(&stream->lane->cache, word);
        }
        if (status < 0)
            return status;
    }
    struct wire_iov iov = iov_of(lender->validity_mr, lender->validity_word, sizeof value);
    *validity = (struct wire_validity){iov.address, iov.key};
    return 0;
}

/* The size of a piece together with those that follow it in memory, and stay behind too. */
static IN_LINE size_t size_of_run(const struct wire_draft *draft, size_t first)
{
    const unsigned char *start = wire_piece(draft->message, first).data;
    size_t size = wire_piece(draft->message, first).size;
    for (size_t piece = first + 1; piece <= draft->message->chunk_count; piece++) {
        struct link_piece bytes = wire_piece(draft->message, piece);
        if (bytes.data != start + size || !wire_piece_stays(draft, piece, bytes.size))
            break;
        size += bytes.size;
    }
    return size;
}

/* Neighbours share a registration, so that the receiver can read them as one. */
static int expose_lent_pieces(struct send *send, const struct wire_draft *draft,
                              struct wire_iov *iov)
{
    size_t covered = 0;
    for (size_t piece = !(draft->flags & WIRE_SPILLED); piece <= draft->message->chunk_count;
         piece++) {
        struct link_piece bytes = wire_piece(draft->message, piece);
        if (!wire_piece_stays(draft, piece, bytes.size))
            continue;
        int status = covered > 0
                         ? 0
                         : expose_for_send(send, bytes.data, covered = size_of_run(draft, piece));
        if (status < 0)
            return status;
        covered -= bytes.size;
        *iov++ = iov_of(send->mrs[send->mr_count - 1], bytes.data, bytes.size);
    }
    return 0;
}

static void copy_pieces(const struct send *send, const struct wire_draft *draft,
                        const struct wire_leftovers *left)
{
    unsigned char *at = send->staging + wire_padded(left->spill.list.size);
    struct wire_iov *iov = left->pieces;
    struct link *link = send->op.stream->link;
    for (size_t piece = 0; piece <= draft->message->chunk_count; piece++) {
        struct link_piece bytes = wire_piece(draft->message, piece);
        if (!wire_piece_stays(draft, piece, bytes.size))
            continue;
        *iov = iov_of(send->mrs[0], at, bytes.size);
        iov++->key |= link->traits.filled_key_bit;
        at = wire_pad(wire_put_piece(at, bytes.data, bytes.size, link),
                      -bytes.size % WIRE_ALIGNMENT);
    }
}

static void write_spilled_list(const struct send *send, const struct wire_draft *draft,
                               struct wire_leftovers *left)
{
    size_t size = left->spill.list.size;
    const struct wire_iov *chunks = left->pieces + (draft->message->body_size > 0);
    left->spill.list = iov_of(send->mrs[0], send->staging, size);
    wire_pad(wire_put_list(send->staging, draft, chunks, NULL), -size % WIRE_ALIGNMENT);
}

/* Registrations are limited, and the stream's earlier sends will give theirs back. */
static int explain_mr_refusal(struct stream *stream, int status, parcel_error *error)
{
    if (status == PARCEL_ENOMEM && stream->kind == STREAM_LAYERS &&
        stream->backlog.account == ACCOUNT_UNLIMITED)
        status = PARCEL_EFABRIC; /* it cannot wait, and so is sent from a copy */
    if (status != PARCEL_ENOMEM || list_empty(&stream->lender.sends) ||
        stream->kind == STREAM_REPLIES)
        return fail(error, status, "%s", stream->link->trouble.text);
    stream->backlog.lacks_mrs = true;
    backlog_await_room(stream, 1);
    return PARCEL_EAGAIN;
}

/* The staging block's registration, if there is one, comes first. Filling that block touches only
 * the send, so a copy of any size can run with the lane unlocked. */
static IN_LINE int arrange(struct send *send, const struct wire_draft *draft,
                           struct wire_leftovers *left, size_t staging, bool copies,
                           parcel_error *error)
{
    struct stream *stream = send->op.stream;
    if (staging > 0 && (send->staging = cache_take(&stream->lane->cache, staging)) == NULL)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status = draft->flags & WIRE_VALIDITY ? expose_validity_word(stream, &left->validity) : 0;
    if (status == 0 && staging > 0)
        status = expose_for_send(send, send->staging, staging);
    if (status == 0 && !copies)
        status = expose_lent_pieces(send, draft, left->pieces);
    if (status < 0)
        return explain_mr_refusal(stream, status, error);
    if (staging > 0) {
        stream->lane->counters.of[BYTES_STAGED] += staging;
        lane_unlock(stream->lane);
        if (copies)
            copy_pieces(send, draft, left);
        if (left->spill.list.size > 0)
            write_spilled_list(send, draft, left);
        lane_lock(stream->lane);
    }
    if (wire_piece_stays(draft, 0, draft->message->body_size))
        left->spill.body = left->pieces[0];
    return peer_lives(stream->peer) ? 0 : peer_explain_status(stream->peer, error);
}

/* ---- Accepting a parcel ---- */

/* One block: the send, its registrations, the blocks that were given, and its iovs. Fails with
 * EAGAIN or ENOMEM. */
static IN_LINE int create(struct stream *stream, const parcel_message *message,
                          parcel_action action, struct wire_leftovers *left, size_t staging,
                          struct send **created)
{
    size_t iovs = left ? left->count : 0;
    size_t mrs = iovs + 1; /* and the staging block's, or the tail's */
    size_t given = unlikely(message->flags & PARCEL_GIVE) ? 1 + message->chunk_count : 0;
    size_t size =
        sizeof(struct send) + (mrs + given) * sizeof(void *) + iovs * sizeof(struct wire_iov);
    struct send *send = cache_take(&stream->lane->cache, size);
    if (unlikely(!send))
        return PARCEL_ENOMEM;
    if (unlikely(!backlog_admit(stream, pool_cost(size) + (staging ? pool_cost(staging) : 0),
                                &send->reservation))) {
        cache_give(&stream->lane->cache, send);
        return PARCEL_EAGAIN;
    }
    op_begin(&send->op, stream, OP_SEND, action);
    send->awaits = send->mr_count = send->given_count = 0;
    send->by_ordinal.link = NULL;
    send->withdrawal = NULL;
    send->staging = NULL;
    send->given = (void *)(send->mrs + mrs);
    if (left)
        left->pieces = (void *)(send->given + given);
    lane_count_transfer(stream->lane, true);
    *created = send;
    return 0;
}

int lend_begin(struct stream *stream, const parcel_message *message, parcel_action action,
               struct send **send)
{
    return create(stream, message, action, NULL, 0, send);
}

static int try_exposing(struct stream *stream, const struct wire_draft *draft,
                        struct wire_leftovers *left, bool copies, struct send **send,
                        parcel_error *error)
{
    size_t body = draft->flags & WIRE_SPILLED ? wire_padded(draft->message->body_size) : 0;
    size_t staging =
        wire_padded(left->spill.list.size) + (copies ? body + left->spill.remainder : 0);
    int status = create(stream, draft->message, draft->action, left, staging, send);
    if (status < 0)
        return status == PARCEL_EAGAIN ? status : fail_plainly(error, status);
    if ((status = arrange(*send, draft, left, staging, copies, error)) < 0)
        lend_refuse(*send);
    return status;
}

/* Whether its pieces are on average too short to pin, or to read one by one. */
static bool is_cheaper_to_copy(const struct stream *stream, const struct wire_draft *draft)
{
    const struct link_traits *traits = &stream->link->traits;
    size_t size = 0;
    size_t runs = 0;
    size_t pinned = 0;
    for (size_t piece = 0, covered = 0; piece <= draft->message->chunk_count; piece++) {
        struct link_piece bytes = wire_piece(draft->message, piece);
        if (!wire_piece_stays(draft, piece, bytes.size))
            continue;
        if (covered == 0) {
            covered = size_of_run(draft, piece);
            runs++;
            pinned += endpoint_would_pin(stream->endpoint, bytes.data, covered);
        }
        covered -= bytes.size;
        size += bytes.size;
    }
    if (traits->mrs_lock_pages)
        return size < pinned * endpoint_least_to_pin(stream->endpoint) && size <= MOST_TO_COPY;
    return size < runs * traits->shortest_segment && size <= MOST_TO_GATHER;
}

/* Some providers cannot register memory that is read-only, and so that is sent from a copy. */
int lend_expose(struct stream *stream, const struct wire_draft *draft, struct wire_leftovers *left,
                struct send **send, parcel_error *error)
{
    const struct link_traits *traits = &stream->link->traits;
    bool may_copy = traits->mrs_lock_pages || left->count > traits->read_segments;
    bool is_lent =
        lends_buffers(draft->message) && !(may_copy && is_cheaper_to_copy(stream, draft));
    int status = try_exposing(stream, draft, left, !is_lent, send, error);
    return status == PARCEL_EFABRIC && is_lent
               ? try_exposing(stream, draft, left, true, send, error)
               : status;
}

bool lend_gather(struct send *send, const parcel_message *message)
{
    struct stream *stream = send->op.stream;
    struct link_piece piece = wire_piece(message, message->chunk_count);
    if (piece.size < stream->link->traits.gather_size ||
        endpoint_would_pin(stream->endpoint, piece.data, piece.size) ||
        stream_register_local(stream, piece.data, piece.size, LINK_SOURCE, send->mrs) < 0)
        return false;
    send->mr_count = 1;
    send->awaits = AWAITS_TAIL;
    send->tail.piece = mr_piece(send->mrs[0], piece.data, piece.size);
    return true;
}

void lend_accept(struct send *send, const parcel_message *message, bool is_rendezvous,
                 uint64_t ordinal)
{
    struct stream *stream = send->op.stream;
    struct lender *lender = &stream->lender;
    send->ordinal = ordinal;
    completion_copy(&send->op.callbacks, &message->completion);
    for (size_t piece = 0; unlikely(message->flags & PARCEL_GIVE) && piece <= message->chunk_count;
         piece++)
        send->given[send->given_count++] = wire_piece(message, piece).data;
    if (!is_rendezvous && !completion_is_wanted(&message->completion)) {
        list_init(&send->op.in_stream);
        lend_stop_awaiting(send, 0, 0);
        return;
    }
    send->awaits |= AWAITS_ACK;
    op_list(&send->op, is_rendezvous ? &lender->sends : &lender->counted);
    if (is_rendezvous) {
        hash_table_add(&lender->by_ordinal, &send->by_ordinal, ordinal);
        lender->has_told_validity = true;
        stream_expect_reads(stream);
    }
}
