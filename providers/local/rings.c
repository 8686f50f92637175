/* The data path: packets into our segments, and out of our peers'. */
#include "local/rings.h"

#include "base/clock.h"
#include "local/connections.h"
#include "local/reads.h"
#include "local/serving.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MOST_BUFFERS = 256,
    POLLS_PER_CLOCK_READING = 4,
    GLANCES_PER_LINGER = 24,
    PARTS_PER_TIMING = 7,
    MOST_WIDE_RINGS = 4, /* with more busy peers, the narrow ones together outgrow the cache */
};
#ifndef MADV_POPULATE_WRITE /* before glibc 2.35; a kernel before 5.14 refuses it harmlessly */
#define MADV_POPULATE_WRITE 23
#endif
#define WORTH_A_WIDE_RING KIB
#define BYTES_PER_TURN (16 * KIB)

/* ---- Sending ---- */

/* As a running total. A packet never wraps around the end. */
static uint32_t place_for(const struct outbound *outbound, size_t size)
{
    uint32_t offset = outbound->bytes_sent % SEGMENT_BYTES;
    return offset + size <= (outbound->is_wide ? SEGMENT_BYTES : NARROW_BYTES)
               ? outbound->bytes_sent
               : outbound->bytes_sent - offset + (uint32_t)SEGMENT_BYTES;
}

static bool has_room(const struct outbound *outbound, size_t size)
{
    uint32_t end = segment_after(place_for(outbound, size), size);
    return (size_t)(outbound->cells_allowed - outbound->cells_sent) * PART_SIZE >= size &&
           (size <= CELL_BYTES || (int32_t)(outbound->bytes_allowed - end) >= 0);
}

/* The consumer's totals are read only when the last ones seen have been used up. A false one can do
 * no more than garble what that consumer gets. */
static int find_room(struct local *local, struct outbound *outbound, size_t size)
{
    int status = outbound->segment ? 0 : connections_dial(local, outbound);
    if (status < 0)
        return status;
    struct segment *segment = outbound->segment;
    outbound->cells_allowed =
        atomic_load_explicit(&segment->cells_taken, memory_order_acquire) + SEGMENT_CELLS;
    outbound->bytes_allowed =
        atomic_load_explicit(&segment->bytes_taken, memory_order_acquire) + (uint32_t)SEGMENT_BYTES;
    return has_room(outbound, size) ? 0 : PARCEL_EAGAIN;
}

static inline struct cell *free_cell(const struct outbound *outbound)
{
    return &outbound->segment->cells[outbound->cells_sent % SEGMENT_CELLS];
}

static inline void publish(struct outbound *outbound, size_t size)
{
    struct cell *cell = free_cell(outbound);
    atomic_store_explicit(&cell->mark, (uint64_t)size << 32 | ++outbound->cells_sent,
                          memory_order_release);
}

/* Moves the next `size` bytes of the pieces. */
static void gather(unsigned char *to, struct link_piece pieces[LINK_MAX_PIECES], size_t size)
{
    for (struct link_piece *piece = pieces; size > 0; piece++) {
        size_t some = min_u64(piece->size, size);
        to = mempcpy(to, piece->data, some);
        piece->data = (unsigned char *)piece->data + some;
        piece->size -= some;
        size -= some;
    }
}

/* Its pages are made at once, or their faults would pass for the cost of copying. */
static void widen(struct local *local, struct outbound *outbound)
{
    outbound->is_wide = true;
    local->wide_count++;
    madvise(outbound->segment, sizeof *outbound->segment, MADV_POPULATE_WRITE);
}

static uint32_t claim_place(struct local *local, struct outbound *outbound, size_t size)
{
    uint32_t place = place_for(outbound, size);
    if (place != outbound->bytes_sent && !outbound->is_wide && size >= WORTH_A_WIDE_RING &&
        local->wide_count < MOST_WIDE_RINGS)
        widen(local, outbound);
    return place;
}

