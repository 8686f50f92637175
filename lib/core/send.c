/* Where a parcel enters the core. Its record is written into the open batch, or straight into the
 * link, or else into a packet that waits in the outbox. lend.c follows one that lends its buffers
 * or leaves bytes to be read. */
#include "base/error.h"
#include "base/text.h"
#include "core/core.h"

#include <inttypes.h>

enum { MANY_OPERATIONS = 32768, SENDS_PER_PASS = 256 };

/* ---- Room for a record ---- */

/* A stream's first parcel after a pass does. Those that follow it share packets. */
static inline bool leaves_at_once(const struct stream *stream, bool is_urgent)
{
    return stream->outbox.busy_pass != lane_pass(stream->lane) || is_urgent ||
           !stream->lane->context->options.batching;
}

/* The open packet must have the room. It is due to leave already. */
static inline unsigned char *append(struct outbox *outbox, size_t size)
{
    unsigned char *record = outbox->cursor;
    outbox->cursor += size;
    outbox->room -= size;
    outbox->parcels++;
    return record;
}

/* A packet of one record, in the link's own memory. */
struct injection {
    unsigned char *packet;
    size_t size, controls;
};

static inline bool begin_injection(struct stream *stream, size_t record_size,
                                   struct injection *injection)
{
    const struct outbox *outbox = &stream->outbox;
    struct link *link = stream->link;
    if (record_size > outbox->inject_limit || !list_empty(&outbox->queue) ||
        wire_charge(record_size, 1) > stream->credit.left)
        return false;
    size_t controls = outbox_controls_that_fit(stream, outbox->inject_limit - record_size);
    size_t size = sizeof(struct wire_header) + record_size + controls * sizeof(struct wire_control);
    unsigned char *packet = NULL;
    if (link->methods->reserve(link, stream->connection->address, size, &packet) < 0)
        return false;
    outbox_stamp(stream, packet, record_size, 1, controls);
    *injection = (struct injection){packet, size, controls};
    return true;
}

/* False if the parcel has to be queued after all. */
static inline bool end_injection(struct stream *stream, size_t record_size,
                                 struct injection injection)
{
    struct link *link = stream->link;
    struct lane *lane = stream->lane;
    if (link->methods->commit(link, stream->connection->address, injection.size) < 0)
        return false;
    lane->counters.of[PACKETS_INJECTED]++;
    lane->counters.of[BYTES_INJECTED] += injection.size;
    stream->outbox.busy_pass = lane_pass(lane);
    stream->outbox.parcels++;
    outbox_count_posted(stream, wire_charge(record_size, 1), injection.size, injection.controls);
    return true;
}

/* ---- A short body that is copied ---- */

static inline bool is_short(const void *body, size_t size)
{
    return size < WIRE_MIN_MAX_PARCEL && (body || size == 0);
}

/* False leaves it for send_any. */
static IN_LINE bool send_short(struct stream *stream, parcel_action action, uint64_t call,
                               const void *body, size_t size, bool is_urgent)
{
    size_t record_size = wire_short_size(call, size);
    struct injection injection;
    if (record_size <= stream->outbox.room && !is_urgent) {
        wire_write_short(append(&stream->outbox, record_size), action, call, body, size);
        return true;
    }
    if (!leaves_at_once(stream, is_urgent) || !begin_injection(stream, record_size, &injection))
        return false;
    wire_write_short(injection.packet + sizeof(struct wire_header), action, call, body, size);
    return end_injection(stream, record_size, injection);
}

/* ---- Any parcel ---- */

static int check_pieces(const struct stream *stream, const parcel_message *message, uint64_t *total,
                        parcel_error *error)
{
    const struct peer *peer = stream->peer;
    uint64_t allowed = peer->max_parcel;
    if (unlikely(message->chunk_count > WIRE_MAX_CHUNKS ||
                 (message->chunk_count > 0 && !message->chunks)))
        return fail(error, PARCEL_EINVAL,
                    "a parcel needs an array of its chunks, and may have %d at most",
                    WIRE_MAX_CHUNKS);
    for (size_t piece = 0; piece <= message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        if (unlikely((!bytes.data && bytes.size > 0) || bytes.reserved[0] | bytes.reserved[1]))
            return fail(error, PARCEL_EINVAL,
                        "the body or a chunk has a size but no data, or was not zeroed first");
        if (unlikely(message->flags & PARCEL_GIVE) && bytes.data &&
            !pool_is_block(stream->lane->context->pool, bytes.data))
            return fail(error, PARCEL_EINVAL,
                        "PARCEL_GIVE needs the body and every chunk to come from parcel_alloc");
        if (unlikely(bytes.size > allowed))
            return fail_peer(error, PARCEL_ETOOBIG, peer->id,
                             "the parcel is larger than peer %" PRIu64 " accepts: its %s is %s",
                             peer->id,
                             peer_is_guest(peer) ? "max_guest_parcel or max_parcel" : "max_parcel",
                             text_of_size(peer->max_parcel).text);
        allowed -= bytes.size;
    }
    *total = peer->max_parcel - allowed;
    return 0;
}

