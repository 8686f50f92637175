/* The sender's state machine. */
#include "engine/sender.h"

#include "base/error.h"
#include "base/text.h"
#include "engine/completion.h"
#include "engine/stream.h"
#include "wire/layout.h"

#include <inttypes.h>

enum { AWAITS_NOTE = 1 << 0, AWAITS_TAIL = 1 << 1, AWAITS_FENCE = 1 << 2 };

/* One block: this struct, and then the three arrays. */
struct send {
    struct completion completion;
    struct list in_stream;
    unsigned awaits;
    uint64_t call;
    uint64_t id; /* while it awaits a note */
    struct loan loan;
    unsigned char *staging; /* a spilled manifest, then copies of pieces that were not lent */
    struct wire_extent *remote;
    struct pin **pins;
    void **given; /* pool blocks to free at the end */
    size_t pin_count, given_count;
};

void sender_init(struct sender *sender)
{
    list_init(&sender->sends);
}

/* ---- The end of a send ---- */

static void unpin_all(struct send *send)
{
    while (send->pin_count > 0)
        rail_unpin(send->completion.stream->rail, send->pins[--send->pin_count]);
}

static void release_resources(struct send *send)
{
    struct stream *stream = send->completion.stream;
    if (send->id)
        ids_remove(&stream->lane->sends, send->id);
    unpin_all(send);
    for (size_t i = 0; i < send->given_count; i++)
        stream_give_memory(stream, send->given[i]);
    stream_give_memory(stream, send->staging);
    if (list_linked(&send->in_stream)) /* it was accepted */
        stream->backlog.lacks_pins = false;
    backlog_repay(stream, &send->loan);
    list_remove(&send->in_stream);
    lane_count_transfer(stream->lane, false);
}

/* Every transition happens here. */
static void stop_awaiting(struct send *send, unsigned what, int status)
{
    send->awaits &= ~what;
    if (!(send->awaits & AWAITS_NOTE))
        completion_settle(&send->completion, status);
    if (send->awaits == 0) {
        release_resources(send);
        completion_let_go(&send->completion);
    }
}

void sender_tail_left(struct send *send)
{
    stop_awaiting(send, AWAITS_TAIL, 0);
}

bool sender_take_note(struct stream *stream, const struct wire_note *note)
{
    bool bounced = note->kind == WIRE_NOTE_NO_ACTION;
    struct send *send = ids_find(&stream->lane->sends, note->a);
    bool matches = send && send->completion.stream == stream && send->awaits & AWAITS_NOTE;
    if (!matches && !(bounced && note->a == 0))
        return false;
    if (bounced)
        flush_note_bounce(stream, (parcel_action)note->b,
                          note->c || (send && send->completion.callbacks.done));
    if (send)
        stop_awaiting(send, AWAITS_NOTE, bounced ? PARCEL_ENOACTION : 0);
    return true;
}

static struct send *send_at(struct list *node)
{
    return container_of(node, struct send, in_stream);
}

static void fence_ended(struct posted *fence, int status)
{
    struct stream *stream = container_of(fence, struct stream, sender.fence);
    (void)status;
    list_each (node, &stream->sender.sends)
        stop_awaiting(send_at(node), AWAITS_FENCE, 0);
    stream_drop(stream);
}

/* Freeing a buffer that the link is halfway through would garble its connection. So the keys are
 * closed, and one more byte is sent: when that has gone, so has every reply before it. A link that
 * will not take it has no connection, and is serving nothing. */
static void post_fence(struct stream *stream)
{
    static unsigned char nothing;
    struct link *link = stream->rail->link;
    stream->rail->has_stale_reads = true;
    list_each (node, &stream->sender.sends)
        unpin_all(send_at(node));
    stream->sender.fence.ended = fence_ended;
    if (link->methods->send(link, stream->address, &(struct link_piece){&nothing, 1, NULL}, 1,
                            &stream->sender.fence.op) < 0)
        return;
    rail_track(stream->rail, &stream->sender.fence, &stream->posted);
    stream_hold(stream);
    list_each (node, &stream->sender.sends)
        send_at(node)->awaits |= AWAITS_FENCE;
}

void sender_abandon(struct stream *stream)
{
    struct sender *sender = &stream->sender;
    /* Before any buffer goes back, so that a peer which is still reading will not believe it. */
    if (sender->seal_word)
        atomic_store((_Atomic uint64_t *)sender->seal_word, 0);
    atomic_thread_fence(memory_order_seq_cst);
    if (sender->seal_word && !list_empty(&sender->sends) &&
        stream->rail->link->traits.streams_reads)
        post_fence(stream);
    list_each (node, &sender->sends)
        stop_awaiting(send_at(node), AWAITS_NOTE, stream->peer->status);
}

