/* Fills packets with records and control messages, and hands them to the link. */
#include "reliable/outbox.h"

#include "reliable/backlog.h"
#include "reliable/controls.h"
#include "reliable/credit.h"
#include "reliable/headers.h"
#include "reliable/packet.h"
#include "reliable/state.h"
#include "reliable/stream.h"

#include <stdlib.h>
#include <string.h>

enum { SMALLEST_BATCH = 512 };

struct wire_header outbox_greeting(const struct stream *stream)
{
    return (struct wire_header){.version = WIRE_VERSION,
                                .channel = stream_number(stream->channel, stream->kind) & 511U,
                                .token = stream->peer->token,
                                .source = stream->peer->our_slot & WIRE_24_BITS};
}

void outbox_init(struct stream *stream)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    list_init(&outbox->queue);
    list_init(&outbox->failed);
    outbox->batch_size = SMALLEST_BATCH;
    outbox->packet_limit = stream->link->traits.packet_size;
    if (stream->peer->transport == TRANSPORT_FABRIC)
        outbox->packet_limit = min_u64(outbox->packet_limit, stream->peer->packet_size);
    outbox->inject_limit = min_u64(outbox->packet_limit, stream->link->traits.inject_size);
    outbox->fixed_header = wire_words_of(outbox_greeting(stream));
}

size_t outbox_record_limit(const struct stream *stream)
{
    size_t limit = min_u64(state_of(stream)->outbox.packet_limit - HEADER_SIZE,
                           state_of(stream)->credit.window / CREDIT_PARTS - WIRE_PARCEL_CHARGE);
    return limit & ~(size_t)(WIRE_ALIGNMENT - 1);
}

/* ---- The open packet ---- */

/* Brings the open packet up to date with what the fast path has appended. */
static void catch_up(struct outbox *outbox)
{
    if (!outbox->open)
        return;
    outbox->open->size = (uint32_t)(outbox->cursor - outbox->open->bytes);
    outbox->open->record_count = (uint32_t)(outbox->parcels - outbox->parcels_before);
}

static void close_packet(struct outbox *outbox)
{
    outbox->open = NULL;
    outbox->room = 0;
}

static struct packet *first_of(struct list *packets)
{
    return container_of(packets->next, struct packet, in_outbox);
}

/* ---- Posting ---- */

static int inject_copy(struct stream *stream, const unsigned char *bytes, size_t size)
{
    unsigned char *place = NULL;
    int status = stream->link->methods->reserve(stream->link, stream->address, size, &place);
    if (status < 0)
        return status;
    memcpy(place, bytes, size);
    status = commit_to_link(stream, size);
    return status < 0 ? status : LINK_DONE;
}

static int send_packet(struct packet *packet, size_t controls_size)
{
    struct stream *stream = packet->stream;
    bool gathers = packet->tail_owner != NULL;
    if (!stream_has_link_room(stream))
        return PARCEL_EAGAIN;
    if (!packet->mr && endpoint_register_local(stream->endpoint, packet->bytes, packet->capacity,
                                               LINK_SOURCE, &packet->mr) < 0) {
        stream_lacks(stream, SHORT_IN_LINK);
        return PARCEL_EAGAIN;
    }
    struct link_piece pieces[] = {
        mr_piece(packet->mr, packet->bytes, packet->size + (gathers ? 0 : controls_size)),
        packet->tail, mr_piece(packet->mr, packet->bytes + packet->size, controls_size)};
    size_t count = !gathers ? 1 : controls_size == 0 ? 2 : 3;
    int status = stream->link->methods->send(stream->link, stream->address, pieces, count,
                                             &packet->posted.op);
    if (status < 0)
        return status;
    if (status != LINK_DONE)
        stream_track(stream, &packet->posted);
    if (packet->record_count > 0)
        state_of(stream)->watchdog.short_ticks = 0; /* so any shortage only slows the stream */
    size_t size = packet->size + packet->tail.size + controls_size;
    bool is_inject = status == LINK_DONE && !gathers;
    state_of(stream)->traffic.sent += size;
    lane_count(stream->lane,
               is_inject ? PACKETS_INJECTED
               : gathers ? PACKETS_GATHERED
                         : PACKETS_SENT,
               1);
    lane_count(stream->lane,
               is_inject ? BYTES_INJECTED
               : gathers ? BYTES_GATHERED
                         : BYTES_SENT,
               size);
    return status;
}

