/* Takes producers' items in, shares each queue's depth among them, and acknowledges the items. */
#include "base/copy.h"
#include "base/error.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { ACKS_PER_WINDOW = 8 };

static uint64_t stream_key(parcel_peer peer, uint32_t stream)
{
    return peer * UINT64_C(0x9e3779b97f4a7c15) + stream;
}

static IN_LINE struct receiver *find(parcel_flow *flow, parcel_peer peer, uint32_t stream)
{
    struct receiver *found = flow->last_receiver;
    if (likely(found && found->peer == peer && found->stream == stream))
        return found;
    for (struct hash_node *node = hash_table_find(&flow->receivers, stream_key(peer, stream)); node;
         node = hash_table_find_next(node))
        if ((found = container_of(node, struct receiver, by_stream))->peer == peer)
            return flow->last_receiver = found;
    return NULL;
}

/* ---- Acknowledgements ---- */

/* Its even share, or what the others have left if that is less. */
static size_t window_for(const struct receiver *receiver)
{
    const parcel_queue *queue = receiver->queue;
    size_t others = queue->counters.held - receiver->held;
    size_t left = queue->spec.depth - min_u64(others, queue->spec.depth);
    return max_u64(min_u64(queue->spec.depth / queue->receiver_count, left), 1);
}

static void send_ack(struct receiver *receiver, uint64_t first, uint64_t count, int status,
                     const char *text)
{
    if (!receiver_is_open(receiver))
        return;
    struct control ack;
    memset(&ack, 0, text ? sizeof ack : offsetof(struct control, text) + 1);
    receiver->window = window_for(receiver);
    ack.kind = CONTROL_ACK;
    ack.stream = receiver->stream;
    ack.first = first;
    ack.count = count;
    ack.window = (uint32_t)receiver->window;
    ack.status = status;
    if (text)
        snprintf(ack.text, sizeof ack.text, "%s", text);
    flow_send_control(receiver->queue->flow, receiver->peer, &ack, PARCEL_NOW);
}

__attribute__((noinline)) static void flush_acks(struct receiver *receiver)
{
    if (receiver->unacked_count > 0)
        send_ack(receiver, receiver->unacked_first, receiver->unacked_count, 0, NULL);
    receiver->unacked_count = 0;
    list_remove(&receiver->in_unacked);
}

void receivers_flush_acks(parcel_flow *flow)
{
    while (!list_empty(&flow->unacked))
        flush_acks(container_of(flow->unacked.next, struct receiver, in_unacked));
}

/* A handler's ACKs wait for the next progress. A thread that pops may make none for long. */
static IN_LINE void ack_later(struct receiver *receiver, parcel_queue *queue, uint64_t number)
{
    if (receiver->unacked_count > 0 && receiver->unacked_first + receiver->unacked_count != number)
        flush_acks(receiver);
    if (receiver->unacked_count++ == 0)
        receiver->unacked_first = number;
    if (receiver->unacked_count * ACKS_PER_WINDOW >= receiver->window ||
        (!queue->spec.handler && receiver->held == 0)) {
        flush_acks(receiver);
    } else if (!list_linked(&receiver->in_unacked)) {
        list_append(&queue->flow->unacked, &receiver->in_unacked);
        flow_schedule(queue->flow);
    }
}

/* Among more producers than the depth, each has a window of 1 whoever comes or goes. */
static void update_windows(parcel_queue *queue)
{
    if (queue->receiver_count > queue->spec.depth)
        return;
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed had left the list
    list_each (struct receiver, receiver, &queue->receivers, in_queue)
        if (receiver_is_open(receiver) && window_for(receiver) != receiver->window)
            send_ack(receiver, 0, 0, 0, NULL);
}

/* ---- A receiver's life ---- */

void receiver_destroy(struct receiver *receiver)
{
    hash_table_remove(&receiver->queue->flow->receivers, &receiver->by_stream);
    list_remove(&receiver->in_queue);
    list_remove(&receiver->in_unacked);
    set_release(receiver->set);
    free(receiver);
}