void sender_destroy(struct stream *stream)
{
    rail_unpin(stream->rail, stream->sender.seal_pin);
    stream_give_memory(stream, stream->sender.seal_word);
}

/* ---- Arranging for the pieces that stay behind ---- */

static int make_seal(struct stream *stream)
{
    struct sender *sender = &stream->sender;
    if (sender->seal_word)
        return 0;
    void *word = stream_take_memory(stream, sizeof sender->seal.value);
    if (!word)
        return fail_plainly(&stream->rail->link->trouble, PARCEL_ENOMEM);
    int status =
        rail_pin(stream->rail, word, sizeof sender->seal.value, LINK_SOURCE, &sender->seal_pin);
    if (status < 0) {
        stream_give_memory(stream, word);
        return status;
    }
    uint64_t unique[] = {stream->peer->token, stream_number(stream->channel, stream->kind)};
    sender->seal =
        (struct wire_seal){pin_address(sender->seal_pin, word), pin_key(sender->seal_pin),
                           text_hash(unique, sizeof unique) | 1};
    sender->seal_word = memcpy(word, &sender->seal.value, sizeof sender->seal.value);
    return 0;
}

static bool lends_buffers(const parcel_message *message)
{
    return completion_is_wanted(&message->completion) || message->flags & PARCEL_GIVE;
}

static bool needs_note(const parcel_message *message, const struct wire_plan *plan)
{
    return completion_is_wanted(&message->completion) || plan->remote_count > 0 ||
           plan->flags & WIRE_SPILLED;
}

static size_t staging_size(const parcel_message *message, const struct wire_plan *plan)
{
    return (plan->flags & WIRE_SPILLED ? plan->manifest_size : 0) +
           (lends_buffers(message) ? 0 : plan->remainder.body + plan->remainder.chunks);
}

static struct wire_extent extent_of(const struct pin *pin, const void *data, size_t size)
{
    return (struct wire_extent){size, pin_address(pin, data), pin_key(pin)};
}

static int add_pin(struct send *send, const void *data, size_t size)
{
    int status = rail_pin(send->completion.stream->rail, data, size, LINK_SOURCE,
                          &send->pins[send->pin_count]);
    send->pin_count += status == 0;
    return status;
}

/* The staging block's pin, if there is one, comes first. */
static int expose(struct send *send, const parcel_message *message, const struct wire_plan *plan)
{
    int status = make_seal(send->completion.stream);
    if (status == 0 && send->staging)
        status = add_pin(send, send->staging, staging_size(message, plan));
    struct wire_extent *extent = send->remote;
    for (size_t piece = 0; status == 0 && lends_buffers(message) && piece <= message->chunk_count;
         piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        if (!wire_piece_rides(plan, piece, bytes.size) &&
            (status = add_pin(send, bytes.data, bytes.size)) == 0)
            *extent++ = extent_of(send->pins[send->pin_count - 1], bytes.data, bytes.size);
    }
    return status;
}

/* It touches only the send, so a copy of any size can run with the lane unlocked. */
static void fill_staging(struct send *send, const parcel_message *message,
                         const struct wire_plan *plan)
{
    unsigned char *at = send->staging + (plan->flags & WIRE_SPILLED ? plan->manifest_size : 0);
    struct wire_extent *extent = send->remote;
    for (size_t piece = 0; !lends_buffers(message) && piece <= message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        if (wire_piece_rides(plan, piece, bytes.size))
            continue;
        memcpy(at, bytes.data, bytes.size);
        *extent++ = extent_of(send->pins[0], at, bytes.size);
        at += round_up(bytes.size, WIRE_ALIGNMENT);
    }
    if (plan->flags & WIRE_SPILLED)
        wire_write_manifest(send->staging, plan, message, send->remote);
}

/* ---- Accepting a parcel ---- */

static enum outbox_urgency urgency_of(const parcel_message *message)
{
    return message->flags & PARCEL_NOW ? OUTBOX_NOW : OUTBOX_BATCH;
}

static int explain_refusal(int status, parcel_error *error)
{
    return status == PARCEL_EAGAIN ? status : fail_plainly(error, status);
}

