/* Fills packets with records and control messages, and hands them to the link. */
#include "engine/outbox.h"

#include "engine/stream.h"

#include <stdlib.h>
#include <string.h>

enum {
    HEADER_SIZE = sizeof(struct wire_header),
    CONTROL_SIZE = sizeof(struct wire_control),
    SMALLEST_BATCH = 512,
    /* Far more than an honest peer can cause: each control message answers a send in its backlog.
     */
    MAX_WAITING_CONTROLS = 1 << 22,
};

void outbox_init(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    list_init(&outbox->queue);
    list_init(&outbox->failed);
    outbox->batch_size = SMALLEST_BATCH;
    outbox->packet_limit = stream->endpoint->link->traits.packet_size;
    if (stream->peer->transport == TRANSPORT_FABRIC)
        outbox->packet_limit = min_u64(outbox->packet_limit, stream->peer->packet_size);
    outbox->direct_limit = min_u64(min_u64(outbox->packet_limit, OUTBOX_DIRECT_SIZE),
                                   stream->endpoint->link->traits.inject_size);
    outbox->fixed_header = wire_words_of(
        (struct wire_header){.version = WIRE_VERSION,
                             .channel = (uint8_t)stream_number(stream->channel, stream->kind),
                             .token = stream->peer->token,
                             .source = stream->peer->our_slot & WIRE_24_BITS});
}

size_t outbox_record_limit(const struct stream *stream)
{
    size_t limit = min_u64(stream->outbox.packet_limit - HEADER_SIZE,
                           stream->credit.window / CREDIT_PARTS - WIRE_PARCEL_CHARGE);
    return limit & ~(size_t)(WIRE_ALIGNMENT - 1);
}

/* ---- Packets ---- */

static void packet_ended(struct posted *posted, int status);

static struct packet *packet_create(struct stream *stream, size_t capacity)
{
    struct packet *packet = stream_take_memory(stream, sizeof *packet);
    unsigned char *bytes = packet ? stream_take_memory(stream, capacity) : NULL;
    if (!bytes) {
        stream_give_memory(stream, packet);
        return NULL;
    }
    *packet = (struct packet){.bytes = bytes,
                              .size = HEADER_SIZE,
                              .capacity = (uint32_t)capacity,
                              .stream = stream,
                              .posted.ended = packet_ended};
    list_init(&packet->in_outbox);
    stream_hold(stream);
    return packet;
}

static void packet_destroy(struct packet *packet)
{
    struct stream *stream = packet->stream;
    list_remove(&packet->in_outbox);
    if (packet->controls_size > 0) {
        stream->outbox.sending_controls--;
        lane_nudge_collectives(stream->lane);
    }
    if (packet->tail_owner)
        sender_tail_left(packet->tail_owner);
    endpoint_deregister(stream->endpoint, packet->mr);
    backlog_release(stream, &packet->reservation);
    stream_give_memory(stream, packet->bytes);
    stream_give_memory(stream, packet);
    stream_drop(stream);
}

static uint32_t charge_of(const struct packet *packet)
{
    return wire_charge(packet->size - HEADER_SIZE + (uint32_t)packet->tail.size,
                       packet->record_count);
}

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

/* The receiver drops a number that it has seen, so sending again never delivers twice. */
static void packet_ended(struct posted *posted, int status)
{
    struct packet *packet = container_of(posted, struct packet, posted);
    struct stream *stream = packet->stream;
    if (status < 0)
        stream_count_link_error(stream, &packet->attempts);
    if (status == 0 || !peer_lives(stream->peer)) {
        packet_destroy(packet);
        return;
    }
    lane_count(stream->lane, RETRIES, 1);
    list_append(&stream->outbox.failed, &packet->in_outbox);
    stream_retry_later(stream);
}

/* ---- Headers and control messages ---- */

static inline struct wire_header header_for(const struct stream *stream, uint32_t record_count,
                                            size_t control_count)
{
    const struct credit *credit = &stream->credit;
    bool is_numbered = record_count > 0 || control_count > 0;
    return (struct wire_header){
        .flags = (stream->outbox.header_flags | (is_numbered ? WIRE_NUMBERED : 0U)) & 7U,
        .window_log2 = credit->own_window_log2 & 31U,
        .control_count = (uint8_t)control_count,
        .sequence = (uint16_t)credit->sent,
        .received = (uint16_t)credit->received,
        .limit = credit->limit_due / WIRE_ALIGNMENT & WIRE_24_BITS,
        .record_count = (uint16_t)record_count,
    };
}

