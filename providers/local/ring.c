/* Writes packets into our segments, and takes them out of our peers'. */
#include "base/clock.h"
#include "local/state.h"

#include <stdlib.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE /* before glibc 2.35; a kernel before 5.14 refuses it harmlessly */
#define MADV_POPULATE_WRITE 23
#endif

#define NARROW_RING (16 * KIB)
#define LARGE_PACKET KIB
#define GAP (2 * KIB)
#define PREFETCHED (8 * KIB + 2 * CACHE_LINE) /* of a packet that has come */
#define PREFETCHED_AHEAD (2 * KIB)            /* of the one after it */
#define WORTH_WATCHING 320
#define WORTH_PREPARING (KIB + CACHE_LINE)

enum { POLLS_PER_CLOCK_READING = 4, CELLS_PER_TURN = 16 };

/* A ring that wraps grows, while the link has few such rings and few enough peers. A host's memory
 * so stays bounded when every rank talks to every other. */
static const struct {
    size_t size, most_rings, most_peers;
} ring_classes[RING_CLASSES] = {
    [RING_MEDIUM] = {256 * KIB, 8, SIZE_MAX}, [RING_WIDE] = {SEGMENT_BYTES, 4, 32}};

/* ---- Room ---- */

/* As a running total. A packet never wraps around the end, nor onto itself in a narrow ring. */
static uint32_t place_for(const struct outbound *outbound, size_t size)
{
    uint32_t offset = outbound->bytes_sent % SEGMENT_BYTES;
    return offset + size <= outbound->ring_size || offset < size
               ? outbound->bytes_sent
               : outbound->bytes_sent - offset + (uint32_t)SEGMENT_BYTES;
}

static bool has_room(const struct outbound *outbound, uint32_t place, size_t size)
{
    return outbound->cells_sent != outbound->cells_allowed &&
           (size <= CELL_BYTES ||
            (int32_t)(outbound->bytes_allowed - segment_after(place, size)) >= 0);
}

/* Its pages are made at once, which is cheaper than a fault for each. */
static void grow(struct local *local, struct outbound *outbound)
{
    enum ring_class next = outbound->ring_size == NARROW_RING ? RING_MEDIUM : RING_WIDE;
    if (outbound->ring_size == SEGMENT_BYTES ||
        local->grown_rings[next] == ring_classes[next].most_rings ||
        local->outbound_count > ring_classes[next].most_peers)
        return;
    local->grown_rings[next]++;
    outbound->ring_size = (uint32_t)ring_classes[next].size;
    madvise(outbound->segment, offsetof(struct segment, bytes) + outbound->ring_size,
            MADV_POPULATE_WRITE);
}

void ring_end(const struct outbound *outbound)
{
    for (int index = 0; index < RING_CLASSES; index++)
        outbound->local->grown_rings[index] -= outbound->ring_size >= ring_classes[index].size;
}

/* The consumer's totals are read only when the last ones seen have been used up. A false one can do
 * no more than garble what that consumer gets. */
OUT_OF_LINE static int find_room(struct outbound *outbound, size_t size, uint32_t *place)
{
    int status = outbound->segment ? 0 : connections_dial(outbound->local, outbound);
    if (status < 0)
        return status;
    outbound->ring_size = (uint32_t)max_u64(outbound->ring_size, NARROW_RING);
    if (size >= LARGE_PACKET && place_for(outbound, size) != outbound->bytes_sent)
        grow(outbound->local, outbound);
    struct segment *segment = outbound->segment;
    uint32_t cells_taken = atomic_load_explicit(&segment->cells_taken, memory_order_acquire);
    outbound->connection->delivered = cells_taken;
    outbound->cells_allowed = cells_taken + SEGMENT_CELLS;
    outbound->bytes_allowed =
        atomic_load_explicit(&segment->bytes_taken, memory_order_acquire) + (uint32_t)SEGMENT_BYTES;
    *place = place_for(outbound, size);
    if (has_room(outbound, *place, size))
        return 0;
    *place = OVERFLOW_PLACE;
    return cells_taken == outbound->cells_sent ? 0 : PARCEL_EAGAIN;
}

/* ---- Writing ---- */

static inline struct cell *free_cell(const struct outbound *outbound)
{
    return &outbound->segment->cells[outbound->cells_sent % SEGMENT_CELLS];
}

OUT_OF_LINE static int reserve_bytes(struct outbound *outbound, size_t size, unsigned char **packet)
{
    uint32_t place = place_for(outbound, size);
    int status = likely(place == outbound->bytes_sent && has_room(outbound, place, size))
                     ? 0
                     : find_room(outbound, size, &place);
    if (status < 0)
        return status;
    outbound->reserved_place = place;
    *packet = size <= CELL_BYTES        ? free_cell(outbound)->bytes
              : place == OVERFLOW_PLACE ? outbound->segment->overflow
                                        : segment_at(outbound->segment, place);
    return 0;
}