static void free_if_unused(struct receiver *receiver)
{
    if (receiver->held == 0 && !receiver_is_open(receiver))
        receiver_destroy(receiver);
}

/* Its items stay in the queue. */
static void shut(struct receiver *receiver)
{
    parcel_queue *queue = receiver->queue;
    hash_table_remove(&queue->flow->receivers, &receiver->by_stream);
    queue->flow->last_receiver = NULL;
    if (--queue->receiver_count == 0)
        inputs_wake_queue(queue);
    free_if_unused(receiver);
}

static void send_reset(parcel_flow *flow, parcel_peer peer, uint32_t stream, int status,
                       const char *why)
{
    struct control end = {.kind = CONTROL_RESET, .stream = stream, .status = status};
    snprintf(end.text, sizeof end.text, "%.*s", (int)sizeof end.text - 1, why);
    flow_send_control(flow, peer, &end, PARCEL_NOW);
}

static bool may_write(const parcel_queue *queue, const char *producer)
{
    char listed[NAME_SIZE + 2];
    snprintf(listed, sizeof listed, ",%s,", producer);
    return queue->writers[0] == '\0' || strstr(queue->writers, listed);
}

/* Fails with the status and the text of a RESET. */
static int open_receiver(parcel_flow *flow, parcel_peer from, const struct control *open,
                         parcel_error *why)
{
    char set[NAME_SIZE];
    struct receiver made = {
        .queue = queue_with(flow, open->first), .peer = from, .stream = open->stream, .window = 1};
    snprintf(made.producer, sizeof made.producer, "%.63s", open->producer);
    snprintf(set, sizeof set, "%.63s", open->set);
    if (!made.queue || made.queue->is_retired)
        return fail(why, PARCEL_EAGAIN, "has been retired");
    if (made.queue->input == INPUT_ENDED)
        return fail(why, PARCEL_ECLOSED, "has reached the end of its input");
    if (!may_write(made.queue, made.producer))
        return fail(why, PARCEL_EREFUSED, "does not let this member write to it");
    struct receiver *receiver =
        (made.set = set_acquire(flow, set)) != NULL ? malloc(sizeof made) : NULL;
    if (!receiver) {
        set_release(made.set);
        return fail(why, PARCEL_EAGAIN, "is out of memory");
    }
    *receiver = made;
    list_init(&receiver->in_unacked);
    hash_table_add(&flow->receivers, &receiver->by_stream, stream_key(from, open->stream));
    list_append(&receiver->queue->receivers, &receiver->in_queue);
    receiver->queue->receiver_count++;
    update_windows(receiver->queue);
    return 0;
}

void receivers_take_control(parcel_flow *flow, parcel_peer from, const struct control *control)
{
    struct receiver *receiver = find(flow, from, control->stream);
    parcel_error why;
    if (control->kind == CONTROL_OPEN && !receiver &&
        open_receiver(flow, from, control, &why) < 0) {
        send_reset(flow, from, control->stream, why.code, why.text);
    } else if (control->kind == CONTROL_CLOSE && receiver) {
        parcel_queue *queue = receiver->queue;
        shut(receiver);
        update_windows(queue);
    }
}

void receivers_lose_peer(parcel_flow *flow, parcel_peer peer)
{
    list_each (parcel_queue, queue, &flow->queues, in_flow) {
        list_each (struct receiver, receiver, &queue->receivers, in_queue)
            if (receiver->peer == peer && receiver_is_open(receiver))
                shut(receiver);
        update_windows(queue);
    }
}

void receivers_reset(parcel_queue *queue, int status, const char *why)
{
    list_each (struct receiver, receiver, &queue->receivers, in_queue) {
        if (!receiver_is_open(receiver) || (receiver->held > 0 && status != PARCEL_EPEER))
            continue;
        flush_acks(receiver);
        send_reset(queue->flow, receiver->peer, receiver->stream,
                   status == PARCEL_EPEER && receiver->held == 0 ? PARCEL_EAGAIN : status, why);
        shut(receiver);
    }
}

/* ---- An item's life ---- */

static IN_LINE bool parse(const parcel *p, parcel_item *item, struct trailer *trailer)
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

