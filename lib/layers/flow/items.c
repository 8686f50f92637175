/* A received item's life, from its parcel to its finish. */
#include "base/copy.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <stdlib.h>
#include <string.h>

#define QUICK_BATCH (200 * MICROSECOND)

_Static_assert(sizeof(struct received) + MOST_BATCHED_BODY <= BLOCK_SIZE,
               "a batched item is copied");

bool item_parse(const parcel *p, parcel_item *item, struct trailer *trailer)
{
    const unsigned char *body = parcel_body(p);
    size_t size = parcel_body_size(p);
    size_t chunk_count = parcel_chunk_count(p);
    if (size < sizeof *trailer)
        return false;
    memcpy(trailer, body + size - sizeof *trailer, sizeof *trailer);
    *item = (parcel_item){.key = trailer->key,
                          .flags = trailer->is_redelivered ? PARCEL_REDELIVERED : 0,
                          .body = body,
                          .body_size = size - sizeof *trailer,
                          .chunks = chunk_count > 0 ? parcel_chunks(p) : NULL,
                          .chunk_count = chunk_count,
                          .hops = trailer->hops};
    return true;
}

static void release(parcel_flow *flow, parcel_queue *queue, struct receiver *receiver,
                    struct received *const *all, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (all[i]->kept)
            parcel_release(all[i]->kept);
        flow_free(flow, all[i], BLOCK_SIZE);
    }
    receiver->held -= count;
    if ((queue->counters.held -= count) == 0 && unlikely(queue->input == INPUT_DRAINING))
        inputs_wake_queue(queue);
}

/* The parcel is detached: the depth bounds it, and the channel's credit is for other queues too. */
OUT_OF_LINE static bool keep_parcel(struct received *received, parcel *p)
{
    struct trailer trailer;
    if ((received->kept = parcel_keep(p)) == NULL)
        return false;
    parcel_detach(received->kept);
    return item_parse(received->kept, &received->item, &trailer);
}

static bool keep(struct received *received, const parcel_item *item, parcel *p)
{
    if (unlikely(item->chunk_count > 0 || item->body_size > BLOCK_SIZE - sizeof *received))
        return keep_parcel(received, p);
    copy_small(received->body, item->body, item->body_size);
    received->item =
        (parcel_item){item->key, item->flags, received->body, item->body_size, .hops = item->hops};
    received->kept = NULL;
    return true;
}

/* NULL if the item goes no further. No window is more than the depth, so only a broken producer has
 * more than that here. */
static struct received *accept_item(parcel_flow *flow, parcel_queue *queue,
                                    struct receiver *receiver, const parcel_item *item,
                                    uint16_t epoch, parcel *p)
{
    bool was_cleared = set_has_cleared(receiver->set, epoch);
    bool has_room = receiver->held < queue->spec.depth;
    uint64_t number = receiver->next_number++;
    struct received *received = !was_cleared && has_room ? flow_alloc(flow, BLOCK_SIZE) : NULL;
    queue->counters.received++;
    if (unlikely(!received || !keep(received, item, p))) {
        free(received);
        queue->counters.cleared += was_cleared;
        receiver_ack(receiver, number, 1, was_cleared ? PARCEL_ECANCELED : PARCEL_EREMOTE,
                     "there was no room for it");
        return NULL;
    }
    received->item.producer = receiver->producer;
    received->receiver = receiver;
    received->queue = queue;
    received->flow = flow;
    received->number = number;
    received->epoch = epoch;
    receiver->held++;
    queue->counters.held++;
    return received;
}

/* An item that meets no open receiver is covered by its stream's RESET. */
__attribute__((flatten)) void items_take(parcel *p, void *arg)
{
    parcel_flow *flow = arg;
    parcel_peer source = parcel_source(p);
    parcel_item item;
    struct trailer trailer;
    if (unlikely(!item_parse(p, &item, &trailer)))
        return;
    flow_lock(flow);
    struct receiver *receiver = receiver_find(flow, source, trailer.stream);
    parcel_queue *queue = receiver ? receiver->queue : NULL;
    struct received *received = likely(queue && !queue->is_retired)
                                    ? accept_item(flow, queue, receiver, &item, trailer.epoch, p)
                                    : NULL;
    if (received && !queue->spec.handler) {
        list_append(&queue->waiting, &received->in_queue);
    } else if (received) {
        queue->taken++;
        flow->taken++;
        queue->callbacks++;
        flow_unlock(flow);
        queue->spec.handler(&received->item, queue->spec.arg);
        flow_lock(flow);
        queue->callbacks--;
    }
    flow_unlock(flow);
}

static void finish_well(parcel_flow *flow, parcel_queue *queue, struct receiver *receiver,
                        struct received *const *all, size_t count)
{
    if (!list_empty(&flow->outputs) && !(flow->facts & FACT_OWNS))
        ending_note_finish(flow);
    size_t run = all[count - 1]->number - all[0]->number == count - 1 ? count : 1;
    for (size_t i = 0; i < count; i += run) {
        uint64_t number = all[i]->number;
        release(flow, queue, receiver, all + i, run);
        receiver_ack_later(receiver, queue, number, run);
    }
}

static void count_finished(parcel_flow *flow, parcel_queue *queue, struct receiver *receiver,
                           size_t count)
{
    queue->taken -= count;
    flow->taken -= count;
    queue->counters.finished += count;
    receiver_free_if_unused(receiver);
    if (unlikely(queue->is_retired))
        parcel_wake(flow->port);
}

