/* Writes packets into our segments. */
#include "local/producer.h"

#include "base/clock.h"
#include "local/bells.h"
#include "local/connections.h"

#include <string.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE /* before glibc 2.35; a kernel before 5.14 refuses it harmlessly */
#define MADV_POPULATE_WRITE 23
#endif

#define NARROW_RING (16 * KIB)
#define WORTH_GROWING KIB /* a packet's size */
#define WORTH_MAPPING (4 * KIB)
/* Between cores that share no cache, the kernel's one copy beats the ring's two from this size. */
#define WORTH_CMA (32 * KIB)

/* Writing to the ring is this slow between such cores, and the scheduler can change which we have.
 */
enum { SLOW_NANOSECONDS_PER_KIB = 150, PIECES_PER_TRIAL = 61 };

/* A ring that wraps grows, while the link has few such rings and few enough peers. A host's
 * memory so stays bounded when every rank talks to every other. */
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

static bool has_room(const struct outbound *outbound, size_t size)
{
    uint32_t end = segment_after(place_for(outbound, size), size);
    return (size_t)(outbound->cells_allowed - outbound->cells_sent) * PART_SIZE >= size &&
           (size <= CELL_BYTES || (int32_t)(outbound->bytes_allowed - end) >= 0);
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

int producer_begin(struct outbound *outbound)
{
    if (outbound->segment)
        return 0;
    outbound->ring_size = NARROW_RING;
    return connections_dial(outbound->local, outbound);
}

void producer_end(const struct outbound *outbound)
{
    for (int index = 0; index < RING_CLASSES; index++)
        outbound->local->grown_rings[index] -= outbound->ring_size >= ring_classes[index].size;
}

/* The consumer's totals are read only when the last ones seen have been used up. A false one can do
 * no more than garble what that consumer gets. */
__attribute__((noinline)) static int find_room(struct outbound *outbound, size_t size,
                                               uint32_t *place)
{
    int status = producer_begin(outbound);
    if (status < 0)
        return status;
    if (size >= WORTH_GROWING && place_for(outbound, size) != outbound->bytes_sent)
        grow(outbound->local, outbound);
    struct segment *segment = outbound->segment;
    uint32_t cells_taken = atomic_load_explicit(&segment->cells_taken, memory_order_acquire);
    outbound->cells_allowed = cells_taken + SEGMENT_CELLS;
    outbound->bytes_allowed =
        atomic_load_explicit(&segment->bytes_taken, memory_order_acquire) + (uint32_t)SEGMENT_BYTES;
    *place = has_room(outbound, size) ? place_for(outbound, size) : OVERFLOW_PLACE;
    return *place != OVERFLOW_PLACE || cells_taken == outbound->cells_sent ? 0 : PARCEL_EAGAIN;
}

static inline int claim_room(struct outbound *outbound, size_t size, uint32_t *place)
{
    *place = place_for(outbound, size);
    return likely(*place == outbound->bytes_sent && has_room(outbound, size))
               ? 0
               : find_room(outbound, size, place);
}

static unsigned char *bytes_at(const struct outbound *outbound, uint32_t place)
{
    return place == OVERFLOW_PLACE ? outbound->segment->overflow
                                   : outbound->segment->bytes + place % SEGMENT_BYTES;
}

/* ---- Writing ---- */

static inline void publish(struct outbound *outbound, size_t size)
{
    struct cell *cell = free_cell(outbound);
    atomic_store_explicit(&cell->mark, (uint64_t)size << 32 | ++outbound->cells_sent,
                          memory_order_release);
}

static void publish_part(struct outbound *outbound, uint32_t place, size_t written, size_t size)
{
    free_cell(outbound)->part = (struct part){place, (uint32_t)written};
    publish(outbound, size);
}

static void publish_last_part(struct outbound *outbound, uint32_t place, size_t size)
{
    publish_part(outbound, place, size, size);
    bells_ring_if_wanted(outbound);
    if (place == OVERFLOW_PLACE)
        return;
    outbound->bytes_sent = segment_after(place, size);
    /* The next packet is likely to be as large, and need not then wait for its lines one by one. */
    const unsigned char *next = bytes_at(outbound, place_for(outbound, size));
    for (size_t offset = 0; offset < min_u64(size, 2 * PART_SIZE); offset += CACHE_LINE)
        cpu_prefetch_for_writing(next + offset);
}

/* One sample can only double the estimate, since it may include an interruption. */
static void time_write(struct outbound *outbound, size_t size, uint64_t nanoseconds)
{
    uint64_t cost = outbound->nanoseconds_per_kib;
    outbound->nanoseconds_per_kib = (cost + min_u64(nanoseconds * KIB / size, 2 * cost + 16)) / 2;
}

int local_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
               struct link_op *op)
{
    struct outbound *outbound = outbound_at(to);
    size_t size = link_size_of(pieces, count);
    uint32_t place = 0;
    (void)link, (void)op;
    int status = claim_room(outbound, size, &place);
    if (status < 0)
        return status;
    uint64_t began = size >= WORTH_CMA ? clock_now() : 0;
    unsigned char *start =
        size <= CELL_BYTES ? free_cell(outbound)->bytes : bytes_at(outbound, place);
    size_t written = 0;
    for (const struct link_piece *piece = pieces; piece < pieces + count; piece++)
        for (size_t done = 0, some = 0; done < piece->size; done += some) {
            some = min_u64(piece->size - done, PART_SIZE - written % PART_SIZE);
            memcpy(start + written, (const unsigned char *)piece->data + done, some);
            written += some;
            if (written % PART_SIZE == 0 && written < size)
                publish_part(outbound, place, written, size);
        }
    if (size > CELL_BYTES) {
        publish_last_part(outbound, place, size);
    } else {
        publish(outbound, size);
        bells_ring_if_wanted(outbound);
    }
    if (began)
        time_write(outbound, size, clock_now() - began);
    return LINK_DONE;
}

