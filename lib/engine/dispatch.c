/* Takes parcels out of packets, and delivers them to their handlers. */
#include "engine/dispatch.h"

#include "engine/receive.h"
#include "engine/stream.h"

/* After this many steps other streams get their turn. */
enum { STEPS_PER_RUN = 4096 };

void receiver_init(struct receiver *receiver)
{
    list_init(&receiver->queue);
    list_init(&receiver->waiting);
    list_init(&receiver->in_lane);
}

static struct receive *first_in_queue(struct receiver *receiver)
{
    return list_empty(&receiver->queue)
               ? NULL
               : container_of(receiver->queue.next, struct receive, in_order);
}

/* ---- The receive budget ---- */

bool receiver_reserve_budget(struct stream *stream, size_t size, struct reservation *reservation)
{
    struct receiver *receiver = &stream->receiver;
    struct lane *lane = stream->lane;
    struct budget *budget = &lane->receive_budget;
    if (size == 0)
        return true;
    if (receiver->read_ahead >= stream->endpoint->link->traits.read_ahead)
        return false; /* a delivery will bring us back */
    if (stream->kind == STREAM_REPLIES) {
        *reservation = (struct reservation){
            .size = size}; /* the caller asked for it, so it waits for no budget */
    } else if (!budget_reserve(budget, &receiver->quota,
                               budget_check(budget, &receiver->quota, size, SIZE_MAX), size,
                               reservation)) {
        lane_count(lane, STALLS_MEMORY, !list_linked(&receiver->in_lane));
        list_append_once(&lane->want_memory, &receiver->in_lane);
        return false;
    }
    receiver->read_ahead += size;
    lane_count(lane, HELD_BYTES, size);
    return true;
}

void receiver_offer_memory(struct lane *lane)
{
    while (!list_empty(&lane->want_memory))
        stream_schedule_receive(
            container_of(list_pop(&lane->want_memory), struct stream, receiver.in_lane));
}

void receiver_release_budget(struct stream *stream, struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    bool was_oversize = reservation->oversize;
    if (reservation->size == 0)
        return;
    lane_discount(lane, HELD_BYTES, reservation->size);
    if (stream->kind == STREAM_REPLIES) {
        reservation->size = 0;
        return;
    }
    budget_release(&lane->receive_budget, &stream->receiver.quota, reservation);
    if (was_oversize)
        lanes_defer(lane->engine, DEFERRED_OFFER_MEMORY);
    else
        receiver_offer_memory(lane);
}

/* ---- Delivery ---- */

void receiver_answer(struct stream *stream, uint64_t send)
{
    if (send)
        outbox_send_control(stream, (struct wire_control){.kind = WIRE_CONTROL_ACK, .a = send});
    else
        outbox_release_control(stream);
}

static void count_handled(struct stream *stream, uint64_t count)
{
    stream->receiver.handled += count;
    lane_count(stream->lane, PARCELS_HANDLED, count);
}

const struct action *receiver_action_for(const struct stream *stream, parcel_action action,
                                         uint64_t call)
{
    return stream->kind == STREAM_REPLIES ? calls_expected(stream, call)
                                          : actions_find(&stream->lane->engine->actions, action);
}

bool receiver_reserve_controls(parcel *p, struct wire_tags tags)
{
    bool is_call = tags.call && p->stream->kind == STREAM_PARCELS;
    if (!outbox_reserve_control(p->stream))
        return false;
    if (is_call && !outbox_reserve_control(p->stream)) {
        outbox_release_control(p->stream);
        return false;
    }
    p->call = is_call ? tags.call : 0;
    return true;
}

void receiver_end_call(parcel *p)
{
    if (p->call)
        outbox_send_control(p->stream,
                            (struct wire_control){.kind = WIRE_CONTROL_NO_REPLY, .c = p->call});
    p->call = 0;
}

/* For a parcel that nobody wants. It uses up the reserved control messages, and leaves the chunks
 * unread. */
static void return_unhandled(parcel *p, struct wire_tags tags)
{
    struct stream *stream = p->stream;
    stream->receiver.handled++;
    if (stream->kind == STREAM_REPLIES) {
        receiver_answer(stream, tags.send);
        lane_count(stream->lane, LATE_REPLIES, 1);
        return;
    }
    if (p->call)
        outbox_release_control(stream);
    p->call = 0;
    outbox_send_control(stream, (struct wire_control){.kind = WIRE_CONTROL_NO_ACTION,
                                                      .a = tags.send,
                                                      .b = p->action,
                                                      .c = tags.call});
    stream->receiver.unknown++;
    lane_count(stream->lane, PARCELS_NO_ACTION, 1);
}

static void handle(struct stream *stream, const struct action *action, parcel *p,
                   struct wire_tags tags)
{
    if (stream->kind == STREAM_REPLIES) {
        calls_deliver(stream, tags.call, p);
    } else {
        lane_leave_for_callback(stream->lane);
        action->handler(p, action->arg);
        lane_return_from_callback(stream->lane);
    }
    count_handled(stream, 1);
}

