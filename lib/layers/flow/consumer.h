/* The consumer's structs. A queue has a receiver for each stream that leads to it. An item goes
 *
 *   waiting --(pop, or the handler)--> taken --(finish)--> an ACK, shared with its neighbours
 *      +--(cleared)--> an ACK;  or (retired) --> dropped, and the stream's RESET covers it */
#pragma once

#include "layers/flow/member.h"

struct queue_counters {
    uint64_t received, finished, cleared, held;
};

enum input_state {
    INPUT_ENDLESS, /* no end is expected */
    INPUT_OPEN,
    INPUT_DRAINING, /* its outputs have ended, and it still has unfinished items */
    INPUT_ENDED
};

struct parcel_queue {
    struct list in_flow;
    parcel_flow *flow;
    struct list waiting, receivers;
    size_t receiver_count; /* of those whose producers are there */
    size_t taken;
    uint64_t serial;
    bool is_retired;
    bool is_closing;    /* retired by parcel_flow_close, which waits for it */
    unsigned callbacks; /* that are running */
    enum input_state input;
    parcel_queue_spec spec;
    struct list in_ended;
    parcel_end_handler *end_handler;
    void *end_arg;
    parcel_error end; /* how the input has ended, or with EAGAIN why it has not */
    struct queue_counters counters;
    char name[NAME_SIZE];
    char writers[]; /* each with a comma before and after; empty for all */
};

/* The consumer's end of a stream. */
struct receiver {
    struct list in_bucket, in_queue, in_unacked;
    parcel_queue *queue;
    struct set *set;
    parcel_peer peer;
    uint32_t stream;
    uint64_t next_number;
    uint64_t unacked_first, unacked_count; /* finished, and not yet acknowledged */
    size_t held, window;
    uint64_t producer_serial;
    char producer[NAME_SIZE], output[NAME_SIZE];
};

/* One block: this, and then a small body. */
struct received {
    parcel_item item;
    struct list in_queue;
    parcel_flow *flow;
    struct receiver *receiver;
    parcel *kept; /* unless the body is here */
    uint64_t number;
    uint16_t epoch;
    _Alignas(PARCEL_ALIGNMENT) unsigned char body[];
};

static inline bool queue_awaits_end(const parcel_queue *queue)
{
    return queue->input == INPUT_OPEN || queue->input == INPUT_DRAINING;
}

/* As flow_enter_callback and flow_leave_callback. The queue cannot be removed in between. */
static inline void queue_enter_callback(parcel_queue *queue)
{
    queue->callbacks++;
    flow_enter_callback(queue->flow);
}

static inline void queue_leave_callback(parcel_queue *queue)
{
    flow_leave_callback(queue->flow);
    queue->callbacks--;
}

static inline struct received *received_of(const parcel_item *item)
{
    return container_of(without_const(item), struct received, item);
}

/* Needs no lock. */
static inline bool received_was_cleared(const parcel_item *item)
{
    return set_has_cleared(received_of(item)->receiver->set, received_of(item)->epoch);
}