/* Writes the header, and as many control messages as fit after the `size` bytes. Returns how many
 * did. */
static inline size_t stamp(const struct stream *stream, unsigned char *bytes, size_t size,
                           size_t capacity, uint32_t record_count)
{
    const struct outbox *outbox = &stream->outbox;
    size_t controls = 0;
    if (unlikely(outbox->control_count > 0) && credit_allows(&stream->credit, 0)) {
        controls = min_u64(min_u64(outbox->control_count, WIRE_MAX_CONTROLS),
                           (capacity - size) / CONTROL_SIZE);
        memcpy(bytes + size, outbox->controls + outbox->first_control, controls * CONTROL_SIZE);
    }
    wire_write_header(bytes, &outbox->fixed_header, header_for(stream, record_count, controls));
    return controls;
}

/* The link has taken a packet just stamped, so what its header says now counts as said. */
static inline void take_as_sent(struct stream *stream, uint32_t charge, size_t controls)
{
    struct outbox *outbox = &stream->outbox;
    struct credit *credit = &stream->credit;
    credit->received_told = credit->received;
    credit->limit_told = credit->limit_due;
    outbox->header_due = false;
    outbox->header_flags = 0;
    lane_count_progress(stream->lane);
    if (charge == 0 && controls == 0)
        return;
    credit->sent++;
    credit->charged += charge;
    if (controls > 0) {
        lane_nudge_collectives(stream->lane);
        outbox->control_count -= controls;
        outbox->first_control = outbox->control_count > 0 ? outbox->first_control + controls : 0;
    }
    if (unlikely(!list_linked(&stream->watchdog.in_lane)))
        watchdog_watch(stream);
}

bool outbox_reserve_control(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    size_t needed = outbox->control_count + outbox->controls_reserved + 1;
    if (outbox->first_control + needed > outbox->control_capacity) {
        if (needed > MAX_WAITING_CONTROLS)
            return false;
        size_t capacity = max_u64(2 * needed, outbox->control_capacity);
        struct wire_control *controls = realloc(outbox->controls, capacity * sizeof *controls);
        if (!controls)
            return false;
        memmove(controls, controls + outbox->first_control,
                outbox->control_count * sizeof *controls);
        outbox->controls = controls;
        outbox->control_capacity = capacity;
        outbox->first_control = 0;
    }
    outbox->controls_reserved++;
    return true;
}

void outbox_release_control(struct stream *stream)
{
    stream->outbox.controls_reserved--;
}

void outbox_send_control(struct stream *stream, struct wire_control reserved)
{
    struct outbox *outbox = &stream->outbox;
    assert(outbox->controls_reserved > 0);
    outbox->controls_reserved--;
    outbox->controls[outbox->first_control + outbox->control_count++] = reserved;
    stream_schedule_transmit(stream);
}

void outbox_signal(struct stream *stream, unsigned flags)
{
    stream->outbox.header_due = true;
    stream->outbox.header_flags |= (uint8_t)flags;
    stream_schedule_transmit(stream);
}

/* ---- Posting ---- */

static int inject(struct stream *stream, const unsigned char *bytes, size_t size)
{
    struct link *link = stream->endpoint->link;
    int status = link->methods->inject(link, stream->address, bytes, size);
    if (likely(status == 0)) {
        lane_count(stream->lane, PACKETS_INJECTED, 1);
        lane_count(stream->lane, BYTES_INJECTED, size);
    }
    return status;
}

static int send_with_completion(struct packet *packet, size_t controls_size)
{
    struct stream *stream = packet->stream;
    struct link *link = stream->endpoint->link;
    bool gathers = packet->tail_owner != NULL;
    if (!endpoint_has_room(stream->endpoint, stream->posted))
        return PARCEL_EAGAIN;
    if (!packet->mr && endpoint_register_local(stream->endpoint, packet->bytes, packet->capacity,
                                               LINK_SOURCE, &packet->mr) < 0) {
        stream_lacks(stream, SHORT_OF_MRS);
        return PARCEL_EAGAIN;
    }
    struct link_piece pieces[] = {
        mr_piece(packet->mr, packet->bytes, packet->size + (gathers ? 0 : controls_size)),
        packet->tail, mr_piece(packet->mr, packet->bytes + packet->size, controls_size)};
    size_t count = !gathers ? 1 : controls_size == 0 ? 2 : 3;
    int status = link->methods->send(link, stream->address, pieces, count, &packet->posted.op);
    if (status < 0)
        return status;
    endpoint_track(stream->endpoint, &packet->posted, &stream->posted);
    if (packet->record_count > 0)
        watchdog_end_shortage(&stream->watchdog);
    lane_count(stream->lane, gathers ? PACKETS_GATHERED : PACKETS_SENT, 1);
    lane_count(stream->lane, gathers ? BYTES_GATHERED : BYTES_SENT,
               packet->size + packet->tail.size + controls_size);
    return 0;
}

