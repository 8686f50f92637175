/* Most items are small, ask for no completion, and are finished in order. A sender keeps those in a
 * ring, and makes requests of them only if something else happens to one. */
#include "base/copy.h"
#include "layers/flow/producer.h"

#include <stdlib.h>

enum { LEAST_ENTRIES = 16, MOST_ENTRIES = 16384 };
enum { PLENTY = 16 }; /* of unfinished items, so that the next need not hurry */

struct entry {
    uint64_t body_size;
    unsigned char bytes[MOST_BATCHED_BODY + sizeof(struct trailer)];
};

static struct entry *entry_for(const struct ring *ring, uint64_t number)
{
    return &ring->entries[number & (ring->capacity - 1)];
}

static uint64_t first_number(const struct sender *sender)
{
    return sender->next_number - sender->ring.count;
}

static bool unpack_one(struct sender *sender, uint64_t number, struct list *list)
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
    list_append(list, &request->deliveries[0].in_sender);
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
    while (ring->count > 0 &&
           unpack_one(sender, first_number(sender),
                      ring->count > ring->batched ? &sender->sent : &sender->unsent))
        ring->count--;
    if (ring->count > 0) {
        parcel_abort(sender->flow->port, "a flow ran out of memory");
        forget(sender, ring->count, &sender->route->counters.failed);
    } else {
        sender->next_number -= ring->batched;
        sender->sent_count -= ring->batched;
    }
    ring->batched = 0;
}

void ring_take_ack(struct sender *sender, const struct control *ack)
{
    uint64_t first = first_number(sender);
    uint64_t end = min_u64(ack->first + ack->count, sender->next_number - sender->ring.batched);
    if (end <= first)
        return;
    if (ack->status == 0 && ack->first <= first)
        forget(sender, end - first, &sender->route->counters.finished);
    else
        ring_unpack(sender);
}

/* What the port will not take now goes the way of any other item. */
OUT_OF_LINE void ring_send_batch(struct sender *sender)
{
    struct ring *ring = &sender->ring;
    while (ring->batched > 0) {
        unsigned char batch[KIB];
        uint64_t number = sender->next_number - ring->batched;
        const struct entry *first = entry_for(ring, number);
        size_t stride = first->body_size + sizeof(uint64_t);
        size_t most = min_u64(ring->batched, (sizeof batch - sizeof(struct trailer)) / stride);
        size_t count = 0;
        for (const struct entry *entry;
             count < most &&
             (entry = entry_for(ring, number + count))->body_size == first->body_size &&
             memcmp(entry->bytes + stride, first->bytes + stride, sizeof(uint64_t)) == 0;
             count++)
            copy_small(batch + count * stride, entry->bytes, stride);
        memcpy(batch + count * stride, &first->body_size, sizeof(uint64_t));
        memcpy(batch + count * stride + sizeof(uint64_t), first->bytes + stride, sizeof(uint64_t));
        if (parcel_send(sender->flow->port, sender->connection->peer,
                        sender->flow->actions[ACTION_BATCH], batch,
                        count * stride + sizeof(struct trailer)) == 0)
            ring->batched -= count;
        else
            ring_unpack(sender);
    }
}

OUT_OF_LINE static bool make_room(struct sender *sender)
{
    struct ring *ring = &sender->ring;
    size_t capacity = max_u64(2 * ring->capacity, LEAST_ENTRIES);
    ring_send_batch(sender);
    ring_unpack(sender);
    struct entry *entries = capacity <= MOST_ENTRIES ? malloc(capacity * sizeof *entries) : NULL;
    if (entries) {
        free(ring->entries);
        *ring = (struct ring){entries, .capacity = capacity};
    }
    return ring->capacity > 0 && list_empty(&sender->unsent);
}

bool ring_send(struct sender *sender, const parcel_item *item)
{
    struct ring *ring = &sender->ring;
    struct route *route = sender->route;
    parcel_flow *flow = sender->flow;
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
    if (ring->batched > 0 || (sender->sent_count >= PLENTY && batches_begin(sender)))
        ring->batched++;
    else if (parcel_send(flow->port, sender->connection->peer, flow->actions[ACTION_ITEM],
                         entry->bytes, item->body_size + sizeof trailer) < 0)
        return false;
    ring->count++;
    sender->next_number++;
    sender->sent_count++;
    sender->load++;
    route->counters.sent++;
    if (unlikely(ring->batched == MOST_BATCHED))
        batches_send(flow);
    return true;
}
