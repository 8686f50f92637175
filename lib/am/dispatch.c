/* Takes parcels out of packets, and delivers them to their handlers. */
#include "am/dispatch.h"

#include "am/answers.h"
#include "am/calls.h"
#include "am/receive.h"
#include "am/withdrawals.h"
#include "reliable/controls.h"
#include "reliable/inbox.h"
#include "reliable/outbox.h"
#include "reliable/stream.h"
#include "transfer/reader.h"
#include <inttypes.h>

/* After this many steps other streams get their turn. */
enum { STEPS_PER_RUN = 4096 };

static struct receive *first_in_queue(struct am_stream *am)
{
    return list_empty(&am->queue) ? NULL : container_of(am->queue.next, struct receive, in_order);
}

/* ---- Delivery ---- */

static void count_handled(struct stream *stream, uint64_t count)
{
    stream->am->handled += count;
    lane_count(stream->lane, PARCELS_HANDLED, count);
}

/* For a parcel that nobody wants. It uses up the reserved control messages, and leaves the chunks
 * unread. */
static void return_unhandled(parcel *p, struct wire_tags tags)
{
    struct stream *stream = p->stream;
    stream->am->handled++;
    if (stream->kind == STREAM_REPLIES) {
        answers_ack(stream, tags.send);
        lane_count(stream->lane, LATE_REPLIES, 1);
        return;
    }
    if (p->call)
        controls_release(stream);
    p->call = 0;
    controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_NO_ACTION,
                                                .a = tags.send,
                                                .b = p->action,
                                                .c = tags.call});
    stream->am->returned++;
    if (atomic_exchange(&stream->lane->context->am->last_unhandled, p->action + UINT64_C(1)) !=
        p->action + UINT64_C(1))
        log_line(&stream->lane->context->log, LOG_LEVEL_WARN,
                 "peer %" PRIu64 " sent a parcel for action %" PRIu32 ", which has no handler",
                 p->source, p->action);
    lane_count(stream->lane, PARCELS_NO_ACTION, 1);
}

__attribute__((noinline)) static void trace_handler(struct stream *stream, const parcel *p,
                                                    uint64_t began)
{
    stream_trace(stream, (struct trace_event){TRACE_HANDLER, .action = p->action, .began = began,
                                              .ordinal = stream->am->handled});
}

static void handle(struct stream *stream, const struct action *action, parcel *p,
                   struct wire_tags tags)
{
    uint64_t began = lane_trace_time(stream->lane);
    if (stream->kind == STREAM_REPLIES) {
        calls_deliver(stream, tags.call, p);
    } else {
        lane_leave_for_callback(stream->lane);
        action->handler(p, action->arg);
        lane_return_from_callback(stream->lane);
    }
    if (unlikely(began))
        trace_handler(stream, p, began);
    count_handled(stream, 1);
}

static struct parcel parcel_from(struct stream *stream)
{
    return (struct parcel){
        .source = stream->peer->id, .channel = stream->channel, .stream = stream};
}

static inline void pay_for(struct stream *stream, uint64_t records)
{
    uint32_t *paid = &stream->am->packet->record_count;
    if (unlikely(records > *paid))
        stream_reject(stream, "more parcels than it paid credit for");
    *paid -= (uint32_t)records;
    stream->am->taken += records;
}

/* The fast path: runs the packet's plain records with the lock left once. False if
 * there are none. */
static bool handle_plain_run(struct stream *stream)
{
    const struct actions *actions = stream->am->actions;
    struct wire_cursor records = stream->am->records;
    struct wire_head head;
    struct action action;
    if (!wire_peek_plain(&records, &head) || !actions_find(actions, head.action, &action) ||
        unlikely(lane_is_traced(stream->lane)))
        return false;
    struct parcel p = parcel_from(stream);
    struct host *host = stream->lane->context->host;
    uint64_t count = 0;
    lane_leave_for_callback(stream->lane);
    do {
        p.action = head.action;
        p.body_size = head.shape;
        const unsigned char *first = records.at;
        size_t stride = round_up(sizeof head + head.shape, WIRE_ALIGNMENT);
        do {
            p.body = records.at + sizeof head;
            action.handler(&p, action.arg);
            host_tell_waiters(host);
        } while (action_is_current(&action) && wire_skip_to_twin(&records, head, stride));
        count += 1 + (records.at == first ? 0 : (uint32_t)(records.at - first) / (uint32_t)stride);
        wire_skip(&records, head.shape);
    } while (wire_peek_plain(&records, &head) &&
             ((head.action == p.action && action_is_current(&action)) ||
              actions_find(actions, head.action, &action)));
    lane_return_from_callback(stream->lane);
    stream->am->records = records;
    count_handled(stream, count);
    pay_for(stream, count);
    return true;
}

static void handle_from_packet(parcel *p, const struct action *action, struct wire_tags tags)
{
    handle(p->stream, action, p, tags);
    answers_end_call(p);
    if (p->kept_copy)
        receive_drop(container_of(p->kept_copy, struct receive, parcel));
}

