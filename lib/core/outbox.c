/* A stream's outgoing packets and control messages, which go to the link as credit allows.
 *
 *   open --(full, or a pass comes)--> queued --(credit)--> posted --(completion)--> freed
 *
 * A packet gets its header and any waiting control messages only as it is posted. */
#include "core/send.h"

#include <stdlib.h>

enum {
    HEADER_SIZE = sizeof(struct wire_header),
    CONTROL_SIZE = sizeof(struct wire_control),
    BEFORE_RECORDS = LINK_HEADROOM + HEADER_SIZE,
    SMALLEST_BATCH = 512,
    MOST_DELAYED_ACKS = 2,
    SHORTEST_BURST = 4, /* parcels */
    /* Far more than an honest peer can cause: each answers a send in its backlog. */
    MAX_WAITING_CONTROLS = 1 << 22,
};

struct packet {
    unsigned char *records; /* BEFORE_RECORDS into their block */
    uint32_t size, capacity;
    uint32_t record_count;
    bool is_posted, has_answers;
    struct list in_outbox;
    struct reservation reservation;
    struct stream *stream;
    struct mr *mr;
    struct link_piece tail_piece; /* sent after the records, from where it lies */
    struct tail *tail;            /* its owner, until that has it back */
    struct send *fenced;          /* the sends that wait for it to have left */
    struct posted posted;
};

void outbox_init(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    const struct link_traits *traits = &stream->link->traits;
    size_t packet_size = peer_is_on_network(stream->peer)
                             ? min_u64(traits->packet_size, stream->peer->packet_size)
                             : traits->packet_size;

    outbox->is_to_self = stream->peer->transport == TRANSPORT_SELF;
    outbox->batch_size = SMALLEST_BATCH;
    outbox->packet_limit = (uint32_t)(packet_size - BEFORE_RECORDS);
    if (stream->connection->is_resolved && traits->inject_size > HEADER_SIZE)
        outbox->inject_limit =
            (uint32_t)min_u64(outbox->packet_limit, traits->inject_size - HEADER_SIZE);
}

/* ---- Packets ---- */

static struct packet *first_packet(const struct outbox *outbox)
{
    return container_of(outbox->queue.next, struct packet, in_outbox);
}

static uint32_t charge_of(const struct packet *packet)
{
    return wire_charge(packet->size + packet->tail_piece.size, packet->record_count);
}

static void return_tail(struct packet *packet)
{
    struct tail *tail = packet->tail;
    packet->tail = NULL;
    lend_stop_awaiting(container_of(tail, struct send, tail), AWAITS_TAIL, 0);
}

void outbox_return_tail(struct tail *tail)
{
    if (!tail->packet->is_posted)
        return_tail(tail->packet);
}

static void packet_destroy(struct packet *packet)
{
    struct stream *stream = packet->stream;
    list_remove(&packet->in_outbox);
    if (packet->has_answers) {
        stream->outbox.sending_controls--;
        lane_tell_idle_waiters(stream->lane);
    }
    if (packet->tail)
        return_tail(packet);
    lend_pass_fence(packet->fenced);
    endpoint_deregister(stream->endpoint, packet->mr);
    backlog_release(stream, &packet->reservation);
    cache_give(&stream->lane->cache, packet->records - BEFORE_RECORDS);
    cache_give(&stream->lane->cache, packet);
    stream_drop(stream);
}

/* The link has tried again as often as is worth it. */
static void packet_ended(struct posted *posted, int status)
{
    struct packet *packet = container_of(posted, struct packet, posted);
    if (unlikely(status < 0) && peer_lives(packet->stream->peer))
        peer_fail(packet->stream->peer, "%s", packet->stream->link->trouble.text);
    packet_destroy(packet);
}

/* NULL if memory is short. */
static struct packet *packet_create(struct stream *stream, size_t capacity)
{
    struct cache *cache = &stream->lane->cache;
    struct packet *packet = cache_take(cache, sizeof *packet);
    unsigned char *block = packet ? cache_take(cache, BEFORE_RECORDS + capacity) : NULL;
    if (!block) {
        cache_give(cache, packet);
        return NULL;
    }
    memset(packet, 0, offsetof(struct packet, posted));
    packet->records = block + BEFORE_RECORDS;
    packet->capacity = (uint32_t)capacity;
    packet->stream = stream;
    packet->posted.ended = packet_ended;
    list_init(&packet->in_outbox);
    stream->holds++;
    return packet;
}

