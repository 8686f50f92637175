/* Most items are small, ask for no completion, and are finished in order. A feed keeps those in a
 * ring, and makes shipments of them only if something else happens to one. */
#include "flow/producer.h"

#include "base/copy.h"

#include <stdlib.h>

enum { LEAST_ENTRIES = 16, MOST_ENTRIES = 16384 };

struct entry {
    uint64_t body_size;
    unsigned char bytes[JOURNAL_BODY + sizeof(struct trailer)];
};

static struct entry *entry_for(const struct journal *journal, uint64_t number)
{
    return &journal->entries[number & (journal->capacity - 1)];
}

static uint64_t first_number(const struct feed *feed)
{
    return feed->next_number - feed->journal.count;
}

static bool unpack_one(struct feed *feed, uint64_t number)
{
    const struct entry *entry = entry_for(&feed->journal, number);
    struct trailer trailer;
    memcpy(&trailer, entry->bytes + entry->body_size, sizeof trailer);
    struct delivery *delivery = shipment_of_one_route(
        feed->route->output,
        &(parcel_item){.key = trailer.key, .body = entry->bytes, .body_size = entry->body_size});
    if (!delivery)
        return false;
    delivery->number = number;
    delivery->epoch = trailer.epoch;
    delivery->is_redelivered = trailer.is_redelivered;
    list_append(&feed->sent, &delivery->in_feed);
    return true;
}

static void forget(struct feed *feed, size_t count, uint64_t *counter)
{
    feed->journal.count -= count;
    feed->sent_count -= count;
    feed->load -= count;
    *counter += count;
}

void journal_unpack(struct feed *feed)
{
    struct journal *journal = &feed->journal;
    while (journal->count > 0 && unpack_one(feed, first_number(feed)))
        journal->count--;
    if (journal->count == 0)
        return;
    parcel_abort(feed->flow->port, "a flow ran out of memory");
    forget(feed, journal->count, &feed->route->counters.failed);
}

void journal_take_outcome(struct feed *feed, const struct notice *outcome)
{
    uint64_t first = first_number(feed);
    uint64_t end = min_u64(outcome->first + outcome->count, feed->next_number);
    if (end <= first)
        return;
    if (outcome->status == 0 && outcome->first <= first)
        forget(feed, end - first, &feed->route->counters.finished);
    else
        journal_unpack(feed);
}

__attribute__((noinline)) static bool make_room(struct feed *feed)
{
    struct journal *journal = &feed->journal;
    size_t capacity = max_u64(2 * journal->capacity, LEAST_ENTRIES);
    journal_unpack(feed);
    struct entry *entries = capacity <= MOST_ENTRIES ? malloc(capacity * sizeof *entries) : NULL;
    if (entries) {
        free(journal->entries);
        *journal = (struct journal){entries, capacity, 0};
    }
    return journal->capacity > 0;
}

bool journal_send(struct feed *feed, const parcel_item *item)
{
    struct journal *journal = &feed->journal;
    struct route *route = feed->route;
    const parcel_flow *flow = feed->flow;
    if (!list_empty(&feed->unsent) ||
        (unlikely(journal->count == journal->capacity) && !make_room(feed)))
        return false;
    struct entry *entry = entry_for(journal, feed->next_number);
    struct trailer trailer = {item->key, feed->id,
                              atomic_load_explicit(&feed->set->epoch, memory_order_relaxed), 0,
                              (item->flags & PARCEL_REDELIVERED) != 0};
    entry->body_size = item->body_size;
    copy_small(entry->bytes, item->body, item->body_size);
    memcpy(entry->bytes + item->body_size, &trailer, sizeof trailer);
    if (parcel_send(flow->port, feed->contact->peer, flow->actions[ACTION_ITEM], entry->bytes,
                    item->body_size + sizeof trailer) < 0)
        return false;
    journal->count++;
    feed->next_number++;
    feed->sent_count++;
    feed->load++;
    route->counters.sent++;
    return true;
}
