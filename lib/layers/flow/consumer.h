/* The consumer's side. A queue has a receiver for each stream that leads to it. An item goes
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

/* ---- receivers.c: the consumer's ends of the streams ---- */

/* Shows a parcel as an item. False if it has no trailer. It needs no lock. */
bool item_parse(const parcel *p, parcel_item *item, struct trailer *trailer);
/* A handler for the port. It takes the lock itself. */
void receivers_take_item(parcel *p, void *arg);
void receivers_take_control(parcel_flow *flow, parcel_peer from, const struct control *control);
void receivers_lose_peer(parcel_flow *flow, parcel_peer peer);
void receiver_destroy(struct receiver *receiver);
void receivers_flush_acks(parcel_flow *flow);
/* Drops the waiting items that have been cleared, or all of a retired queue's. */
void receivers_drop_waiting(parcel_queue *queue);
/* Tells the queue's producers that it takes no more. Those with unfinished items in it are told
 * only if `status` is EPEER, and the others then get EAGAIN. */
void receivers_reset(parcel_queue *queue, int status, const char *why);
/* Ends a taken item. It takes the lock itself. `failure` goes with a status other than 0. */
void received_finish(const parcel_item *item, int status, const char *failure);

/* ---- queues.c: what closing a flow needs of its queues ---- */

/* Retires them together, so that one with an unfinished item holds up no other. Takes the lock. */
int queues_retire_all(parcel_flow *flow, uint64_t deadline, parcel_error *error);
void queues_stop(parcel_flow *flow);
void queue_destroy(parcel_queue *queue);

/* ---- eof.c: the consumer's side of end of input ---- */

/* For any change of the table that may end an output, or lead one to a queue. */
void eof_note_change(parcel_flow *flow);
/* Ends the inputs that are due and runs their handlers, and leaves the lock meanwhile. */
void eof_review(parcel_flow *flow);