static void put_parts(struct local *local, struct outbound *outbound, struct link_piece *pieces,
                      size_t size)
{
    struct segment *segment = outbound->segment;
    uint32_t place = claim_place(local, outbound, size);
    for (size_t done = 0; done < size; done += PART_SIZE) {
        struct part part = {place + (uint32_t)done, (uint32_t)min_u64(size - done, PART_SIZE), 0};
        bool is_timed = is_middling(part.size) &&
                        (atomic_load_explicit(&segment->advice, memory_order_relaxed) ||
                         ++outbound->middling_parts % PARTS_PER_TIMING == 0);
        uint64_t start = is_timed ? clock_now() : 0;
        gather(segment->bytes + part.place % SEGMENT_BYTES, pieces, part.size);
        if (is_timed)
            part.nanoseconds = (uint32_t)(clock_now() - start);
        free_cell(outbound)->part = part;
        publish(outbound, size);
    }
    outbound->bytes_sent = segment_after(place, size);
}

/* The next packet is likely to be as large, and need not then wait for its lines one by one. */
static void claim_lines(const struct outbound *outbound, size_t size)
{
    const unsigned char *next =
        outbound->segment->bytes + place_for(outbound, size) % SEGMENT_BYTES;
    for (size_t offset = 0; offset < min_u64(size, PART_SIZE); offset += CACHE_LINE)
        cpu_prefetch_for_writing(next + offset);
}

int local_send(struct link *link, uint64_t to, const struct link_piece *given, size_t count,
               struct link_op *op)
{
    struct outbound *outbound = outbound_at(to);
    struct link_piece pieces[LINK_MAX_PIECES] = {0};
    size_t size = link_size_of(given, count);
    (void)op;
    for (size_t i = 0; i < count; i++)
        pieces[i] = given[i];
    int status = has_room(outbound, size) ? 0 : find_room(local_of(link), outbound, size);
    if (status < 0)
        return status;
    if (size > CELL_BYTES) {
        put_parts(local_of(link), outbound, pieces, size);
    } else {
        gather(free_cell(outbound)->bytes, pieces, size);
        publish(outbound, size);
    }
    connections_ring_if_wanted(outbound);
    if (size > CELL_BYTES)
        claim_lines(outbound, size);
    return LINK_DONE;
}

__attribute__((noinline)) static int reserve_slowly(struct local *local, struct outbound *outbound,
                                                    size_t size, unsigned char **packet)
{
    int status = has_room(outbound, size) ? 0 : find_room(local, outbound, size);
    if (status < 0)
        return status;
    *packet = free_cell(outbound)->bytes;
    if (size > CELL_BYTES) {
        outbound->reserved_place = claim_place(local, outbound, size);
        *packet = outbound->segment->bytes + outbound->reserved_place % SEGMENT_BYTES;
    }
    return 0;
}

int local_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    struct outbound *outbound = outbound_at(to);
    if (unlikely(size > CELL_BYTES || outbound->cells_sent == outbound->cells_allowed))
        return reserve_slowly(local_of(link), outbound, size, packet);
    *packet = free_cell(outbound)->bytes;
    return 0;
}

__attribute__((noinline)) static int commit_part(struct outbound *outbound, size_t size)
{
    free_cell(outbound)->part = (struct part){outbound->reserved_place, (uint32_t)size, 0};
    outbound->bytes_sent = segment_after(outbound->reserved_place, size);
    publish(outbound, size);
    connections_ring_if_wanted(outbound);
    claim_lines(outbound, size);
    return 0;
}

int local_commit(struct link *link, uint64_t to, size_t size)
{
    struct outbound *outbound = outbound_at(to);
    if (unlikely(size > CELL_BYTES))
        return commit_part(outbound, size);
    publish(outbound, size);
    local_of(link)->last_told = outbound;
    connections_ring_if_wanted(outbound);
    return 0;
}

bool local_prefers_read(struct link *link, uint64_t to, size_t size)
{
    struct outbound *outbound = outbound_at(to);
    return local_of(link)->request.packet_size == 0 && outbound->segment &&
           selection_choose_read(
               atomic_load_explicit(&outbound->segment->advice, memory_order_relaxed), size,
               &outbound->middling_pieces);
}

