/* Checks a parcel, and picks the cheapest way to send it. */
#include "am/send.h"

#include "base/error.h"
#include "base/text.h"
#include "reliable/inbox.h"
#include "reliable/outbox.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "transfer/one_chunk.h"
#include "transfer/sender.h"

#include <inttypes.h>

static int post_copied(struct stream *stream, const parcel_message *message, uint64_t call,
                       const struct wire_plan *plan, parcel_error *error)
{
    unsigned char *record = NULL;
    int status = outbox_reserve(stream, plan->record_size, plan->record_size, NULL, &record);
    if (status < 0)
        return sender_explain_refusal(status, error);
    outbox_commit(
        stream,
        wire_write_record(record, plan, message, &(struct wire_arrangement){.tags.call = call}),
        NULL, urgency_of(message));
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
            !pool_is_block(stream->lane->context->pool, bytes.data))
            return fail(error, PARCEL_EINVAL,
                        "PARCEL_GIVE needs the body and every chunk to come from parcel_alloc");
        if (bytes.size > allowed)
            return fail_peer(error, PARCEL_ETOOBIG, stream->peer->id,
                             "the parcel is larger than peer %" PRIu64 " accepts: its %s is %s",
                             stream->peer->id,
                             peer_is_guest(stream->peer) ? "max_guest_parcel or max_parcel"
                                                         : "max_parcel",
                             text_of_size(stream->peer->max_parcel).text);
        allowed -= bytes.size;
    }
    return 0;
}

static struct wire_plan plan_for(const struct stream *stream, const parcel_message *message,
                                 bool is_tagged)
{
    struct link *link = stream->link;
    struct wire_limits limits = {outbox_record_limit(stream), link->traits.small_chunk, SIZE_MAX};
    parcel_chunk largest = wire_largest_piece(message);
    if (largest.size > limits.small_chunk && largest.size <= limits.record &&
        lends_buffers(message) && link->methods->prefers_read &&
        link->methods->prefers_read(link, stream->address, largest.data, largest.size))
        limits.piece = largest.size - 1;
    struct wire_plan plan = wire_plan(message, is_tagged, limits);
    /* A gathered piece ends its batch, which costs more than a copy if others could follow. */
    if (lends_buffers(message) && plan.record_size >= link->traits.gather_size &&
        !outbox_would_batch(stream, plan.record_size, urgency_of(message)))
        plan.gathered = wire_gather_candidate(&plan, message, link->traits.gather_size);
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
    return lends_buffers(message) || needs_ack(message, &plan)
               ? sender_follow(stream, message, call, &plan, error)
               : post_copied(stream, message, call, &plan, error);
}

static inline bool takes_plain(const struct stream *stream, const void *body, size_t size)
{
    return likely(stream && peer_lives(stream->peer) &&
                  (size <= WIRE_MIN_MAX_PARCEL || size <= stream->peer->max_parcel) &&
                  (body || size == 0));
}

/* The fastest path, for a copied body with no chunks: into the open packet. */
static inline bool append_plain(struct stream *stream, parcel_action action, const void *body,
                                size_t size)
{
    if (!outbox_has_room(stream, wire_plain_size(size)))
        return false;
    wire_write_plain(outbox_append(stream, wire_plain_size(size)), action, body, size);
    return true;
}