/* The fast path for a small request or reply. False if the next record is no such one. */
static bool handle_call(struct stream *stream)
{
    struct wire_record record;
    bool is_request = stream->kind != STREAM_REPLIES;
    struct action action;
    if (!wire_peek_call(&stream->am->records, &record) ||
        !answers_find_action(stream, record.action, record.tags.call, &action) ||
        (is_request && !controls_reserve(stream)))
        return false;
    struct parcel p = parcel_from(stream);
    p.call = is_request ? record.tags.call : 0;
    p.action = record.action;
    p.body = record.bytes;
    p.body_size = record.size;
    wire_skip(&stream->am->records, sizeof record.tags + record.size);
    pay_for(stream, 1);
    handle_from_packet(&p, &action, record.tags);
    return true;
}

/* The fast path for a body and one chunk, unless the chunk has to be read before the handler. */
static bool handle_one_chunk(struct stream *stream)
{
    struct wire_record record;
    struct wire_one_chunk one;
    struct action action;
    if (!wire_peek_one_chunk(&stream->am->records, &record, &one) ||
        stream->am->withdrawn.count > 0 ||
        wire_iov_size(one.chunk) > stream->am->max_parcel - one.body_size ||
        !answers_find_action(stream, record.action, record.tags.call, &action))
        return false;
    bool is_eager = wire_iov_is_eager(one.chunk);
    struct parcel p = parcel_from(stream);
    if (!(is_eager || action.on_body) || !answers_reserve(&p, record.tags))
        return false;
    struct pieces pieces = {
        {record.bytes, record.size, 1, true}, record.bytes, record.tags.send, .owes_ack = true};
    parcel_chunk chunk = {.data = action.on_body ? NULL
                                                 : without_const(record.bytes + one.chunk.address),
                          .size = wire_iov_size(one.chunk)};
    p.action = record.action;
    p.body = record.bytes + sizeof one;
    p.body_size = one.body_size;
    p.chunks = &chunk;
    p.chunk_count = 1;
    p.pieces = &pieces;
    wire_skip(&stream->am->records, sizeof record.tags + record.size);
    pay_for(stream, 1);
    if (is_eager)
        answers_finish_with(stream, &pieces);
    handle_from_packet(&p, &action, record.tags);
    answers_finish_with(stream, &pieces);
    return true;
}

/* Nothing may be ahead of the next record. Only the slow path checks max_parcel, which is seldom
 * less than a packet. */
static inline bool handle_quickly(struct stream *stream)
{
    const struct wire_cursor *records = &stream->am->records;
    return (size_t)(records->end - records->at) <= stream->am->max_parcel &&
           ((stream->kind != STREAM_REPLIES && handle_plain_run(stream)) || handle_call(stream) ||
            handle_one_chunk(stream));
}

/* The ack goes before the handler runs, so that it can travel with what the handler
 * sends. */
static void handle_in_place(parcel *p, const struct wire_record *record)
{
    struct action action;
    p->action = record->action;
    p->body = record->bytes;
    p->body_size = record->size;
    if (!answers_find_action(p->stream, record->action, record->tags.call, &action)) {
        return_unhandled(p, record->tags);
        return;
    }
    answers_ack(p->stream, record->tags.send);
    handle_from_packet(p, &action, record->tags);
}

static void dequeue(struct receive *receive)
{
    list_remove(&receive->in_order);
    list_remove(&receive->in_waiting);
    receive->parcel.stream->am->read_ahead -= receive->reservation.size;
}

static void deliver(struct stream *stream, struct receive *receive)
{
    struct action action;
    bool suits = answers_find_action(stream, receive->parcel.action, receive->tags.call, &action) &&
                 receive->state == RECEIVE_READY &&
                 (receive->parcel.chunk_count == 0 || action.on_body == receive->on_body);
    dequeue(receive);
    receive->state = RECEIVE_DELIVERED;
    if (unlikely(receive->pieces.is_withdrawn)) {
        stream->am->handled++;
        if (stream->kind == STREAM_REPLIES)
            calls_refused(stream, receive->tags.call, PARCEL_ENOREPLY);
    } else if (suits) {
        if (!receive->on_body || receive->remainder.chunks == 0)
            answers_finish_with(stream, &receive->pieces);
        reader_pump(stream); /* the next parcels are read while this one is handled */
        handle(stream, &action, &receive->parcel, receive->tags);
    } else {
        receive->pieces.owes_ack = false;
        return_unhandled(&receive->parcel, receive->tags);
    }
    receive_drop(receive);
}

/* ---- The loop ---- */

/* Memory goes to receives strictly in order, or a later one could starve the one it waits for. */
static void advance_waiting(struct stream *stream)
{
    struct am_stream *am = stream->am;
    while (!list_empty(&am->waiting)) {
        struct receive *receive = container_of(am->waiting.next, struct receive, in_waiting);
        if (receive->state == RECEIVE_WANTS_MEMORY) {
            /* An earlier parcel's handler may yet add the action, so only the first
             * is sent back. */
            struct action action;
            bool is_wanted =
                answers_find_action(stream, receive->parcel.action, receive->tags.call, &action);
            if (!is_wanted && receive != first_in_queue(am))
                return;
            if (!is_wanted) {
                deliver(stream, receive);
                continue;
            }
            receive->on_body = action.on_body;
        }
        enum receive_result result = receive_advance(receive);
        if (result == RECEIVE_SHORT)
            stream_lacks(stream, SHORT_OF_MEMORY);
        if (result != RECEIVE_OK)
            return;
        list_remove(&receive->in_waiting);
    }
}