static size_t end_of_controls(const struct packet *packet)
{
    return min_u64(packet->capacity,
                   state_of(packet->stream)->outbox.packet_limit - packet->tail.size);
}

void outbox_return_tail(struct outbox_tail *tail)
{
    if (tail->packet->is_numbered)
        return;
    tail->packet->tail_owner = NULL;
    tail->returned(tail);
}

/* Returns false if the link put it off. */
static bool post(struct packet *packet)
{
    struct stream *stream = packet->stream;
    if (unlikely(packet->tail.size > 0 && !packet->tail_owner) && !packet_replace_tail(packet))
        return false;

    size_t controls = controls_that_fit(stream, packet->size, end_of_controls(packet));
    size_t size = packet->size + controls * CONTROL_SIZE;
    stamp(stream, packet->bytes, packet->size, packet->record_count, controls);
    int status = !packet->tail_owner && size <= stream->link->traits.inject_size
                     ? inject_copy(stream, packet->bytes, size)
                     : send_packet(packet, controls * CONTROL_SIZE);
    if (!stream_link_accepted(stream, status, &state_of(stream)->outbox.refusals))
        return false;
    packet->sequence = state_of(stream)->credit.sent;
    packet->controls_size = (uint32_t)(controls * CONTROL_SIZE);
    take_as_sent(stream, packet_charge(packet), controls);
    packet->is_numbered = state_of(stream)->credit.sent != packet->sequence;
    state_of(stream)->outbox.sending_controls += controls > 0;
    list_remove(&packet->in_outbox);
    if (status == LINK_DONE)
        packet_destroy(packet);
    return true;
}

static bool post_failed_again(struct stream *stream)
{
    while (!list_empty(&state_of(stream)->outbox.failed)) {
        struct packet *packet = first_of(&state_of(stream)->outbox.failed);
        /* One that has arrived after all could be too old for the receiver to recognise. */
        if (!packet->is_numbered ||
            comes_after(state_of(stream)->credit.acknowledged, packet->sequence)) {
            state_of(stream)->outbox.header_due = true;
            packet_destroy(packet);
            continue;
        }
        int status = send_packet(packet, packet->controls_size);
        if (!stream_link_accepted(stream, status, &state_of(stream)->outbox.refusals))
            return false;
        list_remove(&packet->in_outbox);
        if (status == LINK_DONE)
            packet_destroy(packet);
    }
    return true;
}

static bool has_credit_for(struct stream *stream, uint32_t charge)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    if (credit_allows(&state_of(stream)->credit, charge))
        return true;
    lane_count(stream->lane, STALLS_CREDIT, !outbox->lacks_credit);
    if (!outbox->lacks_credit)
        outbox->stalled_at = lane_trace_time(stream->lane);
    outbox->lacks_credit = true;
    stream_watch(stream);
    return false;
}

static void end_stall(struct stream *stream)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    if (unlikely(outbox->stalled_at))
        stream_trace(stream, (struct trace_event){TRACE_NO_CREDIT, .began = outbox->stalled_at});
    outbox->stalled_at = 0;
    outbox->lacks_credit = false;
}