/* The next fastest: straight into the link. */
__attribute__((flatten)) static bool inject_plain(struct stream *stream, parcel_action action,
                                                  const void *body, size_t size,
                                                  enum outbox_urgency urgency)
{
    unsigned char *record = outbox_reserve_inject(stream, wire_plain_size(size), urgency);
    if (!record)
        return false;
    wire_write_plain(record, action, body, size);
    return outbox_commit_inject(stream, record, wire_plain_size(size));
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

/* A middling body, on a link that sends by a copy, needs no packet of ours to wait in. */
static bool copy_plain_to_link(struct stream *stream, const parcel_message *message)
{
    _Alignas(
        WIRE_ALIGNMENT) unsigned char start[sizeof(struct wire_header) + sizeof(struct wire_head)];
    size_t size = wire_plain_size(message->body_size);
    if (!is_plain(message) || !takes_plain(stream, message->body, message->body_size) ||
        message->body_size <= stream->link->traits.inject_size ||
        message->body_size > outbox_record_limit(stream) || size > outbox_record_limit(stream) ||
        outbox_would_batch(stream, size, urgency_of(message)))
        return false;
    wire_write_plain_head(start + sizeof(struct wire_header), message->action, message->body_size);
    return outbox_copy_to_link(
        stream, start + sizeof(struct wire_header), sizeof(struct wire_head),
        (struct link_piece){without_const(message->body), message->body_size, NULL}, false);
}

__attribute__((always_inline)) static inline int
post_any(struct lane *lane, const parcel_message *message, parcel_error *error)
{
    struct stream *stream = NULL;
    int status = stream_open(lane, message->to, message->channel, stream_kind_of(message->action),
                             &stream, error);
    if (status < 0)
        return status;
    /* Credit may be waiting in the link. Without it, a caller that only sends would fill the whole
     * backlog while the receiver sat idle. */
    if (outbox_is_held_up(stream)) {
        inbox_poll_and_queue(lane);
        outbox_pump_full_packets(stream);
        if (is_plain(message) && post_plain(stream, message->action, message->body,
                                            message->body_size, urgency_of(message)))
            return 0;
    }
    return one_chunk_post(stream, message, message->action, 0) ||
                   copy_plain_to_link(stream, message)
               ? 0
               : post_on(stream, message, 0, error);
}

__attribute__((noinline)) static int post_slowly(struct lane *lane, const parcel_message *message,
                                                 parcel_error *error)
{
    return post_any(lane, message, error);
}

static inline int check_flags(const parcel_message *message, uint64_t allowed, parcel_error *error)
{
    if (likely(!(message->flags & ~(PARCEL_NOW | PARCEL_GIVE | allowed)) && !message->reserved))
        return 0;
    return fail(error, PARCEL_EINVAL, "the message has unknown flags, or was not zeroed first");
}

/* The fast path for small requests and replies. */
static bool post_tagged(struct stream *stream, const parcel_message *message, parcel_action action,
                        uint64_t call)
{
    if (!is_plain(message) || !takes_plain(stream, message->body, message->body_size))
        return false;
    size_t size = wire_tagged_size(message->body_size);
    bool is_batched = outbox_has_room(stream, size) && urgency_of(message) == OUTBOX_BATCH;
    unsigned char *record = is_batched ? outbox_append(stream, size)
                                       : outbox_reserve_inject(stream, size, urgency_of(message));
    if (!record)
        return false;
    wire_write_tagged(record, action, (struct wire_tags){.call = call}, message->body,
                      message->body_size);
    return is_batched || outbox_commit_inject(stream, record, size);
}

__attribute__((noinline)) static int post_tagged_slowly(struct stream *stream,
                                                        const parcel_message *message,
                                                        parcel_action action, uint64_t call,
                                                        parcel_error *error)
{
    parcel_message copy = *message;
    copy.action = action;
    return post_on(stream, &copy, call, error);
}

static inline bool is_counted(const struct lane *lane, const parcel_message *message)
{
    return message->chunk_count > 0 || lane_counts_or_traces(lane, message->body_size);
}

static inline uint64_t size_of(const parcel_message *message)
{
    uint64_t size = message->body_size;
    for (size_t i = 0; i < message->chunk_count; i++)
        size += message->chunks[i].size;
    return size;
}

__attribute__((noinline)) static void trace_send(struct stream *stream, parcel_action action,
                                                 uint64_t size, uint64_t began)
{
    stream_trace(stream, (struct trace_event){TRACE_SEND, .action = action, .began = began,
                                              .size = size, .ordinal = outbox_parcels(stream) - 1});
}

int post_on_stream(struct stream *stream, const parcel_message *message, parcel_action action,
                   uint64_t call, parcel_error *error)
{
    struct lane *lane = stream->lane;
    uint64_t began = lane_trace_time(lane);
    lane_mark_used(lane);
    int status =
        check_flags(message, stream->kind != STREAM_REPLIES ? PARCEL_FETCH_REPLY : 0, error);
    if (status == 0 && !post_tagged(stream, message, action, call) &&
        !one_chunk_post(stream, message, action, call))
        status = post_tagged_slowly(stream, message, action, call, error);
    lane_count(lane, PARCELS_SENT, status == 0);
    if (status == 0 && is_counted(lane, message)) {
        lane_count_size(lane, size_of(message));
        if (unlikely(began))
            trace_send(stream, action, size_of(message), began);
    }
    return status;
}

static inline struct stream *stream_for(const struct lane *lane, const parcel_message *message)
{
    return stream_find(lane, message->to, message->channel, stream_kind_of(message->action));
}

static inline int post_uncounted(struct lane *lane, const parcel_message *message,
                                 parcel_error *error)
{
    return is_plain(message) && post_plain(stream_for(lane, message), message->action,
                                           message->body, message->body_size, urgency_of(message))
               ? 0
               : post_slowly(lane, message, error);
}

__attribute__((noinline)) static int post_counted(struct lane *lane, const parcel_message *message,
                                                  parcel_error *error)
{
    uint64_t began = lane_trace_time(lane);
    int status =
        is_plain(message) ? post_uncounted(lane, message, error) : post_any(lane, message, error);
    if (status == 0)
        lane_count_size(lane, size_of(message));
    if (status == 0 && unlikely(began))
        trace_send(stream_for(lane, message), message->action, size_of(message), began);
    return status;
}

int post_message(struct context *context, const parcel_message *message, parcel_error *error)
{
    if (check_flags(message, 0, error) < 0)
        return PARCEL_EINVAL;
    struct lane *lane = lane_of_channel(context, message->channel);
    lane_lock(lane);
    lane_mark_used(lane);
    int status = is_counted(lane, message) ? post_counted(lane, message, error)
                                           : post_uncounted(lane, message, error);
    lane_count(lane, PARCELS_SENT, status == 0);
    lane_unlock(lane);
    return status;
}

/* It calls nothing, so its callers need save no register. An open packet is due to leave already,
 * so no sleeper needs waking. */
static inline bool append_few_words(struct lane *lane, struct stream *stream, parcel_action action,
                                    const void *body, size_t size)
{
    if (!is_a_few_words(size) || !takes_plain(stream, body, size) ||
        !append_plain(stream, action, body, size))
        return false;
    lane_count(lane, PARCELS_SENT, 1);
    return true;
}

__attribute__((flatten)) bool post_into_batch(struct context *context,
                                              const parcel_message *message)
{
    struct lane *lane = lane_of_channel(context, message->channel);
    if (message->flags || message->reserved || !is_plain(message) || !lane_lock_if_biased(lane))
        return false;
    bool is_posted = append_few_words(lane, stream_for(lane, message), message->action,
                                      message->body, message->body_size);
    lane_unlock_biased(lane);
    return is_posted;
}

/* Apart, so that the fast path needs no room for a message on its stack. */
__attribute__((noinline)) static int
send_slowly(struct lane *lane, parcel_peer to, parcel_action action, const void *body, size_t size)
{
    return post_counted(
        lane, &(parcel_message){.to = to, .action = action, .body = body, .body_size = size}, NULL);
}

/* `stream` is NULL if there is none yet. */
__attribute__((noinline, flatten)) static int send_and_unlock(struct lane *lane, parcel_peer to,
                                                              parcel_action action,
                                                              const void *body, size_t size,
                                                              struct stream *stream)
{
    lane_mark_used(lane);
    int status = likely(!lane_counts_or_traces(lane, size) &&
                        post_plain(stream, action, body, size, OUTBOX_BATCH))
                     ? 0
                     : send_slowly(lane, to, action, body, size);
    lane_count(lane, PARCELS_SENT, status == 0);
    lane_unlock(lane);
    return status;
}

__attribute__((noinline)) static int lock_and_send(struct lane *lane, parcel_peer to,
                                                   parcel_action action, const void *body,
                                                   size_t size)
{
    lane_lock(lane);
    return send_and_unlock(lane, to, action, body, size,
                           stream_find(lane, to, 0, stream_kind_of(action)));
}

static inline int post_body_for(struct lane *lane, parcel_peer to, parcel_action action,
                                const void *body, size_t size, bool is_of_library)
{
    if (unlikely(!lane_lock_if_biased(lane)))
        return lock_and_send(lane, to, action, body, size);
    struct stream *stream = is_of_library ? stream_find(lane, to, 0, stream_kind_of(action))
                                          : stream_find_first(lane, to);
    if (!append_few_words(lane, stream, action, body, size))
        return send_and_unlock(lane, to, action, body, size, stream);
    lane_unlock_biased(lane);
    return 0;
}

__attribute__((noinline, flatten)) static int post_layers_body(struct context *context,
                                                               parcel_peer to, parcel_action action,
                                                               const void *body, size_t size)
{
    return post_body_for(context->lanes, to, action, body, size, true);
}

__attribute__((flatten)) int post_body(struct context *context, parcel_peer to,
                                       parcel_action action, const void *body, size_t size)
{
    return unlikely(action_is_of_library(action))
               ? post_layers_body(context, to, action, body, size)
               : post_body_for(context->lanes, to, action, body, size, false);
}