/* ---- Receiving ---- */

__attribute__((noinline)) static bool add_buffer(struct local *local)
{
    struct local_buffer *buffer =
        local->buffer_count < MOST_BUFFERS ? aligned_alloc(CACHE_LINE, sizeof *buffer) : NULL;
    if (!buffer)
        return false;
    buffer->packet.data = buffer->bytes;
    buffer->next_spare = NULL;
    buffer->next = local->buffers;
    local->spare = local->buffers = buffer;
    local->buffer_count++;
    return true;
}

void local_recycle(struct link *link, struct link_packet *packet)
{
    local_give_buffer(local_of(link), container_of(packet, struct local_buffer, packet));
}

/* Returns whether the packet is now whole. An impossible one is passed on empty, to be counted as
 * malformed. */
__attribute__((noinline)) static bool take_part(struct inbound *inbound, struct link_packet *packet,
                                                size_t size)
{
    struct segment *segment = inbound->segment;
    const volatile struct part *shared = &next_cell(inbound)->part;
    struct part part = {shared->place, shared->size, shared->nanoseconds};
    size_t offset = part.place % SEGMENT_BYTES;
    if (size > LOCAL_MAX_PACKET || packet->size + part.size > size ||
        offset + part.size > SEGMENT_BYTES) {
        packet->size = 0;
        return true;
    }
    uint64_t start = part.nanoseconds > 0 && is_middling(part.size) ? clock_now() : 0;
    memcpy(packet->data + packet->size, segment->bytes + offset, part.size);
    if (start) {
        selection_sample_copy(&inbound->selection, part.size,
                              part.nanoseconds + clock_now() - start);
        inbound_advise(inbound);
    }
    atomic_store_explicit(&segment->bytes_taken, segment_after(part.place, part.size),
                          memory_order_release);
    packet->size += part.size;
    return packet->size == size;
}

/* Returns the packet once it is whole. It is copied out, so that the producer cannot change it
 * after it has been checked. */
static inline struct link_packet *take_cell(struct local *local, struct inbound *inbound,
                                            size_t size)
{
    struct local_buffer *buffer = inbound->filling;
    if (likely(!buffer)) {
        buffer = local->spare;
        local->spare = buffer->next_spare;
        buffer->packet.size = 0;
    }
    atomic_store_explicit(&local->link.has_woken_a_peer, false, memory_order_relaxed);
    inbound->filling = NULL;
    if (likely(size <= CELL_BYTES)) {
        buffer->packet.size = size;
        const unsigned char *bytes = next_cell(inbound)->bytes;
        if (likely(size <= FIRST_LINE_BYTES))
            memcpy(buffer->bytes, bytes, FIRST_LINE_BYTES);
        else
            memcpy(buffer->bytes, bytes, CELL_BYTES);
    } else if (!take_part(inbound, &buffer->packet, size)) {
        inbound->filling = buffer;
    }
    atomic_store_explicit(&inbound->segment->cells_taken, ++inbound->cells_taken,
                          memory_order_release);
    return inbound->filling ? NULL : &buffer->packet;
}

static inline struct link_event *poll_inbound(struct local *local, struct inbound *inbound,
                                              struct link_event *event,
                                              const struct link_event *end)
{
    uint64_t mark = 0;
    /* More at once would push the first out of the cache before it is handled. */
    for (size_t bytes = 0; event < end && (mark = next_mark(inbound)) != 0;
         bytes += min_u64(mark >> 32, PART_SIZE)) {
        if (bytes >= BYTES_PER_TURN ||
            (unlikely(!local->spare) && !inbound->filling && !add_buffer(local)))
            break;
        *event++ = (struct link_event){.packet = take_cell(local, inbound, mark >> 32)};
        /* Looking at the next cell can miss the cache, and a packet after a gap
         * is seldom followed. */
        if (inbound->was_empty)
            break;
    }
    inbound->was_empty = mark == 0;
    if (unlikely(inbound->has_hung_up) && mark == 0) {
        connections_drop(local, inbound);
    } else if (unlikely(serving_is_wanted(inbound))) {
        serving_answer(local, inbound);
        if (event < end)
            *event++ = (struct link_event){0};
    }
    return event;
}