static bool is_held_up(const struct stream *stream)
{
    return stream->outbox.lacks_credit || list_linked(&stream->in_retry);
}

/* The limit shrinks only while the stream has no work, so a record that is planned stays within it.
 */
static struct wire_limits limits_of(const struct stream *stream)
{
    size_t record = min_u64(stream->outbox.packet_limit,
                            stream->credit.window / CREDIT_PARTS - WIRE_PARCEL_CHARGE);
    return (struct wire_limits){record & ~(size_t)(WIRE_ALIGNMENT - 1),
                                stream->link->traits.small_chunk,
                                !stream->lender.has_told_validity};
}

OUT_OF_LINE static int queue_record(struct stream *stream, struct wire_draft *draft,
                                    struct send *send, bool gathers)
{
    unsigned char *record = NULL;
    if (gathers)
        lend_gather(send, draft);
    struct tail *tail = draft->gathered != WIRE_NO_PIECE ? &send->tail : NULL;
    int status = outbox_reserve(stream, draft->record_size,
                                draft->record_size - (tail ? tail->piece.size : 0),
                                send ? &send->reservation : NULL, &record);
    if (status < 0)
        return status;
    size_t written = wire_write_record(record, draft, NULL, 0);
    if (send)
        lend_accept(send, draft, stream->outbox.parcels);
    outbox_commit(stream, written, tail,
                  leaves_at_once(stream, draft->message->flags & PARCEL_NOW));
    return 0;
}

static int add_record(struct stream *stream, struct wire_draft *draft, struct send *send)
{
    struct link *link = stream->link;
    struct injection injection;
    size_t size = draft->record_size;
    bool is_large = 2 * size > link->traits.batch_size;
    bool is_batched = !is_large && !leaves_at_once(stream, draft->message->flags & PARCEL_NOW);
    /* A gathered piece ends its batch, which costs more than a copy if others could follow. */
    bool gathers = !is_batched && size >= link->traits.gather_size && lends_buffers(draft->message);
    bool injects = !is_batched && (!gathers || link->methods->fill);
    if (unlikely(stream->outbox.open) && injects && is_large &&
        size <= stream->outbox.inject_limit && !is_held_up(stream))
        outbox_post_queue(stream, NULL);
    if (is_batched && size <= stream->outbox.room) {
        wire_write_record(append(&stream->outbox, size), draft, NULL, 0);
    } else if (injects && begin_injection(stream, size, &injection)) {
        wire_write_record(injection.packet + sizeof(struct wire_header), draft, link,
                          stream->connection->address);
        if (unlikely(!end_injection(stream, size, injection)))
            return queue_record(stream, draft, send, gathers);
    } else {
        return queue_record(stream, draft, send, gathers);
    }
    if (send)
        lend_accept(send, draft, stream->outbox.parcels - 1);
    return 0;
}

OUT_OF_LINE static int send_any(struct stream *stream, const parcel_message *message,
                                parcel_action action, uint64_t call, uint64_t *size,
                                parcel_error *error)
{
    struct wire_draft draft;
    struct send *send = NULL;
    int status = check_pieces(stream, message, size, error);
    if (status < 0)
        return status;
    /* Credit may be waiting in the link. Without it, a caller that only sends would fill the whole
     * backlog while the receiver sat idle. */
    if (unlikely(is_held_up(stream)) && stream->kind != STREAM_REPLIES) {
        pass_poll(stream->lane);
        outbox_post_queue(stream, stream->outbox.open);
    }
    struct wire_limits limits = limits_of(stream);
    draft.message = message;
    draft.action = action;
    draft.call = call;
    wire_plan(&draft, completion_is_wanted(&message->completion), &limits);
    if ((lends_buffers(message) || wire_leaves_bytes(&draft)) &&
        (status = lend_prepare(stream, &draft, &send, error)) < 0)
        return status;
    if (likely((status = add_record(stream, &draft, send)) == 0))
        return 0;
    if (send)
        lend_refuse(send);
    return status == PARCEL_EAGAIN ? status : fail_plainly(error, status);
}