static int send_create(struct stream *stream, const parcel_message *message,
                       const struct wire_plan *plan, struct send **created)
{
    size_t pins = plan->remote_count + 2; /* and the staging block's, and the tail's */
    size_t given = message->flags & PARCEL_GIVE ? 1 + message->chunk_count : 0;
    size_t size = sizeof(struct send) + plan->remote_count * sizeof(struct wire_extent) +
                  (pins + given) * sizeof(void *);
    size_t staging = staging_size(message, plan);
    struct loan loan;
    if (!backlog_admit(stream, pool_block_size(size) + (staging ? pool_block_size(staging) : 0),
                       &loan))
        return PARCEL_EAGAIN;
    struct send *send = stream_take_memory(stream, size);
    if (!send) {
        backlog_repay(stream, &loan);
        return PARCEL_ENOMEM;
    }
    *send = (struct send){.loan = loan, .remote = (void *)(send + 1)};
    send->pins = (void *)(send->remote + plan->remote_count);
    send->given = (void *)(send->pins + pins);
    list_init(&send->in_stream);
    lane_count_transfer(stream->lane, true);
    /* The user's callbacks are added on acceptance, so that a refusal runs none. */
    completion_begin(&send->completion, stream, OPERATION_SEND, message->action);
    *created = send;
    if (needs_note(message, plan) && (send->id = ids_add(&stream->lane->sends, send)) == 0)
        return PARCEL_ENOMEM;
    if (staging && (send->staging = stream_take_memory(stream, staging)) == NULL)
        return PARCEL_ENOMEM;
    return 0;
}

/* Registrations are limited, and the stream's earlier sends will give theirs back. */
static int explain_pin_refusal(struct stream *stream, int status, parcel_error *error)
{
    if (status != PARCEL_ENOMEM || list_empty(&stream->sender.sends) ||
        stream->kind == STREAM_REPLIES)
        return fail(error, status, "%s", stream->rail->link->trouble.text);
    backlog_await_pins(stream);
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
        return explain_pin_refusal(stream, status, error);
    if (!send->staging)
        return 0;
    lane_unlock(stream->lane);
    fill_staging(send, message, plan);
    lane_lock(stream->lane);
    return peer_lives(stream->peer) ? 0 : stream_explain_end(stream, error);
}

static int enqueue(struct send *send, const parcel_message *message, struct wire_plan *plan)
{
    struct stream *stream = send->completion.stream;
    struct engine *engine = stream->lane->engine;
    struct link_piece tail = {0};
    if (plan->gathered != WIRE_NO_PIECE) {
        parcel_chunk bytes = wire_piece(message, plan->gathered);
        struct pin **pin = &send->pins[send->pin_count];
        if (rail_pin_locally(stream->rail, bytes.data, bytes.size, LINK_SOURCE, pin) == 0) {
            tail = pin_piece(*pin, bytes.data, bytes.size);
            send->pin_count++;
        } else {
            plan->gathered = WIRE_NO_PIECE;
        }
    }
    unsigned char *record = NULL;
    int status = outbox_reserve(stream, plan->record_size, plan->record_size - tail.size,
                                &send->loan, &record);
    if (status < 0)
        return status;

    struct wire_arrangement arranged = {
        .tags = {send->id, send->call}, .seal = stream->sender.seal, .remote = send->remote};
    if (plan->flags & WIRE_SPILLED)
        arranged.manifest = extent_of(send->pins[0], send->staging, plan->manifest_size);
    size_t written = wire_write_record(record, plan, message, &arranged);
    for (size_t piece = 0; message->flags & PARCEL_GIVE && piece <= message->chunk_count; piece++)
        send->given[send->given_count++] = wire_piece(message, piece).data;
    send->awaits = (send->id ? AWAITS_NOTE : 0U) | (tail.size ? AWAITS_TAIL : 0U);
    send->completion.callbacks = message->completion;
    if (engine->options.timing)
        send->completion.started = engine->host->now(engine->host);
    list_append(&stream->sender.sends, &send->in_stream);
    bool is_over = send->awaits == 0;
    outbox_commit(stream, written, &tail, tail.size ? send : NULL, urgency_of(message));
    if (is_over)
        stop_awaiting(send, 0, 0);
    return 0;
}

static int post_followed(struct stream *stream, const parcel_message *message, uint64_t call,
                         struct wire_plan *plan, parcel_error *error)
{
    struct send *send = NULL;
    int status = send_create(stream, message, plan, &send);
    if (!send)
        return explain_refusal(status, error);
    send->call = call;
    if (status < 0)
        explain_refusal(status, error);
    else if ((status = prepare(send, message, plan, error)) == 0 &&
             (status = enqueue(send, message, plan)) < 0)
        fail_plainly(error, status);
    if (status < 0)
        stop_awaiting(send, 0, status);
    return status;
}

