/* Where a parcel enters the core. Its record is written into the open batch, or straight into the
 * link, or else into a packet that waits in the outbox. lend.c follows one that lends its buffers
 * or leaves bytes to be read. */
#include "base/error.h"
#include "base/text.h"
#include "core/core.h"

#include <inttypes.h>

enum { MANY_OPERATIONS = 32768, SENDS_PER_PASS = 256, CALLS_PER_BATCH = 512 };

/* ---- Room for a record ---- */

/* A stream's first parcel after a pass does. Those that follow it share packets. */
static inline bool leaves_at_once(const struct stream *stream, bool is_urgent)
{
    return stream->outbox.busy_pass != lane_pass(stream->lane) || is_urgent ||
           !stream->lane->context->options.batching;
}

/* It shrinks only while the stream has no work, so a record that is planned stays within it. */
static inline size_t largest_record(const struct stream *stream)
{
    return min_u64(stream->outbox.packet_limit,
                   stream->credit.window / CREDIT_PARTS - WIRE_PARCEL_CHARGE);
}

/* NULL if it has to be queued. So must one that could take control messages with it. */
static IN_LINE unsigned char *begin_injection(struct stream *stream, size_t record_size)
{
    const struct outbox *outbox = &stream->outbox;
    unsigned char *record = NULL;
    if (likely(record_size <= outbox->inject_limit && outbox->control_count == 0 &&
               list_empty(&outbox->queue) && wire_charge(record_size, 1) <= stream->credit.left))
        outbox_begin_injection(stream, record_size, 1, 0, &record);
    return record;
}

/* False if the parcel has to be queued after all. */
static IN_LINE bool end_injection(struct stream *stream, size_t record_size)
{
    if (unlikely(outbox_end_injection(stream, record_size, 1, 0) < 0))
        return false;
    stream->outbox.busy_pass = lane_pass(stream->lane);
    stream->outbox.parcels++;
    return true;
}

static inline void count_sent(struct lane *lane, uint64_t size)
{
    lane->counters.of[PARCELS_SENT]++;
    if (size > LANE_SMALLEST_SIZES)
        lane->sizes[min_u64(log2_ceil(size) - log2_ceil(LANE_SMALLEST_SIZES),
                            LANE_SIZE_CLASSES - 1)]++;
}

/* ---- A short body that is copied ---- */

/* Any stream takes a body below the lane's limit, and most take one that could be batched. */
static IN_LINE bool is_short(const struct stream *stream, size_t size)
{
    return likely(size < stream->lane->short_limit) ||
           (!stream->lane->trace && size <= stream->peer->max_parcel &&
            wire_short_size(true, size) <=
                min_u64(largest_record(stream), stream->link->traits.largest_batched));
}

/* False leaves it for check_and_send. */
static IN_LINE bool send_short(struct stream *stream, parcel_action action, uint64_t call,
                               const void *body, size_t size, bool is_urgent)
{
    if (unlikely(!is_short(stream, size) || (!body && size > 0)))
        return false;
    size_t record_size = wire_short_size(call, size);
    bool is_batched = record_size <= outbox_room(&stream->outbox) && !is_urgent;
    unsigned char *record = is_batched ? outbox_append(&stream->outbox, record_size)
                            : leaves_at_once(stream, is_urgent)
                                ? begin_injection(stream, record_size)
                                : NULL;
    if (!record)
        return false;
    wire_write_short(record, action, call, body, size, is_batched ? NULL : stream->link);
    if (!is_batched && unlikely(!end_injection(stream, record_size)))
        return false;
    count_sent(stream->lane, size);
    return true;
}

/* ---- Any parcel ---- */

OUT_OF_LINE static int refuse_size(const struct peer *peer, parcel_error *error)
{
    return fail_peer(error, PARCEL_ETOOBIG, peer->id,
                     "the parcel is larger than peer %" PRIu64 " accepts: its %s is %s", peer->id,
                     peer_is_guest(peer) ? "max_guest_parcel or max_parcel" : "max_parcel",
                     text_of_size(peer->max_parcel).text);
}

OUT_OF_LINE static int check_gifts(const struct stream *stream, const parcel_message *message,
                                   parcel_error *error)
{
    for (size_t piece = 0; piece <= message->chunk_count; piece++) {
        const void *data = wire_piece(message, piece).data;
        if (data && !pool_is_block(stream->lane->context->pool, data))
            return fail(error, PARCEL_EINVAL,
                        "PARCEL_GIVE needs the body and every chunk to come from parcel_alloc");
    }
    return 0;
}