/* Zeroes take the place of a tail that was returned. False if memory is short. */
static bool replace_tail(struct packet *packet)
{
    struct stream *stream = packet->stream;
    size_t size = packet->size + packet->tail_piece.size;
    unsigned char *block = cache_take(&stream->lane->cache, BEFORE_RECORDS + size);
    if (!block)
        return stream_lacks(stream, SHORT_OF_MEMORY);
    memcpy(memset(block + BEFORE_RECORDS, 0, size), packet->records, packet->size);
    endpoint_deregister(stream->endpoint, packet->mr);
    cache_give(&stream->lane->cache, packet->records - BEFORE_RECORDS);
    packet->mr = NULL;
    packet->records = block + BEFORE_RECORDS;
    packet->size = packet->capacity = (uint32_t)size;
    packet->tail_piece.size = 0;
    return true;
}

/* ---- Posting ---- */

void outbox_after_post(struct stream *stream, size_t controls)
{
    struct outbox *outbox = &stream->outbox;
    if (controls > 0 || outbox->acks_due > 0)
        lane_tell_idle_waiters(stream->lane);
    outbox->control_count -= controls;
    outbox->first_control += controls;
    if (outbox->control_count == 0) {
        outbox->controls_promised -= outbox->first_control;
        outbox->first_control = 0;
        outbox->credit_due = outbox->acks_due = 0;
        outbox->is_urgent = false;
    }
    if (outbox->is_to_self)
        stream->lane->work |= WORK_POLL_SELF;
}

static size_t controls_that_fit(const struct outbox *outbox, size_t room)
{
    return min_u64(min_u64(outbox->control_count, WIRE_MAX_CONTROLS), room / CONTROL_SIZE);
}

/* A fence needs an event to say that it has left. */
static bool may_inject(const struct stream *stream, size_t size)
{
    return size <= stream->outbox.inject_limit && stream->outbox.inject_limit > 0 &&
           !stream->lender.unfenced;
}

/* Returns the link's status, which is LINK_DONE on success. With no packet it has no records. */
static IN_LINE int inject(struct stream *stream, const struct packet *packet, size_t controls)
{
    size_t size = packet ? packet->size + packet->tail_piece.size : 0;
    uint32_t record_count = packet ? packet->record_count : 0;
    unsigned char *at = NULL;
    int status = outbox_begin_injection(stream, size, record_count, controls, &at);
    if (status < 0)
        return status;
    if (packet)
        wire_put_piece(wire_put_piece(at, packet->records, packet->size, stream->link),
                       packet->tail_piece.data, packet->tail_piece.size, stream->link);
    status = outbox_end_injection(stream, size, record_count, controls);
    return status < 0 ? status : LINK_DONE;
}

static int send_packet(struct packet *packet, size_t controls)
{
    struct stream *stream = packet->stream;
    unsigned char *start = packet->records - HEADER_SIZE;
    size_t controls_size = controls * CONTROL_SIZE;
    bool gathers = packet->tail != NULL;
    if (!endpoint_has_room(stream->endpoint, stream->posted))
        return PARCEL_EAGAIN;
    int status = packet->mr ? 0
                            : stream_register_local(stream, start - LINK_HEADROOM,
                                                    BEFORE_RECORDS + packet->capacity, LINK_SOURCE,
                                                    &packet->mr);
    if (status < 0)
        return status == PARCEL_EAGAIN ? status : PARCEL_ENOMEM;
    struct link_piece pieces[] = {
        mr_piece(packet->mr, start, HEADER_SIZE + packet->size + (gathers ? 0 : controls_size)),
        packet->tail_piece, mr_piece(packet->mr, packet->records + packet->size, controls_size)};
    outbox_stamp(stream, start, packet->size, packet->record_count, controls);
    status =
        stream->link->methods->send(stream->link, stream->connection->address, pieces,
                                    1U + gathers + (gathers && controls > 0), &packet->posted.op);
    if (status < 0)
        return status;
    if (status != LINK_DONE)
        endpoint_track(stream->endpoint, &packet->posted, &stream->posted);
    packet->is_posted = true;
    packet->fenced = stream->lender.unfenced;
    stream->lender.unfenced = NULL;
    packet->has_answers = controls > 0 || stream->outbox.acks_due > 0;
    stream->outbox.sending_controls += packet->has_answers;
    outbox_count_posted(stream, gathers ? PACKETS_GATHERED : PACKETS_SENT, charge_of(packet),
                        outbox_packet_size(packet->size + packet->tail_piece.size, controls),
                        controls);
    return status;
}