static struct parcel parcel_from(struct stream *stream)
{
    return (struct parcel){
        .source = stream->peer->id, .channel = stream->channel, .stream = stream};
}

static inline void pay_for(struct stream *stream, uint64_t records)
{
    uint32_t *paid = &stream->receiver.packet->record_count;
    if (unlikely(records > *paid))
        stream_reject(stream, "more parcels than it paid credit for");
    *paid -= (uint32_t)records;
}

/* The fast path: runs the packet's plain records with the lock left once. False if
 * there are none. */
static bool handle_plain_run(struct stream *stream)
{
    const struct actions *actions = &stream->lane->engine->actions;
    struct wire_cursor records = stream->receiver.records;
    struct wire_head head;
    const struct action *action =
        wire_peek_plain(&records, &head) ? actions_find(actions, head.action) : NULL;
    if (!action)
        return false;
    struct parcel p = parcel_from(stream);
    uint64_t count = 0;
    lane_leave_for_callback(stream->lane);
    do {
        p.action = head.action;
        p.body_size = head.shape;
        do {
            p.body = records.at + sizeof head;
            action->handler(&p, action->arg);
            count++;
        } while (action_is_active(action) && wire_skip_to_twin(&records, head));
        wire_skip(&records, head.shape);
    } while (wire_peek_plain(&records, &head) &&
             (action = actions_find_again(actions, action, head.action)) != NULL);
    lane_return_from_callback(stream->lane);
    stream->receiver.records = records;
    count_handled(stream, count);
    pay_for(stream, count);
    return true;
}

static void handle_from_packet(parcel *p, const struct action *action,
                               const struct wire_record *record)
{
    p->action = record->action;
    p->body = record->bytes;
    p->body_size = record->size;
    handle(p->stream, action, p, record->tags);
    receiver_end_call(p);
    if (p->heir)
        receive_drop(container_of(p->heir, struct receive, parcel));
}

/* The fast path for a small request or reply. False if the next record is no such one. */
static bool handle_call(struct stream *stream)
{
    struct wire_record record;
    bool is_request = stream->kind == STREAM_PARCELS;
    const struct action *action = wire_peek_call(&stream->receiver.records, &record)
                                      ? receiver_action_for(stream, record.action, record.tags.call)
                                      : NULL;
    if (!action || (is_request && !outbox_reserve_control(stream)))
        return false;
    struct parcel p = parcel_from(stream);
    p.call = is_request ? record.tags.call : 0;
    handle_from_packet(&p, action, &record);
    wire_skip(&stream->receiver.records, sizeof record.tags + record.size);
    pay_for(stream, 1);
    return true;
}

/* Nothing may be ahead of the next record. Only the slow path checks max_parcel, which is seldom
 * less than a packet. */
static inline bool handle_quickly(struct stream *stream)
{
    const struct wire_cursor *records = &stream->receiver.records;
    return (size_t)(records->end - records->at) <= stream->lane->engine->options.max_parcel &&
           ((stream->kind == STREAM_PARCELS && handle_plain_run(stream)) || handle_call(stream));
}

/* The control message goes before the handler runs, so that it can ride with what the handler
 * sends. */
static void handle_in_place(parcel *p, const struct wire_record *record)
{
    const struct action *action = receiver_action_for(p->stream, record->action, record->tags.call);
    if (!action) {
        p->action = record->action;
        return_unhandled(p, record->tags);
        return;
    }
    receiver_answer(p->stream, record->tags.send);
    handle_from_packet(p, action, record);
}

static void dequeue(struct receive *receive)
{
    list_remove(&receive->in_order);
    list_remove(&receive->in_waiting);
    receive->parcel.stream->receiver.read_ahead -= receive->reservation.size;
}

static void deliver(struct stream *stream, struct receive *receive)
{
    const struct action *action =
        receiver_action_for(stream, receive->parcel.action, receive->tags.call);
    bool suits = action && receive->state == RECEIVE_READY &&
                 (receive->parcel.chunk_count == 0 || action->two_phase == receive->two_phase);
    dequeue(receive);
    receive->state = RECEIVE_DELIVERED;
    if (suits) {
        if (!receive->two_phase || receive->remainder.chunks == 0)
            receive_answer(receive);
        reader_pump(stream); /* the next parcels are read while this one is handled */
        handle(stream, action, &receive->parcel, receive->tags);
    } else {
        receive->owes_ack = false;
        return_unhandled(&receive->parcel, receive->tags);
    }
    receive_drop(receive);
}

/* ---- The loop ---- */

void receiver_resume(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    if (receive->state != RECEIVE_READY)
        list_prepend(&stream->receiver.waiting, &receive->in_waiting);
    stream_schedule_receive(stream);
}