int local_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    struct outbound *outbound = outbound_at(to);
    (void)link;
    if (size > CELL_BYTES || unlikely(outbound->cells_sent == outbound->cells_allowed))
        return reserve_bytes(outbound, size, packet);
    *packet = free_cell(outbound)->bytes;
    return 0;
}

void local_fill(struct link *link, unsigned char *at, const void *from, size_t size)
{
    copy_to_share(at, from, size, size >= local_of(link)->bypasses_cache_from);
}

/* Whole lines are overwritten without being fetched, but a packet's first and last are not. So
 * those of the next are fetched now, on the guess that it will be of the same size. The gap keeps
 * the consumer's prefetchers from taking them back. */
static void prepare_for_next(struct outbound *outbound, size_t size)
{
    outbound->bytes_sent += (uint32_t)GAP;
    const unsigned char *next = segment_at(outbound->segment, outbound->bytes_sent);
    cpu_prefetch_for_writing(next);
    cpu_prefetch_for_writing(next + size - 1);
}

int local_commit(struct link *link, uint64_t to, size_t size)
{
    struct outbound *outbound = outbound_at(to);
    struct cell *cell = free_cell(outbound);
    (void)link;
    if (size > CELL_BYTES)
        atomic_store_explicit(&cell->place, outbound->reserved_place, memory_order_relaxed);
    outbound->last_size = (uint32_t)size;
    outbound->connection->sent = ++outbound->cells_sent;
    atomic_store_explicit(&cell->mark, (uint64_t)size << 32 | outbound->cells_sent,
                          memory_order_release);
    if (size > CELL_BYTES && likely(outbound->reserved_place != OVERFLOW_PLACE)) {
        outbound->bytes_sent = segment_after(outbound->reserved_place, size);
        if (size >= LARGE_PACKET && outbound->ring_size > NARROW_RING)
            prepare_for_next(outbound, size);
    }
    bells_ring_if_wanted(outbound);
    return 0;
}

/* It is answered once the consumer has taken an empty cell, or the cells that leave no room for
 * one. */
void local_probe(struct link *link, uint64_t to)
{
    struct outbound *outbound = outbound_at(to);
    if (!outbound->is_probing && local_reserve(link, to, 0, &(unsigned char *){NULL}) == 0)
        local_commit(link, to, 0);
    else if (outbound->segment)
        bells_ring_if_wanted(outbound);
    else
        return;
    outbound->is_probing = true;
    outbound->probed = outbound->cells_sent;
    local_await_peer(outbound);
}

/* ---- Reading ---- */

static inline bool has_come(const struct inbound *inbound, uint64_t mark)
{
    return (uint32_t)mark == inbound->cells_taken + 1;
}

static inline bool is_asked_to_serve(const struct inbound *inbound)
{
    return atomic_load_explicit(&inbound->segment->bounces_asked, memory_order_relaxed) !=
           inbound->bounces_answered;
}

bool ring_has_work(const struct inbound *inbound)
{
    return has_come(inbound, atomic_load_explicit(&inbound->cell->mark, memory_order_acquire)) ||
           is_asked_to_serve(inbound);
}

/* The answer to a lone packet is likely to be like the last, so its lines are taken from the peer's
 * cache while it is being made. */
static inline void prepare_for_answer(struct outbound *outbound)
{
    size_t size = outbound->last_size;
    outbound->last_size = 0;
    if (size <= sizeof(uint64_t) || size > WORTH_PREPARING) /* an ack says nothing of the next */
        return;
    const struct cell *cell = free_cell(outbound);
    const unsigned char *bytes =
        size <= CELL_BYTES ? cell->bytes : segment_at(outbound->segment, outbound->bytes_sent);
    for (size_t offset = 0; size > FIRST_LINE_BYTES && offset < size; offset += CACHE_LINE)
        cpu_prefetch_for_writing(bytes + offset);
    cpu_prefetch_for_writing(cell);
}

/* That must not be much too soon, or the peer's polls take them back first. So it is done before or
 * after the handler, as the last answer came. */
static inline void before_lone_packet(struct outbound *outbound)
{
    outbound->cells_before_handler = outbound->cells_sent;
    if (outbound->answers_in_handler)
        prepare_for_answer(outbound);
}