/* Control messages behind a gathered piece would delay it. */
static size_t end_of_controls(const struct packet *packet)
{
    const struct stream *stream = packet->stream;
    if (packet->tail_owner && stream->endpoint->link->traits.has_cheap_packets)
        return packet->size;
    return min_u64(packet->capacity, stream->outbox.packet_limit - packet->tail.size);
}

/* Returns false if the link put it off. */
static bool post(struct packet *packet)
{
    struct stream *stream = packet->stream;
    size_t controls =
        stamp(stream, packet->bytes, packet->size, end_of_controls(packet), packet->record_count);
    size_t size = packet->size + controls * CONTROL_SIZE;
    bool injects = !packet->tail_owner && size <= stream->endpoint->link->traits.inject_size;
    int status = injects ? inject(stream, packet->bytes, size)
                         : send_with_completion(packet, controls * CONTROL_SIZE);
    if (!stream_link_accepted(stream, status, &stream->outbox.refusals))
        return false;
    packet->sequence = stream->credit.sent;
    packet->controls_size = (uint32_t)(controls * CONTROL_SIZE);
    take_as_sent(stream, charge_of(packet), controls);
    packet->is_numbered = stream->credit.sent != packet->sequence;
    stream->outbox.sending_controls += controls > 0;
    list_remove(&packet->in_outbox);
    if (injects)
        packet_destroy(packet);
    return true;
}

static bool post_failed_again(struct stream *stream)
{
    while (!list_empty(&stream->outbox.failed)) {
        struct packet *packet = first_of(&stream->outbox.failed);
        /* One that has arrived after all could be too old for the receiver to recognise. */
        if (!packet->is_numbered || comes_after(stream->credit.acknowledged, packet->sequence)) {
            stream->outbox.header_due = true;
            packet_destroy(packet);
            continue;
        }
        if (!stream_link_accepted(stream, send_with_completion(packet, packet->controls_size),
                                  &stream->outbox.refusals))
            return false;
        list_remove(&packet->in_outbox);
    }
    return true;
}

static bool has_credit_for(struct stream *stream, uint32_t charge)
{
    struct outbox *outbox = &stream->outbox;
    if (credit_allows(&stream->credit, charge))
        return true;
    lane_count(stream->lane, STALLS_CREDIT, !outbox->lacks_credit);
    outbox->lacks_credit = true;
    watchdog_watch(stream);
    return false;
}

/* Posts queued packets, stopping at `stop`. Returns false if the link put one off. */
static bool post_queue(struct stream *stream, const struct packet *stop)
{
    struct outbox *outbox = &stream->outbox;
    catch_up(outbox);
    while (!list_empty(&outbox->queue)) {
        struct packet *packet = first_of(&outbox->queue);
        if (packet == stop || !has_credit_for(stream, charge_of(packet)))
            break;
        bool was_open = packet == outbox->open;
        bool was_roomy = packet->size < packet->capacity / 4;
        if (!post(packet))
            return false;
        outbox->busy_pass = stream->lane->pass;
        outbox->lacks_credit = false;
        if (was_open)
            close_packet(outbox);
        if (was_open && was_roomy && outbox->batch_size > SMALLEST_BATCH)
            outbox->batch_size /= 2;
    }
    return true;
}

/* Sends the control messages and credit that found no packet of parcels to ride in. */
static void post_control(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    while ((outbox->control_count > 0 && has_credit_for(stream, 0)) || outbox->header_due) {
        size_t controls = min_u64(outbox->control_count, WIRE_MAX_CONTROLS);
        struct packet *packet = packet_create(
            stream, min_u64(HEADER_SIZE + controls * CONTROL_SIZE, outbox->packet_limit));
        if (!packet) {
            stream_lacks(stream, SHORT_OF_MEMORY);
            return;
        }
        if (!post(packet)) {
            packet_destroy(packet);
            return;
        }
    }
    if (outbox->control_count == 0 && list_empty(&outbox->queue))
        outbox->lacks_credit = false;
}