/* Posts queued packets, stopping at `stop`. Returns false if the link put one off. */
static bool post_queue(struct stream *stream, const struct packet *stop)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    catch_up(outbox);
    while (!list_empty(&outbox->queue)) {
        struct packet *packet = first_of(&outbox->queue);
        if (packet == stop || !has_credit_for(stream, packet_charge(packet)))
            break;
        bool was_open = packet == outbox->open;
        // NOLINTNEXTLINE(*NullDereference): a queued packet is never NULL, though `open` may be
        bool was_roomy = packet->size < packet->capacity / 4;
        if (!post(packet))
            return false;
        outbox->busy_pass = lane_pass(stream->lane);
        outbox->delays_acks |= outbox->busy_pass - outbox->lone_ack_pass <= 1;
        end_stall(stream);
        if (was_open)
            close_packet(outbox);
        if (was_open && was_roomy && outbox->batch_size > SMALLEST_BATCH)
            outbox->batch_size /= 2;
    }
    return true;
}

/* These two post a packet with no records. They return false if that was put off. */
static bool inject_controls(struct stream *stream, size_t controls)
{
    size_t size = HEADER_SIZE + controls * CONTROL_SIZE;
    unsigned char *bytes = NULL;
    int status = stream->link->methods->reserve(stream->link, stream->address, size, &bytes);
    if (status == 0) {
        stamp(stream, bytes, HEADER_SIZE, 0, controls);
        status = commit_to_link(stream, size);
    }
    if (!stream_link_accepted(stream, status, &state_of(stream)->outbox.refusals))
        return false;
    take_as_sent(stream, 0, controls);
    return true;
}

static bool send_controls(struct stream *stream, size_t controls)
{
    struct packet *packet = packet_create(stream, HEADER_SIZE + controls * CONTROL_SIZE);
    if (!packet)
        stream_lacks(stream, SHORT_OF_MEMORY);
    bool is_posted = packet && post(packet);
    if (packet && !is_posted)
        packet_destroy(packet);
    return is_posted;
}

/* Sends the control messages and credit that found no packet of parcels to travel in. */
static void post_control(struct stream *stream)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    if (outbox->control_count > 0 && controls_delay(stream))
        return;
    while ((outbox->control_count > 0 && has_credit_for(stream, 0)) || outbox->header_due) {
        size_t controls = controls_that_fit(stream, HEADER_SIZE, outbox->packet_limit);
        bool is_small = HEADER_SIZE + controls * CONTROL_SIZE <= outbox->inject_limit;
        if (!(is_small ? inject_controls(stream, controls) : send_controls(stream, controls)))
            return;
    }
    if (outbox->control_count == 0 && list_empty(&outbox->queue))
        end_stall(stream);
}

void outbox_pump(struct stream *stream)
{
    if (likely(!state_of(stream)->lacks_address) && post_failed_again(stream) &&
        post_queue(stream, NULL))
        post_control(stream);
}

void outbox_pump_full_packets(struct stream *stream)
{
    post_queue(stream, state_of(stream)->outbox.open);
}

bool outbox_is_held_up(const struct stream *stream)
{
    return state_of(stream)->outbox.lacks_credit || !credit_allows(&state_of(stream)->credit, 0) ||
           list_linked(&state_of(stream)->in_retry);
}

uint64_t outbox_parcels(const struct stream *stream)
{
    return state_of(stream)->outbox.parcels;
}

bool outbox_is_acknowledged(const struct stream *stream)
{
    return state_of(stream)->credit.acknowledged == state_of(stream)->credit.sent;
}

uint32_t outbox_packets(const struct stream *stream)
{
    return state_of(stream)->credit.sent;
}

bool outbox_has_delivered(const struct stream *stream, uint32_t packets)
{
    return !comes_after(packets, state_of(stream)->credit.acknowledged);
}

void outbox_ask_for_ack(struct stream *stream)
{
    if (outbox_is_acknowledged(stream) ||
        state_of(stream)->outbox.probed == state_of(stream)->credit.sent)
        return;
    state_of(stream)->outbox.probed = state_of(stream)->credit.sent;
    stream_signal(stream, WIRE_PROBE);
}

/* ---- Accepting parcels ---- */

static bool leaves_at_once(const struct stream *stream, enum outbox_urgency urgency)
{
    return state_of(stream)->outbox.busy_pass != lane_pass(stream->lane) || urgency == OUTBOX_NOW ||
           !stream->lane->context->options.batching;
}

