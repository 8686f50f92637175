/* Takes packets out of our peers' segments. */
#include "local/consumer.h"

#include "base/clock.h"
#include "local/bells.h"
#include "local/connections.h"
#include "local/producer.h"
#include "local/reads.h"
#include "local/serving.h"

#include <stdlib.h>
#include <string.h>

enum { POLLS_PER_CLOCK_READING = 4, GLANCES_PER_LINGER = 24 };

#define BYTES_PER_TURN (32 * KIB)

/* ---- Packets ---- */

__attribute__((noinline)) static bool add_spare(struct local *local)
{
    struct local_packet *packet = malloc(sizeof *packet);
    if (packet)
        *packet = (struct local_packet){.packet.data = packet->bytes};
    local->spare = packet;
    return packet != NULL;
}

static inline struct local_packet *take_spare(struct local *local, size_t size)
{
    struct local_packet *packet = local->spare;
    local->spare = packet->next_spare;
    packet->packet.size = size;
    return packet;
}

/* The ring is free up to the oldest packet that the engine still has. */
static void leave_ring(struct local *local, struct local_packet *packet)
{
    struct inbound *inbound = packet->inbound;
    list_remove(&packet->node);
    uint32_t taken = list_empty(&inbound->in_ring)
                         ? inbound->bytes_seen
                         : container_of(inbound->in_ring.next, struct local_packet, node)->place;
    atomic_store_explicit(&inbound->segment->bytes_taken, taken, memory_order_release);
    if (unlikely(!inbound->outbound))
        connections_drop_if_unused(local, inbound);
}

static inline void give_spare(struct local *local, struct local_packet *packet)
{
    packet->next_spare = local->spare;
    local->spare = packet;
}

__attribute__((noinline)) static void recycle_with_bytes(struct local *local,
                                                         struct local_packet *packet)
{
    if (packet->where == PACKET_GREETING) {
        struct inbound *inbound = packet->inbound;
        packet->inbound = NULL;
        connections_drop_if_unused(local, inbound);
        return;
    }
    if (packet->where == PACKET_IN_RING)
        leave_ring(local, packet);
    else
        free(packet->packet.data);
    packet->where = PACKET_IN_BYTES;
    packet->packet.data = packet->bytes;
    give_spare(local, packet);
}

void local_recycle(struct link *link, struct link_packet *packet)
{
    struct local_packet *mine = container_of(packet, struct local_packet, packet);
    if (mine->where == PACKET_IN_BYTES)
        give_spare(local_of(link), mine);
    else
        recycle_with_bytes(local_of(link), mine);
}

/* ---- Cells ---- */

static inline void finish_cell(struct local *local, struct inbound *inbound)
{
    atomic_store_explicit(&local->link.has_woken_a_peer, false, memory_order_relaxed);
    atomic_store_explicit(&inbound->segment->cells_taken, ++inbound->cells_taken,
                          memory_order_release);
}

static inline struct link_packet *take_cell(struct local *local, struct inbound *inbound,
                                            size_t size)
{
    struct local_packet *packet = take_spare(local, size);
    if (likely(size <= FIRST_LINE_BYTES))
        memcpy(packet->bytes, next_cell(inbound)->bytes, FIRST_LINE_BYTES);
    else
        memcpy(packet->bytes, next_cell(inbound)->bytes, CELL_BYTES);
    finish_cell(local, inbound);
    return &packet->packet;
}

/* NULL if memory is short. */
static struct local_packet *copy_overflow(struct local *local, struct inbound *inbound, size_t size)
{
    unsigned char *copy = malloc(size);
    if (!copy)
        return NULL;
    struct local_packet *packet = take_spare(local, size);
    packet->where = PACKET_ON_HEAP;
    packet->packet.data = memcpy(copy, inbound->segment->overflow, size);
    return packet;
}

static struct local_packet *lend_ring(struct local *local, struct inbound *inbound, uint32_t place,
                                      size_t size)
{
    struct local_packet *packet = take_spare(local, size);
    packet->where = PACKET_IN_RING;
    packet->packet.data = inbound->segment->bytes + place % SEGMENT_BYTES;
    packet->place = place;
    packet->inbound = inbound;
    list_append(&inbound->in_ring, &packet->node);
    inbound->bytes_seen = segment_after(place, size);
    return packet;
}

/* While the producer writes the next part, this one can cross to our cache. */
static void prefetch(struct inbound *inbound, struct part part)
{
    const unsigned char *bytes = inbound->segment->bytes + part.place % SEGMENT_BYTES;
    for (; inbound->prefetched < part.written; inbound->prefetched += CACHE_LINE)
        __builtin_prefetch(bytes + inbound->prefetched);
}

/* Returns the packet once it is whole. An impossible one is passed on empty, to be counted as
 * malformed. */