/* Memory goes to receives strictly in order, or a later one could starve the one it waits for. */
static void advance_waiting(struct stream *stream)
{
    struct receiver *receiver = &stream->receiver;
    while (!list_empty(&receiver->waiting)) {
        struct receive *receive = container_of(receiver->waiting.next, struct receive, in_waiting);
        if (receive->state == RECEIVE_WANTS_MEMORY) {
            /* An earlier parcel's handler may yet add the action, so only the first
             * is sent back. */
            const struct action *action =
                receiver_action_for(stream, receive->parcel.action, receive->tags.call);
            if (!action && receive != first_in_queue(receiver))
                return;
            if (!action) {
                deliver(stream, receive);
                continue;
            }
            receive->two_phase = action->two_phase;
        }
        enum receive_result result = receive_advance(receive);
        if (result == RECEIVE_SHORT)
            stream_lacks(stream, SHORT_OF_MEMORY);
        if (result != RECEIVE_OK)
            return;
        list_remove(&receive->in_waiting);
    }
}

/* Returns false if the record has to stay where it is. */
static bool take_record(struct stream *stream)
{
    struct receiver *receiver = &stream->receiver;
    bool is_next = list_empty(&receiver->queue);
    if (likely(is_next && handle_quickly(stream)))
        return true;
    struct wire_cursor after = receiver->records;
    struct wire_record record;
    const char *flaw = wire_parse_record(&after, stream->lane->engine->options.max_parcel, &record);
    if (flaw) {
        stream_reject(stream, flaw);
        return false;
    }
    struct receive *receive = NULL;
    struct parcel p = parcel_from(stream);
    bool in_place = is_next && !(record.flags & WIRE_IOV_LIST);
    if (in_place ? !receiver_reserve_controls(&p, record.tags)
                 : receive_create(stream, &record, is_next, &receive) != RECEIVE_OK) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return false;
    }
    receiver->records = after;
    pay_for(stream, 1);
    if (in_place) {
        handle_in_place(&p, &record);
        return true;
    }
    list_append(&receiver->queue, &receive->in_order);
    if (receive->state != RECEIVE_READY)
        list_append(&receiver->waiting, &receive->in_waiting);
    else if (is_next)
        deliver(stream, receive);
    return true;
}

static void finish_packet(struct stream *stream)
{
    inbox_finish(stream, stream->receiver.packet);
    stream->receiver.packet = NULL;
}

static bool step(struct stream *stream)
{
    struct receiver *receiver = &stream->receiver;
    if (unlikely(!list_empty(&receiver->queue))) {
        advance_waiting(stream);
        struct receive *first = first_in_queue(receiver);
        if (first && first->state == RECEIVE_READY) {
            deliver(stream, first);
            return true;
        }
    }
    if (!receiver->packet)
        receiver->packet = inbox_next(stream, &receiver->records);
    if (!receiver->packet || !take_record(stream))
        return false;
    if (receiver->records.at == receiver->records.end)
        finish_packet(stream);
    return true;
}

static void begin_run(struct stream *stream)
{
    stream->receiver.running = true;
    stream_hold(stream);
}

/* It drops the run's hold. */
static void tidy_up(struct stream *stream)
{
    inbox_return_buffers(stream);
    flush_report(stream);
    credit_review(stream);
    stream_drop(stream);
}

__attribute__((noinline)) static void run_to_the_end(struct stream *stream)
{
    int steps = 0;
    while (peer_lives(stream->peer) && step(stream) && ++steps < STEPS_PER_RUN)
        continue;
    stream->receiver.running = false;
    if (steps == STEPS_PER_RUN)
        stream_schedule_receive(stream);
    if (unlikely(stream->is_torn_down))
        receiver_abandon(stream);
    tidy_up(stream);
}

void receiver_run(struct stream *stream)
{
    if (stream->receiver.running) {
        stream_hold(stream);
        tidy_up(stream);
        return;
    }
    begin_run(stream);
    run_to_the_end(stream);
}

bool receiver_is_idle(const struct stream *stream)
{
    const struct receiver *receiver = &stream->receiver;
    return !receiver->running && !receiver->packet && list_empty(&receiver->queue) &&
           list_empty(&stream->inbox.ready) && peer_lives(stream->peer);
}

void receiver_run_with(struct stream *stream, struct link_packet *packet)
{
    struct receiver *receiver = &stream->receiver;
    begin_run(stream);
    receiver->packet = packet;
    receiver->records = inbox_records_of(packet);
    if (handle_quickly(stream) && receiver->records.at == receiver->records.end)
        finish_packet(stream);
    run_to_the_end(stream);
}

void receiver_abandon(struct stream *stream)
{
    struct receiver *receiver = &stream->receiver;
    list_remove(&receiver->in_lane);
    if (receiver->running)
        return; /* that thread will be back here */
    if (receiver->packet)
        finish_packet(stream);
    for (struct receive *receive; (receive = first_in_queue(receiver)) != NULL;) {
        dequeue(receive);
        receive_drop(receive);
    }
}