bool outbox_would_batch(const struct stream *stream, size_t record_size,
                        enum outbox_urgency urgency)
{
    return !leaves_at_once(stream, urgency) &&
           HEADER_SIZE + 2 * record_size <= stream->link->traits.batch_size;
}

bool outbox_has_room(const struct stream *stream, size_t record_size)
{
    return record_size <= state_of(stream)->outbox.room;
}

unsigned char *outbox_append(struct stream *stream, size_t record_size)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    unsigned char *record = outbox->cursor;
    outbox->cursor += record_size;
    outbox->room -= record_size;
    outbox->parcels++;
    return record;
}

unsigned char *outbox_reserve_inject(struct stream *stream, size_t record_size,
                                     enum outbox_urgency urgency)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    size_t size = HEADER_SIZE + record_size;
    unsigned char *bytes = NULL;
    if (size > outbox->inject_limit || !list_empty(&outbox->queue) ||
        !leaves_at_once(stream, urgency) ||
        !credit_allows(&state_of(stream)->credit, wire_charge((uint32_t)record_size, 1)))
        return NULL;
    size += controls_that_fit(stream, size, outbox->inject_limit) * CONTROL_SIZE;
    int status = stream->link->methods->reserve(stream->link, stream->address, size, &bytes);
    return likely(status == 0) ? bytes + HEADER_SIZE : NULL;
}

bool outbox_commit_inject(struct stream *stream, unsigned char *record, size_t record_size)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    size_t size = HEADER_SIZE + record_size;
    size_t controls = controls_that_fit(stream, size, outbox->inject_limit);
    stamp(stream, record - HEADER_SIZE, size, 1, controls);
    if (commit_to_link(stream, size + controls * CONTROL_SIZE) < 0)
        return false;
    take_as_sent(stream, wire_charge((uint32_t)record_size, 1), controls);
    outbox->busy_pass = lane_pass(stream->lane);
    outbox->parcels++;
    return true;
}

bool outbox_copy_to_link(struct stream *stream, unsigned char *record, size_t written,
                         struct link_piece tail, bool is_lent)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    size_t size = HEADER_SIZE + written + tail.size;
    uint32_t charge = wire_charge((uint32_t)(written + tail.size), 1);
    const struct link_traits *traits = &stream->link->traits;
    if (!traits->has_cheap_packets || traits->gather_size == SIZE_MAX ||
        !list_empty(&outbox->queue) || !credit_allows(&state_of(stream)->credit, charge))
        return false;
    size_t controls = controls_that_fit(stream, size, outbox->packet_limit);
    struct link_piece pieces[] = {{record - HEADER_SIZE, HEADER_SIZE + written, NULL},
                                  tail,
                                  {NULL, controls * CONTROL_SIZE, NULL}};
    if (controls > 0)
        pieces[2].data = outbox->controls + outbox->first_control;
    wire_write_header(record - HEADER_SIZE, &outbox->fixed_header, header_for(stream, 1, controls));
    if (stream->link->methods->send(stream->link, stream->address, pieces, controls > 0 ? 3 : 2,
                                    NULL) < 0)
        return false;
    lane_count(stream->lane, is_lent ? PACKETS_GATHERED : PACKETS_INJECTED, 1);
    lane_count(stream->lane, is_lent ? BYTES_GATHERED : BYTES_INJECTED, size + pieces[2].size);
    state_of(stream)->traffic.sent += size + pieces[2].size;
    take_as_sent(stream, charge, controls);
    outbox->busy_pass = lane_pass(stream->lane);
    outbox->parcels++;
    return true;
}

static size_t cost_of(size_t capacity)
{
    return pool_block_size(capacity) + pool_block_size(sizeof(struct packet));
}