__attribute__((noinline)) static struct link_packet *
take_parts(struct local *local, struct inbound *inbound, size_t size)
{
    const volatile struct part *shared = &next_cell(inbound)->part;
    struct part part = {shared->place, shared->written};
    for (int cells = 0; part.written < size; cells++) {
        finish_cell(local, inbound);
        if (cells == SEGMENT_CELLS || next_mark(inbound) >> 32 != size) {
            if (size <= LOCAL_MAX_PACKET && part.place != OVERFLOW_PLACE)
                prefetch(inbound, part);
            return NULL;
        }
        shared = &next_cell(inbound)->part;
        part = (struct part){shared->place, shared->written};
    }
    bool is_in_ring =
        part.place % CACHE_LINE == 0 && part.place % SEGMENT_BYTES + size <= SEGMENT_BYTES;
    struct local_packet *packet = NULL;
    if (size > LOCAL_MAX_PACKET || (!is_in_ring && part.place != OVERFLOW_PLACE))
        packet = take_spare(local, 0);
    else if (is_in_ring)
        packet = lend_ring(local, inbound, part.place, size);
    else if ((packet = copy_overflow(local, inbound, size)) == NULL)
        return NULL;
    inbound->prefetched = 0;
    finish_cell(local, inbound);
    return &packet->packet;
}

static inline struct link_event *poll_inbound(struct local *local, struct inbound *inbound,
                                              struct link_event *event,
                                              const struct link_event *end)
{
    uint64_t mark = 0;
    /* More at once would keep the other inbounds waiting. */
    for (size_t bytes = 0; event < end && (mark = next_mark(inbound)) != 0; bytes += mark >> 32) {
        if (bytes >= BYTES_PER_TURN || (unlikely(!local->spare) && !add_spare(local)))
            break;
        struct link_packet *packet = likely(mark >> 32 <= CELL_BYTES)
                                         ? take_cell(local, inbound, mark >> 32)
                                         : take_parts(local, inbound, mark >> 32);
        *event++ = (struct link_event){.packet = packet};
        /* Looking at the next cell can miss the cache, and a packet after a gap is seldom
         * followed. */
        if (inbound->was_empty || !packet)
            break;
    }
    inbound->was_empty = mark == 0;
    if (unlikely(serving_is_wanted(inbound))) {
        serving_answer(local, inbound);
        if (event < end)
            *event++ = (struct link_event){0};
    }
    return event;
}

/* ---- Polling ---- */

static bool has_more_than_packets(const struct local *local)
{
    return !list_empty(&local->finished) || !list_empty(&local->reading) ||
           !list_empty(&local->greetings);
}

__attribute__((noinline)) static int take_the_rest(struct local *local, struct link_event *events,
                                                   int most)
{
    int count = 0;
    if (reads_advance(local))
        events[count++] = (struct link_event){0};
    while (count < most && !list_empty(&local->greetings))
        events[count++] = (struct link_event){
            .packet =
                &container_of(list_pop(&local->greetings), struct local_packet, node)->packet};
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
    if (local->last_told == inbound->outbound)
        cpu_prefetch_for_writing(free_cell(local->last_told)->bytes);
}

/* A packet is seen sooner from this loop than from the caller's, which is many times longer.
 * Returns a small packet that came once every segment had been found empty. */
static inline struct link_packet *linger(struct local *local)
{
    struct list *node = &local->hot;
    for (size_t glances = 0; glances < GLANCES_PER_LINGER; glances++) {
        node = node->next == &local->hot ? local->hot.next : node->next;
        struct inbound *inbound = container_of(node, struct inbound, in_polled);
        bool may_take = glances >= local->hot_count && local->spare;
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

__attribute__((noinline)) static int take_all(struct local *local, struct link_event *events,
                                              int most)
{
    struct link_event *event = events;
    if (unlikely(has_more_than_packets(local))) {
        event += take_the_rest(local, events, (most + 1) / 2);
        if (event == events + most || (event > events && event[-1].status < 0))
            return (int)(event - events);
    }
    list_each (node, &local->hot) {
        event = poll_inbound(local, container_of(node, struct inbound, in_polled), event,
                             events + most);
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

__attribute__((noinline)) static int linger_or_take_all(struct local *local,
                                                        struct link_event *events, int most)
{
    local->link.may_linger = false;
    *events = (struct link_event){0};
    if (local->hot_count > 0 && !has_more_than_packets(local) &&
        (events->packet = linger(local)) != NULL)
        return 1;
    return take_all(local, events, most);
}

static inline int take(struct local *local, struct link_event *events, int most)
{
    return local->link.may_linger ? linger_or_take_all(local, events, most)
                                  : take_all(local, events, most);
}

/* The clock is for callers that poll seldom. */
__attribute__((noinline)) static int look_and_take(struct local *local, struct link_event *events,
                                                   int most)
{
    if (unlikely(local->polls_until_look == 0 || clock_roughly_now() != local->looked_at))
        connections_look(local);
    return take(local, events, most);
}

int local_poll(struct link *link, struct link_event *events, int most)
{
    struct local *local = local_of(link);
    return --local->polls_until_look % POLLS_PER_CLOCK_READING == 0
               ? look_and_take(local, events, most)
               : take(local, events, most);
}

bool local_arm(struct link *link)
{
    struct local *local = local_of(link);
    link->is_disarmed = false;
    link->has_woken_a_peer = false;
    link->needs_naps = local->is_short || !list_empty(&local->reading);
    local->polls_until_look = 1;
    return list_empty(&local->finished) && list_empty(&local->greetings) && bells_arm(local);
}