OUT_OF_LINE static void after_lone_packet(const struct link_packet *packet)
{
    struct outbound *outbound = outbound_at(packet->from->address);
    outbound->answers_in_handler = outbound->cells_sent != outbound->cells_before_handler;
    if (!outbound->answers_in_handler)
        prepare_for_answer(outbound);
}

static inline void prefetch_bytes(const unsigned char *bytes, size_t size)
{
#pragma GCC unroll 1 /* unrolled, as Clang would have it, a stream is up to a sixth slower */
    for (size_t offset = 0; offset < size; offset += CACHE_LINE)
        __builtin_prefetch(bytes + offset);
}

/* In a stream, the next packet starts to cross while the core finishes with this one. */
static inline void prefetch_next(const struct inbound *inbound)
{
    uint64_t mark = atomic_load_explicit(&inbound->cell->mark, memory_order_acquire);
    if (has_come(inbound, mark) && mark >> 32 > CELL_BYTES)
        prefetch_bytes(segment_at(inbound->segment, inbound->cell->place),
                       min_u64(mark >> 32, PREFETCHED_AHEAD));
}

/* For a packet that was not in its cell. */
OUT_OF_LINE static void free_bytes(struct local_packet *mine)
{
    struct inbound *inbound = mine->inbound;
    if (mine->packet.is_alone)
        after_lone_packet(&mine->packet);
    else if (inbound)
        prefetch_next(inbound);
    if (unlikely(!inbound))
        free(mine->packet.data);
    else if (--inbound->lent == 0)
        atomic_store_explicit(&inbound->segment->bytes_taken, inbound->bytes_seen,
                              memory_order_release);
    mine->packet.data = mine->bytes;
}

void local_recycle(struct link *link, struct link_packet *packet)
{
    struct local_packet *mine = container_of(packet, struct local_packet, packet);
    mine->next_spare = local_of(link)->spare;
    local_of(link)->spare = mine;
    if (packet->data != mine->bytes)
        free_bytes(mine);
    else if (packet->is_alone)
        after_lone_packet(packet);
}

/* The next poll starts with an inbound that has had work, until it has had a fair turn. */
static inline void start_from(struct local *local, struct list *node)
{
    if (likely(local->hot_count == 1) || node == &local->hot)
        return;
    list_remove(&local->hot);
    list_insert_before(node, &local->hot);
}

static inline void end_turn(struct local *local, struct inbound *inbound)
{
    local->polls_until_clock--;
    start_from(local, inbound->in_polled.next);
}

/* Makes an event of the first spare packet, which has the bytes of the inbound's cell. */
static IN_LINE int finish_cell(struct local *local, struct inbound *inbound, size_t size,
                               struct link_event *event)
{
    struct local_packet *packet = local->spare;
    struct segment *segment = inbound->segment;
    uint32_t taken = ++inbound->cells_taken;
    packet->packet.size = size;
    packet->packet.from = inbound->connection;
    inbound->cell = &segment->cells[taken % SEGMENT_CELLS];
    atomic_store_explicit(&segment->cells_taken, taken, memory_order_release);
    atomic_store_explicit(&local->link.has_woken_a_peer, false, memory_order_relaxed);
    /* A packet that ends a spell of idle polls is seldom followed. */
    *event = (struct link_event){&packet->packet,
                                 .is_alone = local->idle_polls > 1 && size > sizeof(uint64_t)};
    if (event->is_alone)
        before_lone_packet(outbound_at(inbound->connection->address));
    local->spare = packet->next_spare;
    local->idle_polls = 0;
    if (unlikely(taken % CELLS_PER_TURN == 0))
        end_turn(local, inbound);
    else
        start_from(local, &inbound->in_polled);
    return 1;
}

/* The packet's first lines cross to our cache while the core finds their handler. In a stream, so
 * do the cells that follow. */
static inline void prefetch_packet(const struct local *local, const struct inbound *inbound,
                                   const unsigned char *bytes, size_t size)
{
    for (uint32_t later = 1; later <= 2 && local->idle_polls == 0; later++)
        __builtin_prefetch(
            &inbound->segment->cells[(inbound->cells_taken + later) % SEGMENT_CELLS]);
    prefetch_bytes(bytes, min_u64(size, PREFETCHED));
}