void outbox_pump(struct stream *stream)
{
    if (post_failed_again(stream) && post_queue(stream, NULL))
        post_control(stream);
}

void outbox_pump_full_packets(struct stream *stream)
{
    post_queue(stream, stream->outbox.open);
}

bool outbox_is_held_up(const struct stream *stream)
{
    return stream->outbox.lacks_credit || !credit_allows(&stream->credit, 0) ||
           list_linked(&stream->in_retry);
}

/* ---- Accepting parcels ---- */

static bool leaves_at_once(const struct stream *stream, enum outbox_urgency urgency)
{
    return stream->outbox.busy_pass != stream->lane->pass || urgency == OUTBOX_NOW ||
           !stream->lane->engine->options.batching;
}

bool outbox_would_batch(const struct stream *stream, size_t record_size,
                        enum outbox_urgency urgency)
{
    return !leaves_at_once(stream, urgency) &&
           HEADER_SIZE + 2 * record_size <= stream->endpoint->link->traits.batch_size;
}

bool outbox_may_inject(const struct stream *stream, size_t record_size, enum outbox_urgency urgency)
{
    return HEADER_SIZE + record_size <= stream->outbox.direct_limit &&
           list_empty(&stream->outbox.queue) && leaves_at_once(stream, urgency) &&
           credit_allows(&stream->credit, wire_charge((uint32_t)record_size, 1));
}

bool outbox_inject(struct stream *stream, unsigned char *bytes, size_t record_size)
{
    struct outbox *outbox = &stream->outbox;
    size_t size = HEADER_SIZE + record_size;
    size_t controls = stamp(stream, bytes, size, stream->outbox.direct_limit, 1);
    if (inject(stream, bytes, size + controls * CONTROL_SIZE) < 0)
        return false;
    take_as_sent(stream, wire_charge((uint32_t)record_size, 1), controls);
    outbox->busy_pass = stream->lane->pass;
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
    struct outbox *outbox = &stream->outbox;
    size_t needed = pool_block_size(HEADER_SIZE + record_size);
    size_t wanted = 0;
    if (stream->lane->engine->options.batching) {
        if (outbox->open && outbox->batch_size < stream->endpoint->link->traits.batch_size)
            outbox->batch_size *= 2;
        wanted = min_u64(outbox->batch_size, stream->credit.window / CREDIT_PARTS);
    }
    while (wanted > needed && !backlog_can_spare(stream, cost_of(wanted)))
        wanted /= 2;
    return min_u64(max_u64(wanted, needed), outbox->packet_limit);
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

void outbox_commit(struct stream *stream, size_t written, const struct link_piece *tail,
                   struct send *tail_owner, enum outbox_urgency urgency)
{
    struct outbox *outbox = &stream->outbox;
    struct packet *packet = outbox->open;
    outbox->cursor = packet->bytes + packet->size + written;
    outbox->parcels++;
    catch_up(outbox);
    /* The smallest records cost the most credit for their size, so this room is safe for any. */
    outbox->room =
        min_u64(packet->capacity - packet->size,
                charge_left(stream, packet) / wire_charge(WIRE_ALIGNMENT, 1) * WIRE_ALIGNMENT);
    if (tail_owner) {
        packet->tail = *tail;
        packet->tail_owner = tail_owner;
    }
    if (tail_owner || !stream->lane->engine->options.batching)
        close_packet(outbox);
    if (list_linked(&stream->in_retry) && urgency != OUTBOX_NOW)
        return; /* the link is busy, and the next pass will come back to it */
    post_queue(stream, leaves_at_once(stream, urgency) ? NULL : outbox->open);
    if (outbox->open && !outbox->lacks_credit)
        stream_schedule_transmit(stream);
}

void outbox_abandon(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    close_packet(outbox);
    while (!list_empty(&outbox->queue))
        packet_destroy(first_of(&outbox->queue));
    while (!list_empty(&outbox->failed))
        packet_destroy(first_of(&outbox->failed));
}

void outbox_destroy(struct stream *stream)
{
    free(stream->outbox.controls);
}
