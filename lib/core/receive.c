/* Takes packets in, and runs their parcels' handlers: for each stream one at a time, in order, on
 * whichever thread gets there first.
 *
 * A parcel is handled where the link put it, while nothing is ahead of it. Behind one that has to
 * be read, parcels queue (parcel.c), and the reads of those that follow start early. */
#include "core/receive.h"

#include <inttypes.h>

/* Beyond this a stream's packets wait unread, and so hold credit even where its parcels do not. */
enum { MOST_QUEUED = 4096 };
enum { EVENTS_PER_PASS = 32 };
/* A record this large takes longer to reach our cache than its ack does to write. */
#define WORTH_AN_EARLY_ACK (2 * KIB)

static inline void count_taken(struct stream *stream, uint32_t records)
{
    struct inbox *inbox = &stream->inbox;
    if (unlikely(records > inbox->packet->record_count))
        stream_reject(stream, "more parcels than it paid credit for");
    inbox->packet->record_count -= records;
    inbox->taken += records;
}

static inline void count_handled(struct stream *stream, uint32_t parcels)
{
    stream->inbox.handled += parcels;
    stream->lane->counters.of[PARCELS_HANDLED] += parcels;
}

static IN_LINE void begin_parcel(struct stream *stream, parcel *p)
{
    p->source = stream->peer->id;
    p->channel = stream->channel;
    p->stream = stream;
    p->lane = stream->lane;
    memset(&p->chunks, 0, offsetof(parcel, ordinal) - offsetof(parcel, chunks));
}

static IN_LINE void end_parcel(parcel *p)
{
    if (unlikely(p->is_lasting || p->owes_ack || p->owes_reply || p->record.chunk_count > 1))
        parcel_drop(p);
    else
        parcel_recycle(p);
}

/* ---- Bare bodies ---- */

static inline bool is_plain_next(const struct inbox *inbox, const struct wire_cursor *records,
                                 struct wire_head *head)
{
    return wire_peek_plain(records, head) && head->shape <= inbox->max_parcel;
}

/* Runs those that come next in the packet, with the lock left once. False if there are none. Such a
 * parcel owes its sender nothing, so parcel_keep can take a copy of it. */
static IN_LINE bool handle_plain_run(struct stream *stream)
{
    struct inbox *inbox = &stream->inbox;
    struct wire_head head;
    struct action action;
    parcel p;
    uint32_t count = 0;
    if (!is_plain_next(inbox, &inbox->records, &head) ||
        !actions_find(inbox->plain_actions, head.action, &action))
        return false;
    begin_parcel(stream, &p);
    p.record.flags = p.record.chunk_count = 0;
    lane_leave_for_callback(p.lane);
    do {
        struct host *host = p.lane->host;
        size_t stride = wire_record_size(head.shape);
        const unsigned char *at = inbox->records.at;
        const unsigned char *last = inbox->records.end - stride;
        p.record.action = head.action;
        p.record.body_size = head.shape;
        do { /* for as long as they are alike */
            p.record.body = at + sizeof head;
            action.handler(&p, action.arg);
            host_tell_waiters(host);
            at += stride;
            count++;
        } while (at <= last && memcmp(at, &head, sizeof head) == 0 && action_is_current(&action));
        inbox->records.at = at;
    } while (is_plain_next(inbox, &inbox->records, &head) &&
             actions_find(inbox->plain_actions, head.action, &action));
    lane_return_from_callback(p.lane);
    count_taken(stream, count);
    count_handled(stream, count);
    return true;
}

/* ---- Any parcel ---- */

/* False if it has no handler, or is a reply that nobody wants. */
static IN_LINE bool find_action(const struct stream *stream, const struct wire_record *record,
                                struct action *action)
{
    if (stream->kind != STREAM_REPLIES)
        return actions_find(&stream->lane->context->actions, record->action, action);
    struct call *call = call_find(stream, record->call);
    *action = (struct action){call_deliver, call, .on_body = call && call->fetches_reply};
    return call != NULL;
}