/* For a packet that is not in its cell. An impossible one is passed on empty, to be refused. */
OUT_OF_LINE static int take_bytes(struct local *local, struct inbound *inbound, size_t size,
                                  struct link_event *event)
{
    uint32_t place = atomic_load_explicit(&inbound->cell->place, memory_order_relaxed);
    unsigned char *bytes = segment_at(inbound->segment, place);
    bool is_in_ring = place % CACHE_LINE == 0 && place % SEGMENT_BYTES + size <= SEGMENT_BYTES;
    if (unlikely(size > LOCAL_MAX_PACKET || (!is_in_ring && place != OVERFLOW_PLACE)))
        return finish_cell(local, inbound, 0, event);
    if (likely(is_in_ring)) {
        prefetch_packet(local, inbound, bytes, size);
        inbound->lent++;
        inbound->bytes_seen = segment_after(place, size);
        local->expected = segment_at(inbound->segment, inbound->bytes_seen);
        local->expected_size = size <= WORTH_WATCHING ? size : 0;
    } else if ((bytes = malloc(size)) != NULL) {
        memcpy(bytes, inbound->segment->overflow, size);
    } else {
        end_turn(local, inbound);
        return 0;
    }
    local->spare->inbound = is_in_ring ? inbound : NULL;
    local->spare->packet.data = bytes;
    return finish_cell(local, inbound, size, event);
}

/* A small packet is copied, so that a slow handler never holds the cells up. */
static IN_LINE int take_cell(struct local *local, struct inbound *inbound, size_t size,
                             struct link_event *event)
{
    if (likely(size <= FIRST_LINE_BYTES))
        memcpy(local->spare->bytes, inbound->cell->bytes, FIRST_LINE_BYTES);
    else if (size <= CELL_BYTES)
        memcpy(local->spare->bytes, inbound->cell->bytes, CELL_BYTES);
    else
        return take_bytes(local, inbound, size, event);
    return finish_cell(local, inbound, size, event);
}

/* For a read to serve, a probe, or a packet that has no spare. Returns 0 if memory is short. */
OUT_OF_LINE static int take_slowly(struct local *local, struct inbound *inbound, uint64_t mark,
                                   struct link_event *event)
{
    bool serves = is_asked_to_serve(inbound);
    *event = (struct link_event){0};
    if (serves)
        serving_answer(local, inbound);
    if (!local->spare && (local->spare = calloc(1, sizeof *local->spare)) != NULL)
        local->spare->packet.data = local->spare->bytes;
    bool has_taken =
        has_come(inbound, mark) && local->spare && take_cell(local, inbound, mark >> 32, event);
    if (has_taken && mark >> 32 == 0) {
        local_recycle(&local->link, event->packet);
        event->packet = NULL;
    }
    end_turn(local, inbound);
    return serves || has_taken;
}

static IN_LINE int poll_inbounds(struct local *local, struct link_event *event)
{
    for (struct list *node = local->hot.next; node != &local->hot; node = node->next) {
        struct inbound *inbound = container_of(node, struct inbound, in_polled);
        uint64_t mark = atomic_load_explicit(&inbound->cell->mark, memory_order_acquire);
        if (unlikely(is_asked_to_serve(inbound)))
            return take_slowly(local, inbound, mark, event);
        if (has_come(inbound, mark))
            return likely(local->spare && mark >> 32 > 0)
                       ? take_cell(local, inbound, mark >> 32, event)
                       : take_slowly(local, inbound, mark, event);
    }
    /* The expected packet's lines then cross together with its cell, and not after it. */
    prefetch_bytes(local->expected, local->expected_size);
    local->idle_polls += !local->has_reads;
    local->polls_until_clock--;
    return 0;
}

/* Reads and packets take turns to go first. */
OUT_OF_LINE static int poll_with_reads(struct local *local, struct link_event *event)
{
    local->reads_go_first = !local->reads_go_first;
    return (local->reads_go_first && local_advance_reads(local, event)) ||
           poll_inbounds(local, event) ||
           (!local->reads_go_first && local_advance_reads(local, event));
}

static IN_LINE int poll_all(struct local *local, struct link_event *event)
{
    return unlikely(local->has_reads) ? poll_with_reads(local, event) : poll_inbounds(local, event);
}

/* The clock is for callers that poll seldom. */
OUT_OF_LINE static int look_if_due_and_poll(struct local *local, struct link_event *event)
{
    bool is_late = clock_roughly_now() != local->looked_at;
    local->polls_until_look -= min_u64(local->polls_until_look, POLLS_PER_CLOCK_READING);
    local->polls_until_clock = POLLS_PER_CLOCK_READING;
    if (unlikely(is_late || local->polls_until_look == 0)) {
        connections_look(local);
        local->expected_size = 0;
        if (is_late || local->polls_until_look == 0)
            local->polls_until_clock = 0;
    }
    return poll_all(local, event);
}

int local_poll(struct link *link, struct link_event *event, int most)
{
    struct local *local = local_of(link);
    (void)most;
    return unlikely(local->polls_until_clock <= 0) ? look_if_due_and_poll(local, event)
                                                   : poll_all(local, event);
}