/* The item of a batch that this thread's handler has, until the handler finishes it. Its block may
 * be finished elsewhere and used again meanwhile, so the address would not do. */
static _Thread_local struct {
    const struct receiver *receiver;
    uint64_t number;
} being_handled __attribute__((tls_model("initial-exec")));

/* The lock is left once. While the handler is quick, the items that it finishes are ended together.
 * Those that a clear or a retirement overtakes go back to the queue, to be dropped there. */
static void handle_batch(parcel_flow *flow, parcel_queue *queue, struct receiver *receiver,
                         struct received **all, size_t count)
{
    const struct receiver *deferring = queue->is_quick ? receiver : NULL;
    uint64_t began = clock_now();
    size_t finished = 0;
    size_t next = 0;
    queue->taken += count;
    flow->taken += count;
    queue->callbacks++;
    flow_unlock(flow);
    for (; next < count && !queue->is_retired && !set_has_cleared(receiver->set, all[next]->epoch);
         next++) {
        being_handled.receiver = deferring;
        being_handled.number = all[next]->number;
        queue->spec.handler(&all[next]->item, queue->spec.arg);
        all[finished] = all[next];
        finished += being_handled.receiver != deferring;
    }
    being_handled.receiver = NULL;
    flow_lock(flow);
    queue->callbacks--;
    queue->is_quick = clock_now() - began < QUICK_BATCH;
    if (finished > 0) {
        finish_well(flow, queue, receiver, all, finished);
        count_finished(flow, queue, receiver, finished);
    }
    if (next == count)
        return;
    queue->taken -= count - next;
    flow->taken -= count - next;
    while (next < count)
        list_append(&queue->waiting, &all[next++]->in_queue);
    items_drop_waiting(queue);
    parcel_wake(flow->port);
}

__attribute__((flatten)) void items_take_batch(parcel *p, void *arg)
{
    parcel_flow *flow = arg;
    struct received *all[MOST_BATCHED];
    size_t count = 0;
    parcel_item batch;
    struct trailer trailer;
    if (!item_parse(p, &batch, &trailer) || trailer.key > MOST_BATCHED_BODY)
        return;
    parcel_item item = {.flags = batch.flags, .body_size = trailer.key};
    size_t stride = item.body_size + sizeof item.key;
    size_t sent = min_u64(batch.body_size / stride, MOST_BATCHED);
    flow_lock(flow);
    struct receiver *receiver = receiver_find(flow, parcel_source(p), trailer.stream);
    parcel_queue *queue = receiver && !receiver->queue->is_retired ? receiver->queue : NULL;
    for (size_t i = 0; queue && i < sent; i++) {
        item.body = (const unsigned char *)batch.body + i * stride;
        memcpy(&item.key, (const unsigned char *)item.body + item.body_size, sizeof item.key);
        count += (all[count] = accept_item(flow, queue, receiver, &item, trailer.epoch, p)) != NULL;
    }
    if (count > 0 && queue->spec.handler)
        handle_batch(flow, queue, receiver, all, count);
    else
        for (size_t i = 0; i < count; i++)
            list_append(&queue->waiting, &all[i]->in_queue);
    flow_unlock(flow);
}

void items_drop_waiting(parcel_queue *queue)
{
    list_each (struct received, received, &queue->waiting, in_queue) {
        struct receiver *receiver = received->receiver;
        uint64_t number = received->number;
        bool was_cleared = received_was_cleared(&received->item);
        if (!was_cleared && !queue->is_retired)
            continue;
        list_remove(&received->in_queue);
        release(queue->flow, queue, receiver, &received, 1);
        queue->counters.cleared += was_cleared;
        if (was_cleared)
            receiver_ack(receiver, number, 1, PARCEL_ECANCELED, NULL);
        receiver_free_if_unused(receiver);
    }
}

__attribute__((noinline)) static void release_as_failed(struct received *received, int status,
                                                        const char *failure)
{
    struct receiver *receiver = received->receiver;
    uint64_t number = received->number;
    bool was_cleared = status == PARCEL_ECANCELED || received_was_cleared(&received->item);
    char text[TEXT_SIZE];
    snprintf(text, sizeof text, "%s", failure); /* it may be in the item */
    const struct request *result = request_being_reported();
    bool is_lost = result && result->status == PARCEL_EPEER;
    release(received->flow, received->queue, receiver, &received, 1);
    status = is_lost ? PARCEL_EPEER : PARCEL_EREMOTE;
    receiver_ack(receiver, number, 1, was_cleared ? PARCEL_ECANCELED : status, text);
}

__attribute__((flatten)) void received_finish(const parcel_item *item, int status,
                                              const char *failure)
{
    struct received *received = received_of(item);
    struct receiver *receiver = received->receiver;
    parcel_queue *queue = received->queue;
    parcel_flow *flow = received->flow;
    flow_lock(flow);
    if (likely(status == 0))
        finish_well(flow, queue, receiver, &received, 1);
    else
        release_as_failed(received, status, failure);
    count_finished(flow, queue, receiver, 1);
    flow_unlock(flow);
}

void parcel_flow_finish(parcel_item *item, const char *failure)
{
    const struct received *received = received_of(item);
    if (received->receiver == being_handled.receiver && received->number == being_handled.number &&
        !failure)
        being_handled.receiver = NULL;
    else
        received_finish(item, failure ? PARCEL_EREMOTE : 0, failure);
}