/* ---- The ways in ---- */

static void count_size(struct stream *stream, parcel_action action, uint64_t size, uint64_t began)
{
    if (size > LANE_SMALLEST_SIZES)
        stream->lane->sizes[min_u64(log2_ceil(size) - log2_ceil(LANE_SMALLEST_SIZES),
                                    LANE_SIZE_CLASSES - 1)]++;
    stream_trace(stream, (struct trace_event){TRACE_SEND, .action = action, .began = began,
                                              .size = size, .ordinal = stream->outbox.parcels - 1});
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

int send_on_stream(struct stream *stream, const parcel_message *message, parcel_action action,
                   uint64_t call, parcel_error *error)
{
    struct lane *lane = stream->lane;
    uint64_t began = lane_trace_time(lane);
    uint64_t size = message->body_size;
    uint64_t allowed = PARCEL_NOW | PARCEL_GIVE |
                       (call && stream->kind != STREAM_REPLIES ? PARCEL_FETCH_REPLY : 0);
    if (unlikely(message->flags & ~allowed || message->reserved))
        return fail(error, PARCEL_EINVAL, "the message has unknown flags, or was not zeroed first");
    lanes_used_by_thread |= lane->bit;
    if (unlikely(stream->work_begun - stream->work_ended > MANY_OPERATIONS) &&
        (call || completion_is_wanted(&message->completion)) && must_await_pass(stream))
        return PARCEL_EAGAIN;
    if (message->chunk_count > 0 || lends_buffers(message) || !is_short(message->body, size) ||
        !send_short(stream, action, call, message->body, size, message->flags & PARCEL_NOW)) {
        int status = send_any(stream, message, action, call, &size, error);
        if (status < 0)
            return status;
    }
    lane->counters.of[PARCELS_SENT]++;
    if (size >= lane->counted_from)
        count_size(stream, action, size, began);
    return 0;
}

static int send_with_lock(struct lane *lane, const parcel_message *message, parcel_error *error)
{
    struct stream *stream = NULL;
    int status = stream_open(lane, message->to, message->channel, stream_kind_of(message->action),
                             &stream, error);
    if (likely(status == 0))
        status = send_on_stream(stream, message, message->action, 0, error);
    lane_unlock(lane);
    return status;
}

int send_message(struct context *context, const parcel_message *message, parcel_error *error)
{
    struct lane *lane = lane_of_channel(context, message->channel);
    lane_lock(lane);
    return send_with_lock(lane, message, error);
}

/* The next two are apart from send_body, so that a batched parcel needs no stack. They unlock. */
OUT_OF_LINE static int send_body_as_message(struct lane *lane, parcel_peer to, parcel_action action,
                                            const void *body, size_t size, bool has_lock)
{
    if (!has_lock)
        lane_lock(lane);
    return send_with_lock(lane, &(parcel_message){to, action, .body = body, .body_size = size},
                          NULL);
}

OUT_OF_LINE static int send_body_on_stream(struct lane *lane, struct stream *stream,
                                           parcel_action action, const void *body, size_t size)
{
    if (unlikely(size >= lane->counted_from || !send_short(stream, action, 0, body, size, false)))
        return send_body_as_message(lane, stream->peer->id, action, body, size, true);
    lanes_used_by_thread |= lane->bit;
    lane->counters.of[PARCELS_SENT]++;
    lane_unlock(lane);
    return 0;
}

int send_body(struct context *context, parcel_peer to, parcel_action action, const void *body,
              size_t size)
{
    struct lane *lane = context->lanes;
    if (unlikely(!biased_lock_enter_as_owner(&lane->lock)))
        return send_body_as_message(lane, to, action, body, size, false);
    struct stream *stream = stream_find(lane, to, 0, stream_kind_of(action));
    if (unlikely(!stream || !peer_lives(stream->peer) || !body))
        return send_body_as_message(lane, to, action, body, size, true);
    if (!is_a_few_words(size) || wire_short_size(0, size) > stream->outbox.room)
        return send_body_on_stream(lane, stream, action, body, size);
    wire_write_short(append(&stream->outbox, wire_short_size(0, size)), action, 0, body, size);
    lane->counters.of[PARCELS_SENT]++;
    biased_lock_leave_as_owner(&lane->lock); /* a batch that is open has woken any sleeper */
    return 0;
}