__attribute__((noinline)) static int take_finished(struct local *local, struct link_event *events,
                                                   int most)
{
    int count = 0;
    if (reads_advance(local))
        events[count++] = (struct link_event){0};
    while (count < most && !list_empty(&local->finished)) {
        struct link_op *op = container_of(list_pop(&local->finished), struct link_op, in_link);
        events[count++] = (struct link_event){.op = op, .status = local_op_of(op)->status};
        if (local_op_of(op)->status < 0)
            break;
    }
    return count;
}

/* In a conversation, the answer's cell can be on its way here while the handler runs. */
static inline void expect_to_answer(const struct local *local, const struct inbound *inbound)
{
    if (local->last_told && local->last_told->inbound == inbound)
        cpu_prefetch_for_writing(free_cell(local->last_told)->bytes);
}

/* A packet is seen sooner from this loop than from the caller's, which is many times longer.
 * Returns a small packet that came once every segment had been found empty. */
static inline struct link_packet *linger(struct local *local)
{
    struct list *node = &local->hot;
    for (size_t glances = 0; glances < GLANCES_PER_LINGER; glances++) {
        node = node->next == &local->hot ? local->hot.next : node->next;
        struct inbound *inbound = container_of(node, struct inbound, in_hot);
        bool may_take = glances >= local->hot_count && local->spare && !inbound->filling;
        inbound->was_empty |= may_take;
        uint64_t mark = next_mark(inbound);
        if (mark && may_take && mark >> 32 <= CELL_BYTES) {
            expect_to_answer(local, inbound);
            return take_cell(local, inbound, mark >> 32);
        }
        if (mark || serving_is_wanted(inbound))
            return NULL;
        cpu_relax(); /* which also spares a flush of the pipeline when the cell does change */
    }
    return NULL;
}

static bool has_reads_or_ends(const struct local *local)
{
    return !list_empty(&local->finished) || !list_empty(&local->reading);
}

__attribute__((noinline)) static int take_all(struct local *local, struct link_event *events,
                                              int most)
{
    struct link_event *event = events;
    if (unlikely(has_reads_or_ends(local))) {
        event += take_finished(local, events, (most + 1) / 2);
        if (event == events + most || (event > events && event[-1].status < 0))
            return (int)(event - events);
    }
    list_each (node, &local->hot) {
        event =
            poll_inbound(local, container_of(node, struct inbound, in_hot), event, events + most);
        if (event == events + most) { /* the next poll starts with those that had no turn */
            if (node_after != &local->hot) {
                list_remove(&local->hot);
                list_insert_before(node_after, &local->hot);
            }
            break;
        }
    }
    return (int)(event - events);
}

int local_poll(struct link *link, struct link_event *events, int most)
{
    struct local *local = local_of(link);
    bool may_linger = link->may_linger;
    link->may_linger = false;
    /* The clock is for callers that poll seldom. */
    if (--local->polls_until_look % POLLS_PER_CLOCK_READING == 0 &&
        unlikely(local->polls_until_look == 0 || clock_roughly_now() != local->looked_at))
        connections_look(local);
    *events = (struct link_event){0};
    if (may_linger && local->hot_count > 0 && !has_reads_or_ends(local) &&
        (events->packet = linger(local)) != NULL)
        return 1;
    return take_all(local, events, most);
}

/* ---- Sleeping ---- */

bool local_arm(struct link *link)
{
    struct local *local = local_of(link);
    link->is_disarmed = false;
    link->has_woken_a_peer = false;
    link->needs_naps = local->is_short || !list_empty(&local->reading);
    local->polls_until_look = 1;
    list_each (node, &local->hot)
        if (!connections_ask_for_bell(container_of(node, struct inbound, in_hot)))
            return false;
    return list_empty(&local->finished);
}