static inline bool was_accepted(struct stream *stream, int status)
{
    if (unlikely(status < 0))
        stream_put_off(stream, status, &stream->outbox.refusals);
    else
        stream->outbox.refusals = 0;
    return status >= 0;
}

/* Returns false if the link put it off. */
static bool post(struct packet *packet)
{
    struct stream *stream = packet->stream;
    if (unlikely(packet->tail_piece.size > 0 && !packet->tail) && !replace_tail(packet))
        return false;
    size_t end = min_u64(packet->capacity, stream->outbox.packet_limit - packet->tail_piece.size);
    size_t controls = controls_that_fit(&stream->outbox, end - packet->size);
    int status =
        may_inject(stream, packet->size + packet->tail_piece.size + controls * CONTROL_SIZE)
            ? inject(stream, packet, controls)
            : send_packet(packet, controls);
    if (!was_accepted(stream, status))
        return false;
    if (packet->record_count > 0)
        stream->watchdog.short_ticks = 0; /* so any shortage only slows the stream */
    list_remove(&packet->in_outbox);
    if (status == LINK_DONE)
        packet_destroy(packet);
    return true;
}

static bool has_credit_for(struct stream *stream, uint32_t charge)
{
    struct outbox *outbox = &stream->outbox;
    bool lacks = charge > stream->credit.left;
    if (lacks && !outbox->lacks_credit) {
        stream->lane->counters.of[STALLS_CREDIT]++;
        outbox->stalled_at = lane_trace_time(stream->lane);
    } else if (!lacks && outbox->lacks_credit) {
        stream_trace(stream, (struct trace_event){TRACE_NO_CREDIT, .began = outbox->stalled_at});
    }
    if (lacks)
        stream_watch(stream);
    outbox->lacks_credit = lacks;
    return !lacks;
}

/* Brings the open packet up to date with what has been appended. */
static void catch_up(struct outbox *outbox)
{
    if (!outbox->open)
        return;
    outbox->open->size = (uint32_t)(outbox->cursor - outbox->open->records);
    outbox->open->record_count = (uint32_t)(outbox->parcels - outbox->parcels_before);
}

static void close_packet(struct outbox *outbox)
{
    outbox->open = NULL;
    outbox->end = outbox->cursor;
}

/* Returns false if the link put one off. */
bool outbox_post_queue(struct stream *stream, const struct packet *stop)
{
    struct outbox *outbox = &stream->outbox;
    if (unlikely(!stream->connection->is_resolved))
        return false;
    catch_up(outbox);
    while (!list_empty(&outbox->queue)) {
        struct packet *packet = first_packet(outbox);
        if (packet == stop || !has_credit_for(stream, charge_of(packet)))
            break;
        bool was_open = packet == outbox->open;
        // NOLINTNEXTLINE(*NullDereference): a queued packet is never NULL, though `open` may be
        bool was_roomy = packet->size < packet->capacity / 4;
        if (!post(packet))
            return false;
        outbox->busy_pass = lane_pass(stream->lane);
        if (!was_open)
            continue;
        close_packet(outbox);
        if (was_roomy && !outbox->has_outgrown_batch && outbox->batch_size > SMALLEST_BATCH)
            outbox->batch_size /= 2;
        outbox->has_outgrown_batch = false;
    }
    return true;
}

/* A packet with no records. Returns false if it was put off. */
static inline bool post_answers(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    size_t controls = controls_that_fit(outbox, outbox->packet_limit);
    if (likely(may_inject(stream, controls * CONTROL_SIZE)))
        return was_accepted(stream, inject(stream, NULL, controls));
    struct packet *packet = packet_create(stream, controls * CONTROL_SIZE);
    if (!packet)
        return stream_lacks(stream, SHORT_OF_MEMORY);
    bool is_posted = post(packet);
    if (!is_posted)
        packet_destroy(packet);
    return is_posted;
}

/* An ack alone costs a packet at each end. So once a parcel has followed one closely, as in a
 * conversation, the next waits for such a parcel, as TCP's do. */