static IN_LINE int check_pieces(const struct stream *stream, const parcel_message *message,
                                uint64_t *total, parcel_error *error)
{
    if (unlikely(message->chunk_count > WIRE_MAX_CHUNKS ||
                 (message->chunk_count > 0 && !message->chunks)))
        return fail(error, PARCEL_EINVAL,
                    "a parcel needs an array of its chunks, and may have %d at most",
                    WIRE_MAX_CHUNKS);
    uint64_t sum = message->body_size;
    bool is_sound = sum == 0 || message->body;
    for (size_t i = 0; i < message->chunk_count; i++) {
        const parcel_chunk *chunk = &message->chunks[i];
        if (unlikely((!chunk->data && chunk->size > 0) || chunk->reserved[0] | chunk->reserved[1]))
            is_sound = false;
        if (unlikely(__builtin_add_overflow(sum, chunk->size, &sum)))
            sum = UINT64_MAX;
    }
    if (unlikely(!is_sound))
        return fail(error, PARCEL_EINVAL,
                    "the body or a chunk has a size but no data, or was not zeroed first");
    if (unlikely((*total = sum) > stream->peer->max_parcel))
        return refuse_size(stream->peer, error);
    return unlikely(message->flags & PARCEL_GIVE) ? check_gifts(stream, message, error) : 0;
}

static inline bool is_held_up(const struct stream *stream)
{
    return stream->outbox.lacks_credit || list_linked(&stream->in_retry);
}

OUT_OF_LINE static int queue_record(struct stream *stream, struct wire_draft draft,
                                    const struct wire_leftovers *left, struct send *send,
                                    bool may_gather)
{
    unsigned char *record = NULL;
    draft.gathers = may_gather && lend_gather(send, draft.message);
    struct tail *tail = draft.gathers ? &send->tail : NULL;
    int status =
        outbox_reserve(stream, draft.record_size, draft.record_size - (tail ? tail->piece.size : 0),
                       send ? &send->reservation : NULL, &record);
    if (status < 0)
        return status;
    size_t written = wire_write_record(record, &draft, left, NULL);
    if (send)
        lend_accept(send, draft.message, left != NULL, stream->outbox.parcels);
    outbox_commit(stream, written, tail, leaves_at_once(stream, draft.message->flags & PARCEL_NOW));
    return 0;
}

/* In a peer's cache, each boundary between pieces costs as much as copying 24 KiB. So such a
 * record is put together here, and crosses as one. */
static inline bool is_of_many_pieces(const parcel_message *message, size_t record_size)
{
    return unlikely(message->chunk_count > 1) && record_size > 2 * KIB &&
           record_size < (message->chunk_count - 1) * 24 * KIB;
}

/* `left` is NULL for an eager parcel, and `send` for one that nothing follows. */
static IN_LINE int add_record(struct stream *stream, struct wire_draft draft,
                              const struct wire_leftovers *left, struct send *send)
{
    struct outbox *outbox = &stream->outbox;
    struct link *link = stream->link;
    size_t size = draft.record_size;
    /* A receiver should be reading one copy while we make the next. */
    bool is_large =
        size > link->traits.largest_batched || (left && send->staging && link->methods->fill);
    bool is_batched = !is_large && !leaves_at_once(stream, draft.message->flags & PARCEL_NOW);
    bool is_scattered = link->methods->fill && is_of_many_pieces(draft.message, size);
    /* A gathered piece ends its batch, which costs more than a copy if others could follow. */
    bool may_gather =
        !is_batched && !is_scattered && size >= link->traits.gather_size && send && !left;
    unsigned char *record = NULL;
    if (is_batched) {
        record = size <= outbox_room(outbox) ? outbox_append(outbox, size) : NULL;
    } else if (link->methods->fill ? !is_scattered : !may_gather) {
        if (unlikely(outbox->open) && is_large && size <= outbox->inject_limit &&
            !is_held_up(stream))
            outbox_post_queue(stream, NULL);
        record = begin_injection(stream, size);
    }
    if (likely(record))
        wire_write_record(record, &draft, left, is_batched ? NULL : link);
    if (unlikely(!record || (!is_batched && !end_injection(stream, size))))
        return queue_record(stream, draft, left, send, may_gather);
    if (send)
        lend_accept(send, draft.message, left != NULL, outbox->parcels - 1);
    return 0;
}

OUT_OF_LINE static int give_up(struct send *send, int status, parcel_error *error)
{
    if (send)
        lend_refuse(send);
    return status == PARCEL_EAGAIN ? status : fail_plainly(error, status);
}

OUT_OF_LINE static int send_by_rendezvous(struct stream *stream, const parcel_message *message,
                                          parcel_action action, uint64_t call, parcel_error *error)
{
    struct send *send = NULL;
    struct wire_draft draft = {message, action, .call = call};
    struct wire_leftovers left = wire_plan_rendezvous(
        &draft, largest_record(stream), stream->link->traits.small_chunk,
        !stream->lender.has_told_validity && !stream->link->traits.abandon_stops_reads);
    int status = lend_expose(stream, &draft, &left, &send, error);
    if (status == 0 && (status = add_record(stream, draft, &left, send)) < 0)
        return give_up(send, status, error);
    return status;
}

static inline bool may_have_reads_to_serve(const struct stream *stream)
{
    return !list_empty(&stream->lender.sends) && !stream->link->traits.has_costly_packets;
}

/* Credit may be waiting in the link, or a receiver for help with earlier chunks. If a caller that
 * only sends did not look, it would fill the whole backlog while its receiver sat idle. */