/* Room for later parcels is asked for only while the backlog can spare it. */
static size_t next_capacity(struct stream *stream, size_t record_size)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    size_t needed = pool_block_size(HEADER_SIZE + record_size);
    size_t wanted = 0;
    if (stream->lane->context->options.batching) {
        if (outbox->open && outbox->batch_size < stream->link->traits.batch_size)
            outbox->batch_size *= 2;
        wanted = min_u64(outbox->batch_size, state_of(stream)->credit.window / CREDIT_PARTS);
    }
    while (wanted > needed && !backlog_can_spare(stream, cost_of(wanted)))
        wanted /= 2;
    return min_u64(max_u64(wanted, needed), outbox->packet_limit);
}

static uint32_t charge_left(const struct stream *stream, const struct packet *packet)
{
    return state_of(stream)->credit.window / CREDIT_PARTS - packet_charge(packet);
}

int outbox_reserve(struct stream *stream, size_t record_size, size_t written,
                   const struct reservation *admitted, unsigned char **record)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    struct packet *packet = outbox->open;
    catch_up(outbox);
    if (!packet || record_size > packet->capacity - packet->size ||
        wire_charge((uint32_t)record_size, 1) > charge_left(stream, packet)) {
        size_t capacity = next_capacity(stream, written);
        size_t cost = cost_of(capacity);
        struct reservation reservation;
        if (admitted)
            reservation = backlog_extend(stream, admitted, cost);
        else if (!backlog_admit(stream, cost, &reservation))
            return PARCEL_EAGAIN;
        packet = packet_create(stream, capacity);
        if (!packet) {
            backlog_release(stream, &reservation);
            return PARCEL_ENOMEM;
        }
        packet->reservation = reservation;
        list_append(&outbox->queue, &packet->in_outbox);
        outbox->open = packet;
        outbox->parcels_before = outbox->parcels;
    }
    *record = packet->bytes + packet->size;
    return 0;
}

void outbox_commit(struct stream *stream, size_t written, struct outbox_tail *tail,
                   enum outbox_urgency urgency)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    struct packet *packet = outbox->open;
    outbox->cursor = packet->bytes + packet->size + written;
    outbox->parcels++;
    catch_up(outbox);
    /* The smallest records cost the most credit for their size, so this room is safe for any. */
    outbox->room =
        min_u64(packet->capacity - packet->size,
                charge_left(stream, packet) / wire_charge(WIRE_ALIGNMENT, 1) * WIRE_ALIGNMENT);
    if (unlikely(lane_is_traced(stream->lane)))
        outbox->room = 0; /* so that no parcel takes the path that records nothing */
    if (tail) {
        packet->tail = tail->piece;
        packet->tail_owner = tail;
        tail->packet = packet;
    }
    if (tail || !stream->lane->context->options.batching)
        close_packet(outbox);
    if (list_linked(&state_of(stream)->in_retry) && urgency != OUTBOX_NOW)
        return; /* the link is busy, and the next pass will come back to it */
    post_queue(stream, leaves_at_once(stream, urgency) ? NULL : outbox->open);
    /* A connection that is being made, or a full window, must not hold it until the next pass. */
    if (!list_empty(&outbox->queue) &&
        (urgency == OUTBOX_NOW || state_of(stream)->credit.sent == 0) &&
        lane_ask_for_pusher(stream->lane))
        list_append_once(lane_queue(stream->lane, QUEUE_PUSHED), &state_of(stream)->in_pushed);
    /* Its thread may go away, and other threads' progress keeps to their own lanes. */
    if (outbox->open &&
        (stream->lane->context->lane_count > 1 || stream->lane->context->options.auto_push))
        lane_ask_for_pusher(stream->lane);
    if (outbox->open && !outbox->lacks_credit)
        stream_schedule_transmit(stream);
}

void outbox_abandon(struct stream *stream)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    close_packet(outbox);
    while (!list_empty(&outbox->queue))
        packet_destroy(first_of(&outbox->queue));
    while (!list_empty(&outbox->failed))
        packet_destroy(first_of(&outbox->failed));
}