static bool delay_acks(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    struct lane *lane = stream->lane;
    if (!stream->link->traits.has_costly_packets)
        return false;
    if (outbox->holds_acks && outbox->control_count == 0 && lane_ask_for_pusher(lane)) {
        stream_push_soon(stream, true); /* the end of the burst may find us away */
        return true;
    }
    outbox->delays_acks |=
        outbox->lone_ack_pass > 0 && outbox->busy_pass - outbox->lone_ack_pass <= 1;
    if (outbox->delays_acks && outbox->control_count + outbox->acks_due <= MOST_DELAYED_ACKS &&
        lane_ask_for_pusher(lane)) {
        list_append_once(&lane->delayed, &stream->in_delayed);
        lane->work |= WORK_END_DELAYS;
        return true;
    }
    outbox->lone_ack_pass = lane_pass(lane);
    return false;
}

static bool has_answers(const struct outbox *outbox)
{
    return outbox->control_count > 0 || outbox->acks_due > 0;
}

void outbox_post_answers(struct stream *stream)
{
    while (post_answers(stream) && stream->outbox.control_count > 0)
        continue;
    if (unlikely(has_answers(&stream->outbox)))
        stream_push_soon(stream, true);
}

void outbox_pump(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    if (unlikely(outbox->is_in_burst))
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_HOLD_ACKS});
    outbox->is_in_burst = false;
    if ((list_empty(&outbox->queue) || outbox_post_queue(stream, NULL)) &&
        likely(stream->connection->is_resolved) &&
        (outbox->is_urgent || stream->lender.unfenced ||
         (has_answers(outbox) && !delay_acks(stream))))
        outbox_post_answers(stream);
}

bool outbox_is_delivered(const struct stream *stream, uint32_t packets)
{
    return (int32_t)(packets - stream->connection->delivered) <= 0 ||
           (int32_t)(packets - stream->connection->sent) > 0; /* so long ago that it wrapped */
}

bool outbox_confirm_delivery(struct stream *stream, uint32_t packets)
{
    struct outbox *outbox = &stream->outbox;
    if (outbox_is_delivered(stream, packets))
        return true;
    if (outbox->probed != outbox->last_sent && !stream->is_torn_down) {
        outbox->probed = outbox->last_sent;
        stream->link->methods->probe(stream->link, stream->connection->address);
        stream_watch(stream);
    }
    return false;
}

/* ---- Accepting parcels ---- */

static size_t cost_of(size_t block_size)
{
    return pool_block_size(block_size) + pool_block_size(sizeof(struct packet));
}

/* Room for later parcels is asked for only while the backlog can spare it. */
static size_t next_block_size(struct stream *stream, size_t record_size)
{
    struct outbox *outbox = &stream->outbox;
    size_t needed = pool_block_size(BEFORE_RECORDS + record_size);
    size_t wanted = 0;
    if (stream->lane->context->options.batching) {
        outbox->has_outgrown_batch = outbox->open;
        if (outbox->open && outbox->batch_size < stream->link->traits.batch_size)
            outbox->batch_size *= 2;
        wanted = min_u64(outbox->batch_size, stream->credit.window / CREDIT_PARTS);
    }
    while (wanted > needed && !backlog_can_spare(stream, cost_of(wanted)))
        wanted /= 2;
    return min_u64(max_u64(wanted, needed), BEFORE_RECORDS + outbox->packet_limit);
}

static uint32_t charge_left(const struct stream *stream, const struct packet *packet)
{
    return stream->credit.window / CREDIT_PARTS - charge_of(packet);
}

int outbox_reserve(struct stream *stream, size_t record_size, size_t written,
                   const struct reservation *admitted, unsigned char **record)
{
    struct outbox *outbox = &stream->outbox;
    struct packet *packet = outbox->open;
    catch_up(outbox);
    if (!packet || record_size > packet->capacity - packet->size ||
        wire_charge(record_size, 1) > charge_left(stream, packet)) {
        size_t block_size = next_block_size(stream, written);
        struct reservation reservation;
        if (admitted)
            reservation = backlog_extend(stream, admitted, cost_of(block_size));
        else if (!backlog_admit(stream, cost_of(block_size), &reservation))
            return PARCEL_EAGAIN;
        if ((packet = packet_create(stream, block_size - BEFORE_RECORDS)) == NULL) {
            backlog_release(stream, &reservation);
            return PARCEL_ENOMEM;
        }
        packet->reservation = reservation;
        list_append(&outbox->queue, &packet->in_outbox);
        outbox->open = packet;
        outbox->parcels_before = outbox->parcels;
    }
    *record = packet->records + packet->size;
    return 0;
}

