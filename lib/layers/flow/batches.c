/* While a consumer has plenty to do, its next small items wait to share a parcel. They leave when
 * there are enough, or at the next progress; and if the program computes instead, a thread sends
 * them within a few milliseconds. That thread ends once it has been idle for a while. */
#include "base/thread.h"
#include "layers/flow/producer.h"

enum { MOST_IDLE_LOOKS = 100 };

static void begin_next_round(parcel_flow *flow)
{
    uint64_t round = atomic_load_explicit(&flow->batch_round, memory_order_relaxed);
    atomic_store_explicit(&flow->batch_round, round + 1, memory_order_relaxed);
}

void batches_send(parcel_flow *flow)
{
    if (list_empty(&flow->batching))
        return;
    begin_next_round(flow);
    while (!list_empty(&flow->batching)) {
        struct sender *sender = container_of(list_pop(&flow->batching), struct sender, in_batching);
        ring_send_batch(sender);
        sender_push(sender);
    }
}

/* It leaves the lock alone while the rounds go on, since its producer would lose the bias. */
static void *send_what_is_left(void *arg)
{
    parcel_flow *flow = arg;
    uint64_t round = 0;
    for (int idle = 0; idle < MOST_IDLE_LOOKS;) {
        nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
        uint64_t now = atomic_load_explicit(&flow->batch_round, memory_order_relaxed);
        idle = now == round ? idle + 1 : 0;
        round = now;
        if (idle != 1 && idle != MOST_IDLE_LOOKS && !flow->stops_batching)
            continue;
        flow_lock(flow);
        idle = flow->stops_batching ? MOST_IDLE_LOOKS : idle;
        flow->is_pusher_running = idle < MOST_IDLE_LOOKS;
        batches_send(flow);
        flow_unlock(flow);
        parcel_push(flow->port);
    }
    return NULL;
}

static void join_pusher(parcel_flow *flow)
{
    if (flow->has_pusher)
        pthread_join(flow->pusher, NULL);
    flow->has_pusher = false;
}

OUT_OF_LINE bool batches_begin(struct sender *sender)
{
    parcel_flow *flow = sender->flow;
    if (!flow->is_pusher_running && !flow->stops_batching) {
        join_pusher(flow);
        flow->has_pusher =
            thread_start(&flow->pusher, "parcel-items", send_what_is_left, flow, NULL) == 0;
        flow->is_pusher_running = flow->has_pusher;
        flow->stops_batching = !flow->has_pusher;
    }
    if (flow->stops_batching)
        return false;
    if (list_empty(&flow->batching))
        begin_next_round(flow);
    list_append_once(&flow->batching, &sender->in_batching);
    flow_schedule(flow);
    return true;
}

void batches_stop(parcel_flow *flow)
{
    flow_lock(flow);
    flow->stops_batching = true;
    flow_unlock(flow);
    join_pusher(flow);
}
