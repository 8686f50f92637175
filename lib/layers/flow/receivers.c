/* Opens and shuts producers' streams, shares each queue's depth among them, and sends their ACKs.
 */
#include "base/error.h"
#include "layers/flow/consumer.h"

#include <stdlib.h>
#include <string.h>

enum { ACKS_PER_WINDOW = 8 };

static uint64_t stream_key(parcel_peer peer, uint32_t stream)
{
    return peer * UINT64_C(0x9e3779b97f4a7c15) + stream;
}

struct receiver *receiver_find(parcel_flow *flow, parcel_peer peer, uint32_t stream)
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

OUT_OF_LINE void receiver_ack(struct receiver *receiver, uint64_t first, uint64_t count, int status,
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
        receiver_ack(receiver, receiver->unacked_first, receiver->unacked_count, 0, NULL);
    receiver->unacked_count = 0;
    list_remove(&receiver->in_unacked);
}

void receivers_flush_acks(parcel_flow *flow)
{
    while (!list_empty(&flow->unacked))
        flush_acks(container_of(flow->unacked.next, struct receiver, in_unacked));
}

/* A handler's ACKs wait for the next progress. A thread that pops may make none for long. */
void receiver_ack_later(struct receiver *receiver, parcel_queue *queue, uint64_t number,
                        size_t count)
{
    if (receiver->unacked_count > 0 && receiver->unacked_first + receiver->unacked_count != number)
        flush_acks(receiver);
    if (receiver->unacked_count == 0)
        receiver->unacked_first = number;
    receiver->unacked_count += count;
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
            receiver_ack(receiver, 0, 0, 0, NULL);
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

void receiver_free_if_unused(struct receiver *receiver)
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
    receiver_free_if_unused(receiver);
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
    struct receiver *receiver = receiver_find(flow, from, control->stream);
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