static int post_copied(struct stream *stream, const parcel_message *message, uint64_t call,
                       const struct wire_plan *plan, parcel_error *error)
{
    unsigned char *record = NULL;
    int status = outbox_reserve(stream, plan->record_size, plan->record_size, NULL, &record);
    if (status < 0)
        return explain_refusal(status, error);
    outbox_commit(
        stream,
        wire_write_record(record, plan, message, &(struct wire_arrangement){.tags.call = call}),
        NULL, NULL, urgency_of(message));
    return 0;
}

static int check_pieces(const struct stream *stream, const parcel_message *message,
                        parcel_error *error)
{
    uint64_t allowed = stream->peer->max_parcel;
    if (message->chunk_count > WIRE_MAX_CHUNKS || (message->chunk_count > 0 && !message->chunks))
        return fail(error, PARCEL_EINVAL,
                    "a parcel needs an array of its chunks, and may have %d at most",
                    WIRE_MAX_CHUNKS);
    for (size_t piece = 0; piece <= message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        if ((!bytes.data && bytes.size > 0) || bytes.reserved[0] || bytes.reserved[1])
            return fail(error, PARCEL_EINVAL,
                        "the body or a chunk has a size but no data, or was not zeroed first");
        if (message->flags & PARCEL_GIVE && bytes.data &&
            !pool_is_block(stream->lane->cache.pool, bytes.data))
            return fail(error, PARCEL_EINVAL,
                        "PARCEL_GIVE needs the body and every chunk to come from parcel_alloc");
        if (bytes.size > allowed)
            return fail_peer(error, PARCEL_ETOOBIG, stream->peer->id,
                             "the parcel is larger than peer %" PRIu64
                             " accepts: its max_parcel is %s",
                             stream->peer->id, text_of_size(stream->peer->max_parcel).text);
        allowed -= bytes.size;
    }
    return 0;
}

static struct wire_plan plan_for(const struct stream *stream, const parcel_message *message,
                                 bool is_tagged)
{
    struct link *link = stream->rail->link;
    struct wire_limits limits = {outbox_record_limit(stream), link->traits.small_chunk};
    struct wire_plan plan = wire_plan(message, is_tagged, limits);
    size_t largest = wire_gather_candidate(&plan, message);
    size_t size = largest == WIRE_NO_PIECE ? 0 : wire_piece(message, largest).size;
    if (size > max_u64(limits.small_chunk, WIRE_MIN_RECORD) && link->methods->prefers_read &&
        link->methods->prefers_read(link, stream->address, size)) {
        limits.record = plan.record_size - WIRE_ALIGNMENT;
        return wire_plan(message, is_tagged, limits);
    }
    /* A gathered piece ends its packet, which costs more than a copy if others could follow. */
    if (lends_buffers(message) && size >= link->traits.gather_size &&
        !outbox_would_batch(stream, plan.record_size, urgency_of(message)))
        plan.gathered = largest;
    return plan;
}

static int post_on(struct stream *stream, const parcel_message *message, uint64_t call,
                   parcel_error *error)
{
    int status = check_pieces(stream, message, error);
    if (status < 0)
        return status;
    struct wire_plan plan =
        plan_for(stream, message, call || completion_is_wanted(&message->completion));
    return lends_buffers(message) || needs_note(message, &plan)
               ? post_followed(stream, message, call, &plan, error)
               : post_copied(stream, message, call, &plan, error);
}

static inline bool takes_plain(const struct stream *stream, const void *body, size_t size)
{
    return likely(stream && peer_lives(stream->peer) && size <= stream->peer->max_parcel &&
                  (body || size == 0));
}

/* The fastest path, for a copied body with no chunks: into the open packet. */
static inline bool append_plain(struct stream *stream, parcel_action action, const void *body,
                                size_t size)
{
    unsigned char *record = outbox_append(&stream->outbox, wire_plain_size(size));
    if (record)
        wire_write_plain(record, action, body, size);
    return record != NULL;
}

/* The next fastest: from the stack straight to the link. */
__attribute__((flatten)) static bool inject_plain(struct stream *stream, parcel_action action,
                                                  const void *body, size_t size,
                                                  enum outbox_urgency urgency)
{
    union direct_packet packet;
    if (!outbox_may_inject(stream, wire_plain_size(size), urgency))
        return false;
    wire_write_plain(packet.bytes + sizeof packet.header, action, body, size);
    return outbox_inject(stream, packet.bytes, wire_plain_size(size));
}