/* The ack of a large parcel that came alone leaves while its bytes are still crossing. Any other
 * waits for the end of the pass, or for what the handler sends. */
static IN_LINE void count_ack(struct stream *stream, const parcel *p, bool is_alone)
{
    if (!(p->record.flags & WIRE_COUNTED))
        return;
    stream->outbox.acks_due++;
    if (is_alone && p->record.size >= WORTH_AN_EARLY_ACK &&
        !stream->link->traits.has_costly_packets)
        outbox_post_answers(stream);
    else
        stream_schedule_transmit(stream);
}

static IN_LINE void handle(struct stream *stream, parcel *p, const struct action *action,
                           bool is_alone)
{
    struct lane *lane = stream->lane;
    uint64_t began = lane_trace_time(lane);
    struct call *call = stream->kind == STREAM_REPLIES ? action->arg : NULL;
    p->state = RECEIVE_DELIVERED;
    count_ack(stream, p, is_alone);
    if (p->owes_ack)
        parcel_ack_if_due(p, stream);
    if (call)
        call_strike_off(call);
    lane_leave_for_callback(lane);
    action->handler(p, action->arg);
    lane_return_from_callback(lane);
    if (call)
        op_retire(&call->op);
    if (unlikely(began))
        stream_trace(stream, (struct trace_event){TRACE_HANDLER, .action = p->record.action,
                                                  .began = began, .ordinal = p->ordinal});
    count_handled(stream, 1);
}

/* For a parcel that nobody wants. Its chunks stay unread. False if memory is short. */
static bool refuse(struct stream *stream, parcel *p)
{
    struct lane *lane = stream->lane;
    if (stream->kind == STREAM_REPLIES) {
        count_ack(stream, p, false);
        lane->counters.of[LATE_REPLIES]++;
        return true;
    }
    if (!controls_reserve(stream, 1))
        return stream_lacks(stream, SHORT_OF_MEMORY);
    controls_send(stream, (struct wire_control){WIRE_CONTROL_NO_ACTION, .a = p->ordinal,
                                                .b = p->record.action, .c = p->record.call});
    controls_release(stream, (size_t)p->owes_ack + p->owes_reply);
    p->owes_ack = p->owes_reply = false;
    stream->inbox.returned++;
    lane->counters.of[PARCELS_NO_ACTION]++;
    if (atomic_exchange(&lane->context->last_unhandled, p->record.action + UINT64_C(1)) !=
        p->record.action + UINT64_C(1))
        log_line(&lane->context->log, LOG_LEVEL_WARN,
                 "peer %" PRIu64 " sent a parcel for action %" PRIu32 ", which has no handler",
                 p->source, p->record.action);
    return true;
}

static void dequeue(struct stream *stream, parcel *p)
{
    list_remove(&p->in_order);
    list_remove(&p->in_waiting);
    stream->inbox.read_ahead -= p->reservation.size;
}

static parcel *first_in_queue(const struct inbox *inbox)
{
    return list_empty(&inbox->queue) ? NULL : container_of(inbox->queue.next, parcel, in_order);
}

/* For the first in the queue. False if it has to stay there. */
OUT_OF_LINE static bool deliver(struct stream *stream, parcel *p)
{
    struct action action;
    bool suits = !p->is_withdrawn && find_action(stream, &p->record, &action) &&
                 p->state == RECEIVE_READY &&
                 (p->record.chunk_count == 0 || action.on_body == p->on_body);
    if (suits ? p->owes_reply && backlog_holds_up_calls(stream)
              : !p->is_withdrawn && !refuse(stream, p))
        return false;
    dequeue(stream, p);
    if (suits) {
        reader_pump(stream); /* the next parcels are read while this one is handled */
        handle(stream, p, &action, false);
    } else {
        stream->inbox.handled++;
        if (p->is_withdrawn && stream->kind == STREAM_REPLIES)
            call_refuse(stream, p->record.call, PARCEL_ENOREPLY);
    }
    parcel_drop(p);
    return true;
}

