/* Fills packets with records and notes, and hands them to the link. */
#include "engine/outbox.h"

#include "engine/stream.h"

#include <stdlib.h>
#include <string.h>

enum {
    HEADER_SIZE = sizeof(struct wire_header),
    NOTE_SIZE = sizeof(struct wire_note),
    SMALLEST_BATCH = 512,
    /* Far more than an honest peer can cause: each note answers a send in its backlog. */
    MAX_WAITING_NOTES = 1 << 22,
};

void outbox_init(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    list_init(&outbox->queue);
    list_init(&outbox->failed);
    outbox->batch_size = SMALLEST_BATCH;
    outbox->packet_limit = stream->rail->link->traits.packet_size;
    if (stream->peer->rail == RAIL_FABRIC)
        outbox->packet_limit = min_u64(outbox->packet_limit, stream->peer->packet_size);
    outbox->direct_limit = min_u64(min_u64(outbox->packet_limit, OUTBOX_DIRECT_SIZE),
                                   stream->rail->link->traits.inject_size);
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
    if (packet->notes_size > 0) {
        stream->outbox.sending_notes--;
        lane_nudge_collectives(stream->lane);
    }
    if (packet->tail_owner)
        sender_tail_left(packet->tail_owner);
    rail_unpin(stream->rail, packet->pin);
    backlog_repay(stream, &packet->loan);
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
        stream_note_link_error(stream, &packet->attempts);
    if (status == 0 || !peer_lives(stream->peer)) {
        packet_destroy(packet);
        return;
    }
    lane_count(stream->lane, RETRIES, 1);
    list_append(&stream->outbox.failed, &packet->in_outbox);
    stream_retry_later(stream);
}

/* ---- Headers and notes ---- */

static inline struct wire_header header_for(const struct stream *stream, uint32_t record_count,
                                            size_t note_count)
{
    const struct credit *credit = &stream->credit;
    bool is_numbered = record_count > 0 || note_count > 0;
    return (struct wire_header){
        .flags = (stream->outbox.header_flags | (is_numbered ? WIRE_NUMBERED : 0U)) & 7U,
        .window_log2 = credit->own_window_log2 & 31U,
        .note_count = (uint8_t)note_count,
        .sequence = (uint16_t)credit->sent,
        .received = (uint16_t)credit->received,
        .limit = credit->limit_due / WIRE_ALIGNMENT & WIRE_24_BITS,
        .record_count = (uint16_t)record_count,
    };
}

/* Writes the header, and as many notes as fit after the `size` bytes. Returns how many did. */
static inline size_t stamp(const struct stream *stream, unsigned char *bytes, size_t size,
                           size_t capacity, uint32_t record_count)
{
    const struct outbox *outbox = &stream->outbox;
    size_t notes = 0;
    if (unlikely(outbox->note_count > 0) && credit_allows(&stream->credit, 0)) {
        notes = min_u64(min_u64(outbox->note_count, WIRE_MAX_NOTES), (capacity - size) / NOTE_SIZE);
        memcpy(bytes + size, outbox->notes + outbox->first_note, notes * NOTE_SIZE);
    }
    wire_write_header(bytes, &outbox->fixed_header, header_for(stream, record_count, notes));
    return notes;
}

/* The link has taken a packet just stamped, so what its header says now counts as said. */
static inline void take_as_sent(struct stream *stream, uint32_t charge, size_t notes)
{
    struct outbox *outbox = &stream->outbox;
    struct credit *credit = &stream->credit;
    credit->received_told = credit->received;
    credit->limit_told = credit->limit_due;
    outbox->header_due = false;
    outbox->header_flags = 0;
    lane_note_progress(stream->lane);
    if (charge == 0 && notes == 0)
        return;
    credit->sent++;
    credit->charged += charge;
    if (notes > 0) {
        lane_nudge_collectives(stream->lane);
        outbox->note_count -= notes;
        outbox->first_note = outbox->note_count > 0 ? outbox->first_note + notes : 0;
    }
    if (unlikely(!list_linked(&stream->watchdog.in_lane)))
        watchdog_watch(stream);
}

bool outbox_promise_note(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    size_t needed = outbox->note_count + outbox->notes_promised + 1;
    if (outbox->first_note + needed > outbox->note_capacity) {
        if (needed > MAX_WAITING_NOTES)
            return false;
        size_t capacity = max_u64(2 * needed, outbox->note_capacity);
        struct wire_note *notes = realloc(outbox->notes, capacity * sizeof *notes);
        if (!notes)
            return false;
        memmove(notes, notes + outbox->first_note, outbox->note_count * sizeof *notes);
        outbox->notes = notes;
        outbox->note_capacity = capacity;
        outbox->first_note = 0;
    }
    outbox->notes_promised++;
    return true;
}

void outbox_forgo_note(struct stream *stream)
{
    stream->outbox.notes_promised--;
}

void outbox_note(struct stream *stream, struct wire_note promised)
{
    struct outbox *outbox = &stream->outbox;
    assert(outbox->notes_promised > 0);
    outbox->notes_promised--;
    outbox->notes[outbox->first_note + outbox->note_count++] = promised;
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
    struct link *link = stream->rail->link;
    int status = link->methods->inject(link, stream->address, bytes, size);
    if (likely(status == 0)) {
        lane_count(stream->lane, PACKETS_INJECTED, 1);
        lane_count(stream->lane, BYTES_INJECTED, size);
    }
    return status;
}