__attribute__((always_inline)) static inline bool post_plain(struct stream *stream,
                                                             parcel_action action, const void *body,
                                                             size_t size,
                                                             enum outbox_urgency urgency)
{
    return takes_plain(stream, body, size) &&
           ((urgency == OUTBOX_BATCH && append_plain(stream, action, body, size)) ||
            inject_plain(stream, action, body, size, urgency));
}

static bool is_plain(const parcel_message *message)
{
    return message->chunk_count == 0 && !lends_buffers(message);
}

static int post_slowly(struct lane *lane, const parcel_message *message, parcel_error *error)
{
    struct stream *stream = NULL;
    int status = stream_open(lane, message->to, message->channel, STREAM_PARCELS, &stream, error);
    if (status < 0)
        return status;
    /* Credit may be waiting in the link. Without it, a caller that only sends would fill the whole
     * backlog while the receiver sat idle. */
    if (outbox_is_held_up(stream)) {
        lane_poll(lane);
        outbox_pump_full_packets(stream);
        if (is_plain(message) && post_plain(stream, message->action, message->body,
                                            message->body_size, urgency_of(message)))
            return 0;
    }
    return post_on(stream, message, 0, error);
}

static inline int check_flags(const parcel_message *message, uint64_t allowed, parcel_error *error)
{
    const uint64_t *reserved = message->reserved;
    if (likely(!(message->flags & ~(PARCEL_NOW | PARCEL_GIVE | allowed)) &&
               !(reserved[0] | reserved[1] | reserved[2] | reserved[3])))
        return 0;
    return fail(error, PARCEL_EINVAL, "the message has unknown flags, or was not zeroed first");
}

/* The fast path for small requests and replies. */
static bool post_tagged(struct stream *stream, const parcel_message *message, uint64_t call)
{
    union direct_packet packet;
    if (!is_plain(message) || !takes_plain(stream, message->body, message->body_size))
        return false;
    size_t size = wire_tagged_size(message->body_size);
    unsigned char *record =
        urgency_of(message) == OUTBOX_BATCH ? outbox_append(&stream->outbox, size) : NULL;
    if (!record && !outbox_may_inject(stream, size, urgency_of(message)))
        return false;
    wire_write_tagged(record ? record : packet.bytes + sizeof packet.header, message->action,
                      (struct wire_tags){.call = call}, message->body, message->body_size);
    return record || outbox_inject(stream, packet.bytes, size);
}

int sender_post_on(struct stream *stream, const parcel_message *message, uint64_t call,
                   parcel_error *error)
{
    struct lane *lane = stream->lane;
    int status =
        check_flags(message, stream->kind == STREAM_PARCELS ? PARCEL_FETCH_REPLY : 0, error);
    if (status == 0 && !post_tagged(stream, message, call))
        status = post_on(stream, message, call, error);
    lane_count(lane, PARCELS_SENT, status == 0);
    return status;
}

int sender_post(struct engine *engine, const parcel_message *message, parcel_error *error)
{
    if (check_flags(message, 0, error) < 0)
        return PARCEL_EINVAL;
    struct lane *lane = lane_of_channel(engine, message->channel);
    int status = 0;
    lane_lock(lane);
    if (!is_plain(message) ||
        !post_plain(stream_find(lane, message->to, message->channel, STREAM_PARCELS),
                    message->action, message->body, message->body_size, urgency_of(message)))
        status = post_slowly(lane, message, error);
    lane_count(lane, PARCELS_SENT, status == 0);
    lane_unlock(lane);
    return status;
}

/* Apart, so that the fast path needs no room for a message on its stack. */
__attribute__((noinline)) static int
send_slowly(struct lane *lane, parcel_peer to, parcel_action action, const void *body, size_t size)
{
    return post_slowly(
        lane, &(parcel_message){.to = to, .action = action, .body = body, .body_size = size}, NULL);
}

int sender_send(struct engine *engine, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    struct lane *lane = engine->lanes;
    int status = 0;
    lane_lock(lane);
    if (unlikely(!post_plain(stream_find(lane, to, 0, STREAM_PARCELS), action, body, size,
                             OUTBOX_BATCH)))
        status = send_slowly(lane, to, action, body, size);
    lane_count(lane, PARCELS_SENT, status == 0);
    lane_unlock(lane);
    return status;
}