/* Memory goes to parcels strictly in order, or a later one could starve the one that it waits for.
 */
OUT_OF_LINE static void advance_waiting(struct stream *stream)
{
    struct inbox *inbox = &stream->inbox;
    while (!list_empty(&inbox->waiting)) {
        parcel *p = container_of(inbox->waiting.next, parcel, in_waiting);
        struct action action;
        if (p->state == RECEIVE_WANTS_MEMORY) {
            /* An earlier parcel's handler may yet add the action, so only the first is sent back.
             */
            if (!find_action(stream, &p->record, &action)) {
                if (p != first_in_queue(inbox) || !deliver(stream, p))
                    return;
                continue;
            }
            p->on_body = action.on_body;
        }
        if (!parcel_advance(p))
            return;
        list_remove(&p->in_waiting);
    }
}

OUT_OF_LINE static bool enqueue(struct stream *stream, parcel *p, bool is_ready)
{
    p->state = is_ready ? RECEIVE_READY : RECEIVE_WANTS_MEMORY;
    if (!parcel_make_lasting(p, false))
        return false;
    list_append(&stream->inbox.queue, &p->in_order);
    withdraw_if_asked(p);
    if (p->state != RECEIVE_READY)
        list_append(&stream->inbox.waiting, &p->in_waiting);
    return true;
}

/* With no flaw, memory is short. */
OUT_OF_LINE static bool leave_record(struct stream *stream, parcel *p, const char *flaw)
{
    if (p->chunks != &p->only_chunk)
        cache_give(&stream->lane->cache, p->chunks);
    cache_give(&stream->lane->cache, p);
    return flaw ? stream_reject(stream, flaw) : stream_lacks(stream, SHORT_OF_MEMORY);
}

/* Returns false if the record has to stay where it is. */
OUT_OF_LINE static bool take_record(struct stream *stream)
{
    struct inbox *inbox = &stream->inbox;
    struct wire_cursor after = inbox->records;
    struct action action = {0};
    parcel *p = cache_take(&stream->lane->cache, sizeof *p);
    if (unlikely(!p))
        return stream_lacks(stream, SHORT_OF_MEMORY);
    begin_parcel(stream, p);
    const char *flaw =
        wire_parse_record(&after, inbox->max_parcel, &p->record, &stream->reader.validity);
    if (unlikely(flaw))
        return leave_record(stream, p, flaw);
    struct wire_record *record = &p->record;
    bool is_wanted = find_action(stream, record, &action);
    bool is_here = !(record->flags & WIRE_SPILLED);
    p->on_body = is_wanted && action.on_body;
    p->list_base = record->body;
    if (record->chunk_count > 0 && likely(is_here) &&
        unlikely(!parcel_make_chunks(p) ||
                 (flaw = wire_parse_list(record, inbox->max_parcel, p->chunks, !p->on_body))))
        return leave_record(stream, p, flaw);
    p->ordinal = inbox->taken;
    p->owes_ack = !is_here || record->spill.remainder > 0;
    p->owes_reply = record->call != 0 && stream->kind != STREAM_REPLIES;
    size_t owed = (size_t)p->owes_ack + p->owes_reply;
    if (owed > 0 && unlikely(!controls_reserve(stream, owed)))
        return leave_record(stream, p, NULL);
    /* Chunks cannot be ready before their kind of handler is known. */
    bool is_ready = (!p->owes_ack || (is_here && p->on_body)) && (is_wanted || !p->chunks);
    bool goes_at_once = is_wanted && is_ready && list_empty(&inbox->queue) &&
                        inbox->withdrawn.count == 0 &&
                        !(p->owes_reply && backlog_holds_up_calls(stream));
    if (unlikely(!goes_at_once) && !enqueue(stream, p, is_ready)) {
        controls_release(stream, owed);
        return leave_record(stream, p, NULL);
    }
    inbox->records.at = after.at;
    count_taken(stream, 1);
    if (likely(goes_at_once)) {
        handle(stream, p, &action, after.at >= after.end && inbox->packet->is_alone);
        if (p->has_completion)
            list_append(&inbox->fetched, &p->in_fetched);
        else
            end_parcel(p);
    }
    return true;
}