static int send_with_completion(struct packet *packet, size_t notes_size)
{
    struct stream *stream = packet->stream;
    struct link *link = stream->rail->link;
    bool gathers = packet->tail_owner != NULL;
    if (!rail_has_room(stream->rail, stream->posted))
        return PARCEL_EAGAIN;
    if (!packet->pin && rail_pin_locally(stream->rail, packet->bytes, packet->capacity, LINK_SOURCE,
                                         &packet->pin) < 0) {
        stream_lacks(stream, SHORT_OF_PINS);
        return PARCEL_EAGAIN;
    }
    struct link_piece pieces[] = {
        pin_piece(packet->pin, packet->bytes, packet->size + (gathers ? 0 : notes_size)),
        packet->tail, pin_piece(packet->pin, packet->bytes + packet->size, notes_size)};
    size_t count = !gathers ? 1 : notes_size == 0 ? 2 : 3;
    int status = link->methods->send(link, stream->address, pieces, count, &packet->posted.op);
    if (status < 0)
        return status;
    rail_track(stream->rail, &packet->posted, &stream->posted);
    if (packet->record_count > 0)
        watchdog_note_supply(&stream->watchdog);
    lane_count(stream->lane, gathers ? PACKETS_GATHERED : PACKETS_SENT, 1);
    lane_count(stream->lane, gathers ? BYTES_GATHERED : BYTES_SENT,
               packet->size + packet->tail.size + notes_size);
    return 0;
}

/* Notes behind a gathered piece would delay it. */
static size_t end_of_notes(const struct packet *packet)
{
    const struct stream *stream = packet->stream;
    if (packet->tail_owner && stream->rail->link->traits.has_cheap_packets)
        return packet->size;
    return min_u64(packet->capacity, stream->outbox.packet_limit - packet->tail.size);
}

/* Returns false if the link put it off. */
static bool post(struct packet *packet)
{
    struct stream *stream = packet->stream;
    size_t notes =
        stamp(stream, packet->bytes, packet->size, end_of_notes(packet), packet->record_count);
    size_t size = packet->size + notes * NOTE_SIZE;
    bool injects = !packet->tail_owner && size <= stream->rail->link->traits.inject_size;
    int status = injects ? inject(stream, packet->bytes, size)
                         : send_with_completion(packet, notes * NOTE_SIZE);
    if (!stream_link_accepted(stream, status, &stream->outbox.refusals))
        return false;
    packet->sequence = stream->credit.sent;
    packet->notes_size = (uint32_t)(notes * NOTE_SIZE);
    take_as_sent(stream, charge_of(packet), notes);
    packet->is_numbered = stream->credit.sent != packet->sequence;
    stream->outbox.sending_notes += notes > 0;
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
        if (!stream_link_accepted(stream, send_with_completion(packet, packet->notes_size),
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

/* Sends the notes and credit that found no packet of parcels to ride in. */
static void post_control(struct stream *stream)
{
    struct outbox *outbox = &stream->outbox;
    while ((outbox->note_count > 0 && has_credit_for(stream, 0)) || outbox->header_due) {
        size_t notes = min_u64(outbox->note_count, WIRE_MAX_NOTES);
        struct packet *packet =
            packet_create(stream, min_u64(HEADER_SIZE + notes * NOTE_SIZE, outbox->packet_limit));
        if (!packet) {
            stream_lacks(stream, SHORT_OF_MEMORY);
            return;
        }
        if (!post(packet)) {
            packet_destroy(packet);
            return;
        }
    }
    if (outbox->note_count == 0 && list_empty(&outbox->queue))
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
           HEADER_SIZE + 2 * record_size <= stream->rail->link->traits.batch_size;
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
    size_t notes = stamp(stream, bytes, size, stream->outbox.direct_limit, 1);
    if (inject(stream, bytes, size + notes * NOTE_SIZE) < 0)
        return false;
    take_as_sent(stream, wire_charge((uint32_t)record_size, 1), notes);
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
        if (outbox->open && outbox->batch_size < stream->rail->link->traits.batch_size)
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
                   const struct loan *admitted, unsigned char **record)
{
    struct outbox *outbox = &stream->outbox;
    struct packet *packet = outbox->open;
    catch_up(outbox);
    if (!packet || record_size > packet->capacity - packet->size ||
        wire_charge((uint32_t)record_size, 1) > charge_left(stream, packet)) {
        size_t capacity = next_capacity(stream, written);
        size_t cost = cost_of(capacity);
        struct loan loan;
        if (admitted)
            loan = backlog_extend(stream, admitted, cost);
        else if (!backlog_admit(stream, cost, &loan))
            return PARCEL_EAGAIN;
        packet = packet_create(stream, capacity);
        if (!packet) {
            backlog_repay(stream, &loan);
            return PARCEL_ENOMEM;
        }
        packet->loan = loan;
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
    free(stream->outbox.notes);
}
