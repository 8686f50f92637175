/* Most items are small, ask for no completion, and are finished in order. A sender keeps those in a
 * ring, and makes requests of them only if something else happens to one. */
#include "base/copy.h"
#include "layers/flow/producer.h"

#include <stdlib.h>

enum { LEAST_ENTRIES = 16, MOST_ENTRIES = 16384 };

struct entry {
    uint64_t body_size;
    unsigned char bytes[RING_BODY + sizeof(struct trailer)];
};

static struct entry *entry_for(const struct ring *ring, uint64_t number)
{
    return &ring->entries[number & (ring->capacity - 1)];
}

static uint64_t first_number(const struct sender *sender)
{
    return sender->next_number - sender->ring.count;
}

static bool unpack_one(struct sender *sender, uint64_t number)
{
    const struct entry *entry = entry_for(&sender->ring, number);
    struct trailer trailer;
    memcpy(&trailer, entry->bytes + entry->body_size, sizeof trailer);
    parcel_item item = {.key = trailer.key, .body = entry->bytes, .body_size = entry->body_size};
    struct request *request =
        request_create(&(struct send_args){sender->route->output, .item = &item}, 1);
    if (!request)
        return false;
    request->deliveries[0] = (struct delivery){.request = request,
                                               .number = number,
                                               .epoch = trailer.epoch,
                                               .is_redelivered = trailer.is_redelivered};
    list_append(&sender->sent, &request->deliveries[0].in_sender);
    return true;
}

static void forget(struct sender *sender, size_t count, uint64_t *counter)
{
    sender->ring.count -= count;
    sender->sent_count -= count;
    sender->load -= count;
    *counter += count;
}

void ring_unpack(struct sender *sender)
{
    struct ring *ring = &sender->ring;
    while (ring->count > 0 && unpack_one(sender, first_number(sender)))
        ring->count--;
    if (ring->count == 0)
        return;
    parcel_abort(sender->flow->port, "a flow ran out of memory");
    forget(sender, ring->count, &sender->route->counters.failed);
}

void ring_take_ack(struct sender *sender, const struct control *ack)
{
    uint64_t first = first_number(sender);
    uint64_t end = min_u64(ack->first + ack->count, sender->next_number);
    if (end <= first)
        return;
    if (ack->status == 0 && ack->first <= first)
        forget(sender, end - first, &sender->route->counters.finished);
    else
        ring_unpack(sender);
}

__attribute__((noinline)) static bool make_room(struct sender *sender)
{
    struct ring *ring = &sender->ring;
    size_t capacity = max_u64(2 * ring->capacity, LEAST_ENTRIES);
    ring_unpack(sender);
    struct entry *entries = capacity <= MOST_ENTRIES ? malloc(capacity * sizeof *entries) : NULL;
    if (entries) {
        free(ring->entries);
        *ring = (struct ring){entries, capacity, 0};
    }
    return ring->capacity > 0;
}

bool ring_send(struct sender *sender, const parcel_item *item)
{
    struct ring *ring = &sender->ring;
    struct route *route = sender->route;
    const parcel_flow *flow = sender->flow;
    if (!list_empty(&sender->unsent) ||
        (unlikely(ring->count == ring->capacity) && !make_room(sender)))
        return false;
    struct entry *entry = entry_for(ring, sender->next_number);
    struct trailer trailer = {item->key, sender->id,
                              atomic_load_explicit(&sender->set->epoch, memory_order_relaxed), 0,
                              (item->flags & PARCEL_REDELIVERED) != 0};
    entry->body_size = item->body_size;
    copy_small(entry->bytes, item->body, item->body_size);
    memcpy(entry->bytes + item->body_size, &trailer, sizeof trailer);
    if (parcel_send(flow->port, sender->connection->peer, flow->actions[ACTION_ITEM], entry->bytes,
                    item->body_size + sizeof trailer) < 0)
        return false;
    ring->count++;
    sender->next_number++;
    sender->sent_count++;
    sender->load++;
    route->counters.sent++;
    return true;
}