/* One who sends packet after packet has no use for acks until its next pass. */
static void hold_acks_for_burst(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    const struct list *unacked = &stream->lender.counted;
    if (outbox->is_in_burst || outbox->busy_pass != lane_pass(stream->lane) ||
        list_empty(unacked) || outbox->parcels - send_at(unacked->next)->ordinal < SHORTEST_BURST ||
        !stream->link->traits.has_costly_packets || !controls_reserve(stream, 2))
        return;
    outbox->is_in_burst = true;
    controls_send(stream, (struct wire_control){WIRE_CONTROL_HOLD_ACKS, .a = true});
    stream_push_soon(stream, false);
}

void outbox_commit(struct stream *stream, size_t written, struct tail *tail, bool leaves_at_once)
{
    struct outbox *outbox = &stream->outbox;
    struct packet *packet = outbox->open;
    outbox->cursor = packet->records + packet->size + written;
    outbox->parcels++;
    catch_up(outbox);
    /* The smallest records cost the most credit for their size, so this room is safe for any. */
    outbox->end = outbox->cursor + min_u64(packet->capacity - packet->size,
                                           charge_left(stream, packet) /
                                               wire_charge(WIRE_ALIGNMENT, 1) * WIRE_ALIGNMENT);
    if (unlikely(stream->lane->trace))
        outbox->end = outbox->cursor; /* so that no parcel takes the path that records nothing */
    if (tail) {
        packet->tail_piece = tail->piece;
        packet->tail = tail;
        tail->packet = packet;
    }
    if (packet->size + packet->tail_piece.size > outbox->packet_limit / 4)
        hold_acks_for_burst(stream);
    if (tail || !stream->lane->context->options.batching)
        close_packet(outbox);
    if (leaves_at_once || !list_linked(&stream->in_retry))
        outbox_post_queue(stream, leaves_at_once ? NULL : outbox->open);
    if (!list_empty(&outbox->queue))
        stream_push_soon(stream, leaves_at_once);
    if (outbox->open && !outbox->lacks_credit)
        stream_schedule_transmit(stream);
}

void outbox_abandon(struct stream *stream)
{
    close_packet(&stream->outbox);
    while (!list_empty(&stream->outbox.queue))
        packet_destroy(first_packet(&stream->outbox));
}

/* ---- Control messages ---- */

bool controls_make_room(struct stream *stream, size_t count)
{
    struct outbox *outbox = &stream->outbox;
    size_t needed = outbox->controls_promised - outbox->first_control + count;
    size_t capacity = max_u64(2 * needed, outbox->control_capacity);
    struct wire_control *controls =
        needed <= MAX_WAITING_CONTROLS ? realloc(outbox->controls, capacity * CONTROL_SIZE) : NULL;
    if (!controls)
        return false;
    memmove(controls, controls + outbox->first_control, outbox->control_count * CONTROL_SIZE);
    outbox->controls = controls;
    outbox->control_capacity = capacity;
    outbox->controls_promised -= outbox->first_control;
    outbox->first_control = 0;
    return true;
}

void controls_send(struct stream *stream, struct wire_control control)
{
    struct outbox *outbox = &stream->outbox;
    assert(outbox->first_control + outbox->control_count < outbox->controls_promised);
    outbox->controls[outbox->first_control + outbox->control_count++] = control;
    outbox->is_urgent |= control.kind != WIRE_CONTROL_ACK;
    stream_schedule_transmit(stream);
}

bool controls_are_unsent(const struct stream *stream)
{
    return has_answers(&stream->outbox) || stream->outbox.sending_controls > 0;
}

void controls_end_delays(struct lane *lane)
{
    lane->work &= ~(unsigned)WORK_END_DELAYS;
    while (!list_empty(&lane->delayed)) {
        struct stream *stream = stream_at(list_pop(&lane->delayed), in_delayed);
        if (!has_answers(&stream->outbox))
            continue;
        stream->outbox.delays_acks = false;
        stream->outbox.lone_ack_pass = 0;
        stream->outbox.is_urgent = true;
        stream_schedule_transmit(stream);
    }
}