static IN_LINE int send_any(struct stream *stream, const parcel_message *message,
                            parcel_action action, uint64_t call, parcel_error *error)
{
    struct send *send = NULL;
    struct wire_draft draft =
        wire_plan_eager(message, action, call, completion_is_wanted(&message->completion));
    bool is_eager = draft.record_size <= largest_record(stream);
    if (unlikely(is_held_up(stream) || (!is_eager && may_have_reads_to_serve(stream))) &&
        stream->kind != STREAM_REPLIES) {
        pass_poll(stream->lane);
        outbox_post_queue(stream, stream->outbox.open);
        is_eager = draft.record_size <= largest_record(stream);
    }
    if (!is_eager)
        return send_by_rendezvous(stream, message, action, call, error);
    int status = lends_buffers(message) ? lend_begin(stream, message, action, &send) : 0;
    if (unlikely(status < 0 || (status = add_record(stream, draft, NULL, send)) < 0))
        return give_up(send, status, error);
    return 0;
}

/* ---- The ways in ---- */

static inline bool has_many_operations(const struct stream *stream)
{
    return stream->work_begun - stream->work_ended > MANY_OPERATIONS;
}

/* Only a pass runs callbacks. A sender that is never held up would pile them up without end. Each
 * pass allows some sends, so that a stream of arrivals cannot starve it. */
OUT_OF_LINE static bool must_await_pass(struct stream *stream)
{
    struct lane *lane = stream->lane;
    if (lane->counted_pass != lane_pass(lane)) {
        lane->counted_pass = lane_pass(lane);
        lane->sends_since_pass = 0;
    }
    if (++lane->sends_since_pass <= SENDS_PER_PASS || inside_callback ||
        stream->backlog.account != ACCOUNT_ORDINARY ||
        !(lane->work & (WORK_RECEIVE | WORK_COMPLETE)))
        return false;
    backlog_await_room(stream, 1);
    lane->work |= WORK_OFFER_ROOM;
    return true;
}

/* Those that are allowed, and that make no difference to its record. */
static inline uint64_t simple_flags(const struct stream *stream, uint64_t call)
{
    return PARCEL_NOW | (call && stream->kind != STREAM_REPLIES ? PARCEL_FETCH_REPLY : 0);
}

OUT_OF_LINE static int check_and_send(struct stream *stream, const parcel_message *message,
                                      parcel_action action, uint64_t call, parcel_error *error)
{
    struct lane *lane = stream->lane;
    uint64_t began = lane_trace_time(lane);
    uint64_t size = 0;
    if (unlikely(message->flags & ~(PARCEL_GIVE | simple_flags(stream, call)) || message->reserved))
        return fail(error, PARCEL_EINVAL, "the message has unknown flags, or was not zeroed first");
    if (unlikely(has_many_operations(stream)) &&
        (call || completion_is_wanted(&message->completion)) && must_await_pass(stream))
        return PARCEL_EAGAIN;
    int status = check_pieces(stream, message, &size, error);
    if (unlikely(status < 0 || (status = send_any(stream, message, action, call, error)) < 0))
        return status;
    count_sent(lane, size);
    if (unlikely(began))
        stream_trace(stream,
                     (struct trace_event){TRACE_SEND, .action = action, .began = began,
                                          .size = size, .ordinal = stream->outbox.parcels - 1});
    return 0;
}

/* Calls take so long to make and to serve that the two ends should work on batches side by side. */
OUT_OF_LINE static int send_bare(struct stream *stream, const parcel_message *message,
                                 parcel_action action, uint64_t call, parcel_error *error)
{
    const struct outbox *outbox = &stream->outbox;
    if (outbox->open && call && outbox->parcels - outbox->parcels_before >= CALLS_PER_BATCH &&
        !is_held_up(stream))
        outbox_post_queue(stream, NULL);
    return send_short(stream, action, call, message->body, message->body_size,
                      message->flags & PARCEL_NOW)
               ? 0
               : check_and_send(stream, message, action, call, error);
}

int send_on_stream(struct stream *stream, const parcel_message *message, parcel_action action,
                   uint64_t call, parcel_error *error)
{
    lanes_used_by_thread |= stream->lane->bit;
    return message_is_bare(message, ~simple_flags(stream, call)) &&
                   !(call && unlikely(has_many_operations(stream)))
               ? send_bare(stream, message, action, call, error)
               : check_and_send(stream, message, action, call, error);
}

int send_body(struct stream *stream, parcel_action action, const void *body, size_t size)
{
    struct lane *lane = stream->lane;
    int status = 0;
    lanes_used_by_thread |= lane->bit;
    if (unlikely(!send_short(stream, action, 0, body, size, false)))
        status = check_and_send(stream, &(parcel_message){.body = body, .body_size = size}, action,
                                0, NULL);
    lane_unlock(lane);
    return status;
}

int send_message(struct context *context, const parcel_message *message, parcel_error *error)
{
    struct lane *lane = lane_of_channel(context, message->channel);
    struct stream *stream = NULL;
    lane_lock(lane);
    int status = stream_open(lane, message->to, message->channel, stream_kind_of(message->action),
                             &stream, error);
    if (likely(status == 0))
        status = send_on_stream(stream, message, message->action, 0, error);
    lane_unlock(lane);
    return status;
}
