/* Accepts any parcel that has to be followed, and ends it when its ack comes. */
#include "transfer/sender.h"

#include "base/error.h"
#include "base/hash.h"
#include "reliable/backlog.h"
#include "reliable/stream.h"
#include "transfer/completion.h"
#include "transfer/fence.h"
#include "transfer/send.h"
#include "transfer/state.h"
#include "wire/layout.h"

/* A send that is being prepared. */
struct draft {
    struct send *send;
    const parcel_message *message;
    struct wire_plan *plan;
    struct wire_iov *remote; /* one for each piece left at the sender */
    bool is_staged;          /* those pieces are read from a copy */
};

/* ---- The end of a send ---- */

bool sender_take_ack(struct stream *stream, uint64_t id, int status, bool *is_reported)
{
    struct send *send = ids_find(&stream->lane->transfer->sends, id);
    if (!send || send->completion.stream != stream || !(send->awaits & AWAITS_ACK))
        return false;
    *is_reported = send->completion.callbacks.done != NULL;
    if (unlikely(peer_is_guest(stream->peer)) && send->mr_count > 0)
        fence_hold(send);
    if (unlikely(status == PARCEL_ECANCELED) && send->awaits & AWAITS_TAIL) {
        send_stop_awaiting(send, AWAITS_ACK, status);
        outbox_return_tail(&send->tail);
    } else {
        send_stop_awaiting(send, AWAITS_ACK, status);
    }
    return true;
}

bool sender_awaits_any_of_first(const struct stream *stream, uint64_t parcels)
{
    struct list *sends = &stream->transfer->sender.sends;
    return !list_empty(sends) && send_at(sends->next)->ordinal < parcels;
}

void sender_abandon(struct stream *stream)
{
    struct sender *sender = &stream->transfer->sender;
    /* Before any buffer goes back, so that a peer which is still reading will not believe it. */
    if (sender->validity_word)
        atomic_store((_Atomic uint64_t *)sender->validity_word, 0);
    cpu_fence_for_devices();
    list_each (node, &sender->sends)
        send_stop_awaiting(send_at(node), AWAITS_ACK, stream->peer->status);
    fence_abandon(stream);
}

/* ---- Arranging for the pieces that stay behind ---- */

static int make_validity_word(struct stream *stream)
{
    struct sender *sender = &stream->transfer->sender;
    if (sender->validity_word)
        return 0;
    void *word = stream_take_memory(stream, sizeof sender->validity.value);
    if (!word)
        return fail_plainly(&stream->link->trouble, PARCEL_ENOMEM);
    int status = stream_expose(stream, word, sizeof sender->validity.value, &sender->validity_mr);
    if (status < 0) {
        stream_give_memory(stream, word);
        return status;
    }
    uint64_t unique = hash_pair(stream->peer->token, stream->channel * STREAM_KINDS + stream->kind);
    sender->validity = (struct wire_validity){mr_address(sender->validity_mr, word),
                                              mr_key(sender->validity_mr), unique | 1};
    sender->validity_word = memcpy(word, &sender->validity.value, sizeof sender->validity.value);
    return 0;
}

static size_t staging_size(const struct draft *draft)
{
    const struct wire_plan *plan = draft->plan;
    return (plan->flags & WIRE_SPILLED ? plan->iov_list_size : 0) +
           (draft->is_staged ? plan->remainder.body + plan->remainder.chunks : 0);
}

/* The size of a piece together with those that follow it in memory, and stay behind too. */
static size_t size_of_run(const struct draft *draft, size_t first)
{
    const unsigned char *start = wire_piece(draft->message, first).data;
    size_t size = 0;
    for (size_t piece = first; piece <= draft->message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(draft->message, piece);
        if (bytes.data != start + size || wire_piece_is_eager(draft->plan, piece, bytes.size))
            break;
        size += bytes.size;
    }
    return size;
}

/* Neighbours share a registration, so that the receiver can read them as one. */
static int expose_lent_pieces(const struct draft *draft)
{
    struct send *send = draft->send;
    struct wire_iov *iov = draft->remote;
    size_t covered = 0;
    for (size_t piece = 0; piece <= draft->message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(draft->message, piece);
        if (wire_piece_is_eager(draft->plan, piece, bytes.size))
            continue;
        int status =
            covered > 0 ? 0 : send_expose(send, bytes.data, covered = size_of_run(draft, piece));
        if (status < 0)
            return status;
        covered -= bytes.size;
        *iov++ = iov_of(send->mrs[send->mr_count - 1], bytes.data, bytes.size);
    }
    return 0;
}

/* The staging block's registration, if there is one, comes first. */
static int expose(const struct draft *draft)
{
    int status = make_validity_word(draft->send->completion.stream);
    if (status == 0 && draft->send->staging)
        status = send_expose(draft->send, draft->send->staging, staging_size(draft));
    return status < 0 || draft->is_staged ? status : expose_lent_pieces(draft);
}