__attribute__((noinline)) static int reserve_slowly(struct outbound *outbound, size_t size,
                                                    unsigned char **packet)
{
    int status = claim_room(outbound, size, &outbound->reserved_place);
    if (status == 0)
        *packet = size <= CELL_BYTES ? free_cell(outbound)->bytes
                                     : bytes_at(outbound, outbound->reserved_place);
    return status;
}

int local_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    struct outbound *outbound = outbound_at(to);
    (void)link;
    if (unlikely(size > CELL_BYTES || outbound->cells_sent == outbound->cells_allowed))
        return reserve_slowly(outbound, size, packet);
    *packet = free_cell(outbound)->bytes;
    return 0;
}

__attribute__((noinline)) static int commit_part(struct outbound *outbound, size_t size)
{
    publish_last_part(outbound, outbound->reserved_place, size);
    return 0;
}

int local_commit(struct link *link, uint64_t to, size_t size)
{
    struct outbound *outbound = outbound_at(to);
    if (unlikely(size > CELL_BYTES))
        return commit_part(outbound, size);
    publish(outbound, size);
    local_of(link)->last_told = outbound;
    bells_ring_if_wanted(outbound);
    return 0;
}

/* Peers map the pool, and so copy from it once where the ring would take two copies. */
bool local_prefers_read(struct link *link, uint64_t to, const void *data, size_t size)
{
    const struct local_request *request = &local_of(link)->request;
    struct outbound *outbound = outbound_at(to);
    if (request->packet_size != 0)
        return false;
    if (request->pool_file >= 0 &&
        (uintptr_t)data - (uintptr_t)request->pool_base < request->pool_size)
        return size >= WORTH_MAPPING;
    return size >= WORTH_CMA && request->may_use_cma &&
           outbound->nanoseconds_per_kib > SLOW_NANOSECONDS_PER_KIB &&
           ++outbound->large_pieces % PIECES_PER_TRIAL != 0;
}
