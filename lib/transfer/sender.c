/* The sender's state machine. */
#include "transfer/sender.h"

#include "base/error.h"
#include "base/hash.h"
#include "reliable/backlog.h"

#include "reliable/stream.h"
#include "transfer/completion.h"
#include "transfer/state.h"
#include "wire/layout.h"

enum { AWAITS_ACK = 1 << 0, AWAITS_TAIL = 1 << 1 };

/* One block: this struct, and then the three arrays. */
struct send {
    struct completion completion;
    struct list in_stream;
    unsigned awaits;
    struct outbox_tail tail;
    uint64_t id; /* while it awaits a control message */
    struct reservation reservation;
    unsigned char *staging; /* a spilled iov list, then copies of pieces that were not lent */
    struct wire_iov *remote;
    struct mr **mrs;
    void **given; /* pool blocks to free at the end */
    size_t mr_count, given_count;
};

/* ---- The end of a send ---- */

static void release_resources(struct send *send)
{
    struct stream *stream = send->completion.stream;
    if (send->id)
        ids_remove(&stream->lane->transfer->sends, send->id);
    while (send->mr_count > 0)
        endpoint_deregister(stream->endpoint, send->mrs[--send->mr_count]);
    for (size_t i = 0; i < send->given_count; i++)
        stream_give_memory(stream, send->given[i]);
    stream_give_memory(stream, send->staging);
    if (list_linked(&send->in_stream)) /* it was accepted */
        backlog_offer_mrs(stream);
    backlog_release(stream, &send->reservation);
    list_remove(&send->in_stream);
    lane_count_transfer(stream->lane, false);
}

/* Every wait ends here. `what` is 0 for a send that never had to wait. */
static void stop_awaiting(struct send *send, unsigned what, int status)
{
    send->awaits &= ~what;
    if (!(send->awaits & AWAITS_ACK))
        completion_settle(&send->completion, status);
    if (send->awaits == 0) {
        release_resources(send);
        completion_let_go(&send->completion);
    }
}

static void tail_returned(struct outbox_tail *tail)
{
    stop_awaiting(container_of(tail, struct send, tail), AWAITS_TAIL, 0);
}

bool sender_take_ack(struct stream *stream, uint64_t id, int status, bool *is_reported)
{
    struct send *send = ids_find(&stream->lane->transfer->sends, id);
    if (!send || send->completion.stream != stream || !(send->awaits & AWAITS_ACK))
        return false;
    *is_reported = send->completion.callbacks.done != NULL;
    stop_awaiting(send, AWAITS_ACK, status);
    return true;
}

static struct send *send_at(struct list *node)
{
    return container_of(node, struct send, in_stream);
}