/* It touches only the send, so a copy of any size can run with the lane unlocked. */
static void fill_staging(const struct draft *draft)
{
    const struct wire_plan *plan = draft->plan;
    struct send *send = draft->send;
    unsigned char *at = send->staging + (plan->flags & WIRE_SPILLED ? plan->iov_list_size : 0);
    struct wire_iov *iov = draft->remote;
    for (size_t piece = 0; draft->is_staged && piece <= draft->message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(draft->message, piece);
        if (wire_piece_is_eager(plan, piece, bytes.size))
            continue;
        memcpy(at, bytes.data, bytes.size);
        memset(at + bytes.size, 0, round_up(bytes.size, WIRE_ALIGNMENT) - bytes.size);
        *iov++ = iov_of(send->mrs[0], at, bytes.size);
        at += round_up(bytes.size, WIRE_ALIGNMENT);
    }
    if (plan->flags & WIRE_SPILLED)
        wire_write_iov_list(send->staging, plan, draft->message, draft->remote);
}

/* ---- Accepting a parcel ---- */

/* One block: the send, its registrations, its iovs, and the blocks that were given. */
static int create(struct stream *stream, struct draft *draft)
{
    const parcel_message *message = draft->message;
    size_t mrs = draft->plan->remote_count + 2; /* and the staging block's, and the tail's */
    size_t given = message->flags & PARCEL_GIVE ? 1 + message->chunk_count : 0;
    size_t staging = staging_size(draft);
    int status = send_create(
        stream, message->action,
        draft->plan->remote_count * sizeof(struct wire_iov) + (mrs + given) * sizeof(void *),
        staging ? pool_cost(staging) : 0, needs_ack(message, draft->plan), &draft->send);
    if (status < 0)
        return status;
    draft->remote = (void *)(draft->send->mrs + mrs);
    draft->send->given = (void *)(draft->remote + draft->plan->remote_count);
    return staging && (draft->send->staging = stream_take_memory(stream, staging)) == NULL
               ? PARCEL_ENOMEM
               : 0;
}

/* Registrations are limited, and the stream's earlier sends will give theirs back. */
static int explain_mr_refusal(struct stream *stream, int status, parcel_error *error)
{
    if (status != PARCEL_ENOMEM || list_empty(&stream->transfer->sender.sends) ||
        stream->kind == STREAM_REPLIES)
        return fail(error, status, "%s", stream->link->trouble.text);
    backlog_await_mrs(stream);
    return PARCEL_EAGAIN;
}

static int prepare(const struct draft *draft, parcel_error *error)
{
    struct stream *stream = draft->send->completion.stream;
    if (draft->plan->remote_count == 0 && !draft->send->staging)
        return 0;
    int status = expose(draft);
    if (status < 0)
        return explain_mr_refusal(stream, status, error);
    if (!draft->send->staging)
        return 0;
    lane_unlock(stream->lane);
    fill_staging(draft);
    lane_lock(stream->lane);
    return peer_lives(stream->peer) ? 0 : peer_explain_status(stream->peer, error);
}

static int enqueue(const struct draft *draft, uint64_t call)
{
    const parcel_message *message = draft->message;
    struct wire_plan *plan = draft->plan;
    struct send *send = draft->send;
    struct stream *stream = send->completion.stream;
    struct link_piece tail = {0};
    if (plan->gathered != WIRE_NO_PIECE &&
        (tail = send_gather(send, wire_piece(message, plan->gathered))).size == 0)
        plan->gathered = WIRE_NO_PIECE;
    unsigned char *record = NULL;
    int status = outbox_reserve(stream, plan->record_size, plan->record_size - tail.size,
                                &send->reservation, &record);
    if (status < 0)
        return status;

    struct wire_arrangement arranged = {.tags = {send->id, call},
                                        .validity = stream->transfer->sender.validity,
                                        .remote = draft->remote};
    if (plan->flags & WIRE_SPILLED)
        arranged.iov_list = iov_of(send->mrs[0], send->staging, plan->iov_list_size);
    size_t written = wire_write_record(record, plan, message, &arranged);
    stream->transfer->sender.has_told_validity |= plan->remote_count > 0;
    for (size_t piece = 0; message->flags & PARCEL_GIVE && piece <= message->chunk_count; piece++)
        send->given[send->given_count++] = wire_piece(message, piece).data;
    send_accept(send, message, outbox_parcels(stream), tail);
    bool is_over = send->awaits == 0;
    outbox_commit(stream, written, tail.size ? &send->tail : NULL, urgency_of(message));
    if (is_over)
        send_stop_awaiting(send, 0, 0);
    return 0;
}

static int follow(struct stream *stream, struct draft draft, uint64_t call, parcel_error *error)
{
    int status = create(stream, &draft);
    if (status < 0)
        sender_explain_refusal(status, error);
    else if ((status = prepare(&draft, error)) == 0 && (status = enqueue(&draft, call)) < 0)
        fail_plainly(error, status);
    if (status < 0 && draft.send)
        send_refuse(draft.send);
    return status;
}

/* Some providers cannot register memory that is read-only, and so that is sent from a copy. */
int sender_follow(struct stream *stream, const parcel_message *message, uint64_t call,
                  struct wire_plan *plan, parcel_error *error)
{
    struct draft draft = {.message = message, .plan = plan, .is_staged = !lends_buffers(message)};
    int status = follow(stream, draft, call, error);
    if (status != PARCEL_EFABRIC || draft.is_staged)
        return status;
    draft.is_staged = true;
    return follow(stream, draft, call, error);
}