/* ---- A stream's turn ---- */

static inline void begin_packet(struct inbox *inbox, struct link_packet *packet)
{
    inbox->packet = packet;
    inbox->records = (struct wire_cursor){packet->data + sizeof(struct wire_header),
                                          packet->data + packet->size};
    packet->holds = 1;
}

/* A packet's cost to the link counts as use of the window, since it bounds their number too. */
static inline void finish_packet(struct stream *stream)
{
    struct link_packet *packet = stream->inbox.packet;
    stream->inbox.packet = NULL;
    stream->credit.consumed += packet->charge;
    stream->credit.until_review -= (int32_t)(packet->charge + stream->link->traits.packet_cost);
    packet_drop(stream->lane, packet);
}

/* False if the packet's next record has to stay where it is. */
static IN_LINE bool take_records(struct stream *stream, bool is_next)
{
    struct inbox *inbox = &stream->inbox;
    if (!(is_next && handle_plain_run(stream)) && !take_record(stream))
        return false;
    if (inbox->records.at >= inbox->records.end)
        finish_packet(stream);
    return true;
}

/* `end` is the total charge of the packets that it may take. */
static bool step(struct stream *stream, uint32_t end)
{
    struct inbox *inbox = &stream->inbox;
    if (unlikely(!list_empty(&inbox->queue))) {
        advance_waiting(stream);
        parcel *first = first_in_queue(inbox);
        if (first && first->state == RECEIVE_READY && deliver(stream, first))
            return true;
    }
    if (!inbox->packet) {
        if (list_empty(&inbox->packets) || stream->credit.consumed == end ||
            inbox->taken - inbox->handled >= MOST_QUEUED)
            return false;
        begin_packet(inbox, packet_at(list_pop(&inbox->packets)));
        inbox->borrowed -= inbox->packet->lender != NULL;
    }
    return take_records(stream, list_empty(&inbox->queue));
}

static inline bool has_more(const struct inbox *inbox)
{
    return inbox->packet || !list_empty(&inbox->queue) || !list_empty(&inbox->packets);
}

/* Packets beyond `end` have come meanwhile, and wait until the other streams have had a turn. */
OUT_OF_LINE static void take_the_rest(struct stream *stream, uint32_t end)
{
    struct inbox *inbox = &stream->inbox;
    while (peer_lives(stream->peer) && has_more(inbox) && step(stream, end))
        continue;
    inbox->state = INBOX_IDLE;
    if (stream->is_torn_down) {
        receive_abandon(stream);
    } else if (has_more(inbox)) {
        inbox->state = INBOX_WAITING;
        inbox_return_buffers(stream);
        if (stream->credit.arrived != end)
            stream_schedule_receive(stream);
    }
}

/* The stream is idle by now, so a slow callback holds up none of its parcels. */
static inline void complete_fetches(struct stream *stream)
{
    struct lane *lane = stream->lane;
    struct list due;
    list_move(&due, &stream->inbox.fetched);
    lane_leave_for_callback(lane);
    list_each (parcel, p, &due, in_fetched) {
        completion_run(&p->completion);
        host_tell_waiters(lane->host);
    }
    lane_return_from_callback(lane);
    list_each (parcel, p, &due, in_fetched) {
        stream_end_work(stream);
        end_parcel(p);
    }
}

/* The reads that handlers have asked for start here, so that one which is done at once completes
 * in this pass, and its ack can travel with what its callback sends. */
static inline void end_turn(struct stream *stream)
{
    if (unlikely(stream->reader.has_work) && peer_lives(stream->peer))
        reader_pump(stream);
    if (unlikely(stream->flush.reported < stream->flush.wanted))
        inbox_report_handled(stream);
    if (unlikely(stream->credit.until_review <= 0))
        credit_review(stream);
    if (!list_empty(&stream->inbox.fetched))
        complete_fetches(stream);
    stream_drop(stream);
}