/* Its sender has counted it as a parcel, and so flush and drain wait for it, in its turn. */
static bool skip_record(struct stream *stream, struct wire_cursor after)
{
    stream->am->records = after;
    stream->am->handled++;
    pay_for(stream, 1);
    return true;
}

/* Returns false if the record has to stay where it is. */
static bool take_record(struct stream *stream)
{
    struct am_stream *am = stream->am;
    bool is_next = list_empty(&am->queue);
    if (likely(is_next && handle_quickly(stream)))
        return true;
    struct wire_cursor after = am->records;
    struct wire_record record;
    const char *flaw = wire_parse_record(&after, stream->am->max_parcel, &record);
    if (flaw) {
        stream_reject(stream, flaw);
        return false;
    }
    if (record.flags & WIRE_OPTIONAL) /* of a later release */
        return is_next && skip_record(stream, after);
    struct receive *receive = NULL;
    struct parcel p = parcel_from(stream);
    bool in_place = is_next && !(record.flags & WIRE_IOV_LIST) && am->withdrawn.count == 0;
    if (in_place ? !answers_reserve(&p, record.tags)
                 : receive_create(stream, &record, is_next, &receive) != RECEIVE_OK) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return false;
    }
    am->records = after;
    pay_for(stream, 1);
    if (in_place) {
        handle_in_place(&p, &record);
        return true;
    }
    list_append(&am->queue, &receive->in_order);
    withdrawals_check(receive);
    if (receive->state != RECEIVE_READY)
        list_append(&am->waiting, &receive->in_waiting);
    else if (is_next)
        deliver(stream, receive);
    return true;
}

static void begin_packet(struct am_stream *am, struct link_packet *packet)
{
    am->packet = packet;
    packet->borrowers = 1;
    am->records = inbox_records_of(packet);
}

static void finish_packet(struct stream *stream)
{
    inbox_finish(stream, stream->am->packet);
    stream->am->packet = NULL;
}

static bool step(struct stream *stream)
{
    struct am_stream *am = stream->am;
    if (unlikely(!list_empty(&am->queue))) {
        advance_waiting(stream);
        struct receive *first = first_in_queue(am);
        if (first && first->state == RECEIVE_READY) {
            deliver(stream, first);
            return true;
        }
    }
    if (!am->packet && !inbox_is_empty(stream))
        begin_packet(am, inbox_next(stream));
    if (!am->packet || !take_record(stream))
        return false;
    if (am->records.at == am->records.end)
        finish_packet(stream);
    return true;
}

__attribute__((noinline)) static void run_to_the_end(struct stream *stream)
{
    int steps = 0;
    while (peer_lives(stream->peer) && step(stream) && ++steps < STEPS_PER_RUN)
        continue;
    if (steps == STEPS_PER_RUN)
        stream_schedule_receive(stream);
}

static bool has_more(const struct stream *stream)
{
    return stream->am->packet || !list_empty(&stream->am->queue) || !inbox_is_empty(stream);
}

bool dispatch_is_idle(const struct stream *stream)
{
    return stream->am->state == DISPATCH_IDLE && !has_more(stream) && peer_lives(stream->peer);
}

void dispatch_run(struct stream *stream, struct link_packet *lone)
{
    struct am_stream *am = stream->am;
    if (am->state != DISPATCH_IDLE)
        return;
    am->state = DISPATCH_RUNNING;
    if (lone) {
        begin_packet(am, lone);
        if (handle_quickly(stream) && am->records.at == am->records.end)
            finish_packet(stream);
    }
    if (has_more(stream))
        run_to_the_end(stream);
    am->state = DISPATCH_IDLE;
    if (unlikely(stream_is_torn_down(stream)))
        dispatch_abandon(stream);
}

void dispatch_offer_memory(struct lane *lane)
{
    receives_offer_memory(lane);
    while (lane->context->am->takes_collectives && !list_empty(&lane->am->paused)) {
        struct am_stream *am = container_of(list_pop(&lane->am->paused), struct am_stream, in_lane);
        am->state = DISPATCH_IDLE;
        stream_schedule_receive(am->stream);
    }
}

void dispatch_return_packets(struct lane *lane)
{
    receives_copy_borrowed(lane);
}

void dispatch_abandon(struct stream *stream)
{
    struct am_stream *am = stream->am;
    list_remove(&am->in_lane);
    if (am->state == DISPATCH_RUNNING)
        return; /* that thread will be back here */
    if (am->packet)
        finish_packet(stream);
    for (struct receive *receive; (receive = first_in_queue(am)) != NULL;) {
        dequeue(receive);
        receive_drop(receive);
    }
}