void sender_abandon(struct stream *stream)
{
    struct sender *sender = &stream->transfer->sender;
    /* Before any buffer goes back, so that a peer which is still reading will not believe it. */
    if (sender->validity_word)
        atomic_store((_Atomic uint64_t *)sender->validity_word, 0);
    atomic_thread_fence(memory_order_seq_cst);

    list_each (node, &sender->sends)
        stop_awaiting(send_at(node), AWAITS_ACK, stream->peer->status);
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
    int status = endpoint_register(stream->endpoint, word, sizeof sender->validity.value,
                                   LINK_SOURCE, &sender->validity_mr);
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

static size_t staging_size(const parcel_message *message, const struct wire_plan *plan)
{
    return (plan->flags & WIRE_SPILLED ? plan->iov_list_size : 0) +
           (lends_buffers(message) ? 0 : plan->remainder.body + plan->remainder.chunks);
}

static struct wire_iov iov_of(const struct mr *mr, const void *data, size_t size)
{
    return (struct wire_iov){size, mr_address(mr, data), mr_key(mr)};
}

static int add_mr(struct send *send, const void *data, size_t size)
{
    int status = endpoint_register(send->completion.stream->endpoint, data, size, LINK_SOURCE,
                                   &send->mrs[send->mr_count]);
    send->mr_count += status == 0;
    return status;
}

/* The staging block's registration, if there is one, comes first. */
static int expose(struct send *send, const parcel_message *message, const struct wire_plan *plan)
{
    int status = make_validity_word(send->completion.stream);
    if (status == 0 && send->staging)
        status = add_mr(send, send->staging, staging_size(message, plan));
    struct wire_iov *iov = send->remote;
    for (size_t piece = 0; status == 0 && lends_buffers(message) && piece <= message->chunk_count;
         piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        if (!wire_piece_is_eager(plan, piece, bytes.size) &&
            (status = add_mr(send, bytes.data, bytes.size)) == 0)
            *iov++ = iov_of(send->mrs[send->mr_count - 1], bytes.data, bytes.size);
    }
    return status;
}

/* It touches only the send, so a copy of any size can run with the lane unlocked. */
static void fill_staging(struct send *send, const parcel_message *message,
                         const struct wire_plan *plan)
{
    unsigned char *at = send->staging + (plan->flags & WIRE_SPILLED ? plan->iov_list_size : 0);
    struct wire_iov *iov = send->remote;
    for (size_t piece = 0; !lends_buffers(message) && piece <= message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        if (wire_piece_is_eager(plan, piece, bytes.size))
            continue;
        memcpy(at, bytes.data, bytes.size);
        *iov++ = iov_of(send->mrs[0], at, bytes.size);
        at += round_up(bytes.size, WIRE_ALIGNMENT);
    }
    if (plan->flags & WIRE_SPILLED)
        wire_write_iov_list(send->staging, plan, message, send->remote);
}

/* ---- Accepting a parcel ---- */

static int send_create(struct stream *stream, const parcel_message *message,
                       const struct wire_plan *plan, struct send **created)
{
    size_t mrs = plan->remote_count + 2; /* and the staging block's, and the tail's */
    size_t given = message->flags & PARCEL_GIVE ? 1 + message->chunk_count : 0;
    size_t size = sizeof(struct send) + plan->remote_count * sizeof(struct wire_iov) +
                  (mrs + given) * sizeof(void *);
    size_t staging = staging_size(message, plan);
    struct reservation reservation;
    if (!backlog_admit(stream, pool_block_size(size) + (staging ? pool_block_size(staging) : 0),
                       &reservation))
        return PARCEL_EAGAIN;
    struct send *send = stream_take_memory(stream, size);
    if (!send) {
        backlog_release(stream, &reservation);
        return PARCEL_ENOMEM;
    }
    *send = (struct send){.reservation = reservation, .remote = (void *)(send + 1)};
    send->mrs = (void *)(send->remote + plan->remote_count);
    send->given = (void *)(send->mrs + mrs);
    list_init(&send->in_stream);
    lane_count_transfer(stream->lane, true);
    /* The user's callbacks are added on acceptance, so that a refusal runs none. */
    completion_begin(&send->completion, stream, OPERATION_SEND, message->action);
    *created = send;
    if (needs_ack(message, plan) && (send->id = ids_add(&stream->lane->transfer->sends, send)) == 0)
        return PARCEL_ENOMEM;
    if (staging && (send->staging = stream_take_memory(stream, staging)) == NULL)
        return PARCEL_ENOMEM;
    return 0;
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

static int prepare(struct send *send, const parcel_message *message, const struct wire_plan *plan,
                   parcel_error *error)
{
    struct stream *stream = send->completion.stream;
    if (plan->remote_count == 0 && !send->staging)
        return 0;
    int status = expose(send, message, plan);
    if (status < 0)
        return explain_mr_refusal(stream, status, error);
    if (!send->staging)
        return 0;
    lane_unlock(stream->lane);
    fill_staging(send, message, plan);
    lane_lock(stream->lane);
    return peer_lives(stream->peer) ? 0 : peer_explain_status(stream->peer, error);
}

static int enqueue(struct send *send, const parcel_message *message, uint64_t call,
                   struct wire_plan *plan)
{
    struct stream *stream = send->completion.stream;
    struct context *context = stream->lane->context;
    struct link_piece tail = {0};
    if (plan->gathered != WIRE_NO_PIECE) {
        parcel_chunk bytes = wire_piece(message, plan->gathered);
        struct mr **mr = &send->mrs[send->mr_count];
        if (endpoint_register_local(stream->endpoint, bytes.data, bytes.size, LINK_SOURCE, mr) ==
            0) {
            tail = mr_piece(*mr, bytes.data, bytes.size);
            send->mr_count++;
        } else {
            plan->gathered = WIRE_NO_PIECE;
        }
    }
    unsigned char *record = NULL;
    int status = outbox_reserve(stream, plan->record_size, plan->record_size - tail.size,
                                &send->reservation, &record);
    if (status < 0)
        return status;

    struct wire_arrangement arranged = {.tags = {send->id, call},
                                        .validity = stream->transfer->sender.validity,
                                        .remote = send->remote};
    if (plan->flags & WIRE_SPILLED)
        arranged.iov_list = iov_of(send->mrs[0], send->staging, plan->iov_list_size);
    size_t written = wire_write_record(record, plan, message, &arranged);
    for (size_t piece = 0; message->flags & PARCEL_GIVE && piece <= message->chunk_count; piece++)
        send->given[send->given_count++] = wire_piece(message, piece).data;
    send->awaits = (send->id ? AWAITS_ACK : 0U) | (tail.size ? AWAITS_TAIL : 0U);
    send->completion.callbacks = message->completion;
    if (context->options.timing)
        send->completion.started = lane_now(stream->lane);
    list_append(&stream->transfer->sender.sends, &send->in_stream);
    bool is_over = send->awaits == 0;
    send->tail = (struct outbox_tail){tail, tail_returned};
    outbox_commit(stream, written, tail.size ? &send->tail : NULL, urgency_of(message));
    if (is_over)
        stop_awaiting(send, 0, 0);
    return 0;
}

int sender_follow(struct stream *stream, const parcel_message *message, uint64_t call,
                  struct wire_plan *plan, parcel_error *error)
{
    struct send *send = NULL;
    int status = send_create(stream, message, plan, &send);
    if (!send)
        return sender_explain_refusal(status, error);
    if (status < 0)
        sender_explain_refusal(status, error);
    else if ((status = prepare(send, message, plan, error)) == 0 &&
             (status = enqueue(send, message, call, plan)) < 0)
        fail_plainly(error, status);
    if (status < 0)
        stop_awaiting(send, 0, status);
    return status;
}