bool item_parse(const parcel *p, parcel_item *item, struct trailer *trailer)
{
    return parse(p, item, trailer);
}

static IN_LINE void release(parcel_flow *flow, parcel_queue *queue, struct receiver *receiver,
                            struct received *received)
{
    if (received->kept)
        parcel_release(received->kept);
    flow_free(flow, received, BLOCK_SIZE);
    receiver->held--;
    if (--queue->counters.held == 0 && unlikely(queue->input == INPUT_DRAINING))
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

static IN_LINE bool keep(struct received *received, const parcel_item *item, parcel *p)
{
    if (unlikely(item->chunk_count > 0 || item->body_size > BLOCK_SIZE - sizeof *received))
        return keep_parcel(received, p);
    copy_small(received->body, item->body, item->body_size);
    received->item = (parcel_item){item->key, item->flags, received->body, item->body_size, .hops = item->hops};
    received->kept = NULL;
    return true;
}

/* NULL if the item goes no further. No window is more than the depth, so only a broken producer has
 * more than that here. */
static IN_LINE struct received *accept_item(parcel_flow *flow, parcel_queue *queue, struct receiver *receiver,
                                            const parcel_item *item, uint16_t epoch, parcel *p)
{
    bool was_cleared = set_has_cleared(receiver->set, epoch);
    bool has_room = receiver->held < queue->spec.depth;
    uint64_t number = receiver->next_number++;
    struct received *received = !was_cleared && has_room ? flow_alloc(flow, BLOCK_SIZE) : NULL;
    queue->counters.received++;
    if (unlikely(!received || !keep(received, item, p))) {
        free(received);
        queue->counters.cleared += was_cleared;
        send_ack(receiver, number, 1, was_cleared ? PARCEL_ECANCELED : PARCEL_EREMOTE, "there was no room for it");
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
void receivers_take_item(parcel *p, void *arg)
{
    parcel_flow *flow = arg;
    parcel_peer source = parcel_source(p);
    parcel_item item;
    struct trailer trailer;
    if (unlikely(!parse(p, &item, &trailer)))
        return;
    flow_lock(flow);
    struct receiver *receiver = find(flow, source, trailer.stream);
    parcel_queue *queue = receiver ? receiver->queue : NULL;
    struct received *received = likely(queue && !queue->is_retired) ? accept_item(flow, queue, receiver, &item, trailer.epoch, p) : NULL;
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

void receivers_drop_waiting(parcel_queue *queue)
{
    list_each (struct received, received, &queue->waiting, in_queue) {
        struct receiver *receiver = received->receiver;
        uint64_t number = received->number;
        bool was_cleared = received_was_cleared(&received->item);
        if (!was_cleared && !queue->is_retired)
            continue;
        list_remove(&received->in_queue);
        release(queue->flow, queue, receiver, received);
        queue->counters.cleared += was_cleared;
        if (was_cleared)
            send_ack(receiver, number, 1, PARCEL_ECANCELED, NULL);
        free_if_unused(receiver);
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
    release(received->flow, received->queue, receiver, received);
    status = is_lost ? PARCEL_EPEER : PARCEL_EREMOTE;
    send_ack(receiver, number, 1, was_cleared ? PARCEL_ECANCELED : status, text);
}

void received_finish(const parcel_item *item, int status, const char *failure)
{
    struct received *received = received_of(item);
    struct receiver *receiver = received->receiver;
    parcel_queue *queue = received->queue;
    parcel_flow *flow = received->flow;
    uint64_t number = received->number;
    flow_lock(flow);
    queue->taken--;
    queue->counters.finished++;
    flow->taken--;
    if (likely(status == 0)) {
        if (!list_empty(&flow->outputs) && !(flow->facts & FACT_OWNS))
            ending_note_finish(flow);
        release(flow, queue, receiver, received);
        ack_later(receiver, queue, number);
    } else {
        release_as_failed(received, status, failure);
    }
    free_if_unused(receiver);
    if (unlikely(queue->is_retired))
        parcel_wake(flow->port);
    flow_unlock(flow);
}