/* For a stream that has nothing waiting. */
static IN_LINE void handle_packet(struct stream *stream, struct link_packet *packet)
{
    struct inbox *inbox = &stream->inbox;
    uint32_t end = stream->credit.arrived;
    inbox->state = INBOX_RUNNING;
    stream->holds++;
    begin_packet(inbox, packet);
    take_records(stream, true);
    if (unlikely(has_more(inbox)))
        take_the_rest(stream, end);
    else
        inbox->state = INBOX_IDLE;
    end_turn(stream);
}

void receive_run(struct stream *stream)
{
    if (stream->inbox.state > INBOX_WAITING) {
        inbox_return_buffers(stream);
        return;
    }
    stream->inbox.state = INBOX_RUNNING;
    stream->holds++;
    take_the_rest(stream, stream->credit.arrived);
    end_turn(stream);
}

void receive_resume(struct lane *lane)
{
    while (!list_empty(&lane->want_memory))
        stream_schedule_receive(stream_at(list_pop(&lane->want_memory), inbox.in_lane));
    while (!list_empty(&lane->paused) && lane->context->takes_collectives) {
        struct stream *stream = stream_at(list_pop(&lane->paused), inbox.in_lane);
        stream->inbox.state = INBOX_WAITING;
        stream_schedule_receive(stream);
    }
}

void receive_abandon(struct stream *stream)
{
    struct inbox *inbox = &stream->inbox;
    list_remove(&inbox->in_lane);
    while (!list_empty(&inbox->packets))
        packet_discard(stream->lane, packet_at(list_pop(&inbox->packets)));
    inbox->borrowed = 0;
    if (inbox->state == INBOX_RUNNING)
        return; /* that thread will be back here */
    if (inbox->packet)
        finish_packet(stream);
    for (parcel *p; (p = first_in_queue(inbox)) != NULL;) {
        dequeue(stream, p);
        parcel_drop(p);
    }
}

/* ---- Packets as they come ---- */

static IN_LINE void take_packet(struct lane *lane, struct link_packet *packet, bool may_handle)
{
    struct route *from = packet->from->route;
    struct wire_header header = {0};
    struct stream *stream = NULL;
    lane->counters.of[PACKETS_RECEIVED]++;
    lane->counters.of[BYTES_RECEIVED] += packet->size;
    if (likely(packet->size >= sizeof header && !(lane->work & WORK_ROUTE))) {
        memcpy(&header, packet->data, sizeof header);
        stream = likely(header.stream < from->stream_count) ? from->streams[header.stream] : NULL;
    }
    if (unlikely(!stream)) {
        from->holds++;
        list_append(&lane->unrouted, &packet->node);
        lane->work |= WORK_ROUTE;
        inbox_route_again(lane);
    } else if (!inbox_take_header(stream, packet, header)) {
        packet_discard(lane, packet);
    } else if (likely(may_handle && stream->inbox.state == INBOX_IDLE && !lane_deferred(lane) &&
                      peer_lives(stream->peer))) {
        handle_packet(stream, packet);
    } else { /* deferred work goes first, so that a guest is announced before its first parcel */
        inbox_queue_packet(stream, packet);
        if (!may_handle && stream->link->traits.has_costly_packets)
            inbox_return_buffers(stream); /* no pass may come for long */
    }
}

OUT_OF_LINE void receive_events(struct lane *lane, struct link *link, struct link_event *event,
                                bool may_handle)
{
    int left = EVENTS_PER_PASS;
    do {
        lane_count_progress(lane);
        if (likely(event->packet)) {
            event->packet->lender = link;
            event->packet->is_alone = event->is_alone;
            take_packet(lane, event->packet, may_handle);
        } else if (event->op) {
            endpoint_end(event->op, event->status);
        }
    } while (!event->is_alone && --left > 0 && link->methods->poll(link, event, 1));
    if (unlikely(link->owes))
        lane->work |= WORK_PUSH_NETWORKS;
}
