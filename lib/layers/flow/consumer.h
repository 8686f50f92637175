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
    struct hash_node by_serial, in_awaiting;
    parcel_flow *flow;
    struct list waiting, receivers;
    size_t receiver_count; /* of those whose producers are there */
    size_t taken;
    uint64_t serial;
    atomic_bool is_retired;
    bool is_quick;      /* its handler was, with the last batch */
    bool is_closing;    /* retired by parcel_flow_close, which waits for it */
    unsigned callbacks; /* that are running, during which it cannot be removed */
    enum input_state input;
    parcel_queue_spec spec;
    struct list in_review;            /* among the unreviewed, and then among the ended */
    uint64_t expected_at, first_tick; /* when it asked for an end */
    uint64_t undecided_since;         /* its search has found no source, and nothing to wait for */
    char feeds[NAME_SIZE];            /* the last output that it was said to feed */
    parcel_end_handler *end_handler;
    void *end_arg;
    parcel_error end; /* how the input has ended, or with EAGAIN why it has not */
    struct queue_counters counters;
    char name[NAME_SIZE];
    char writers[]; /* each with a comma before and after; empty for all */
};

/* The consumer's end of a stream. */
struct receiver {
    struct hash_node by_stream; /* while it is open */
    struct list in_queue, in_unacked;
    parcel_queue *queue;
    struct set *set;
    parcel_peer peer;
    uint32_t stream;
    uint64_t next_number;
    uint64_t unacked_first, unacked_count; /* finished, and not yet acknowledged */
    size_t held, window;
    char producer[NAME_SIZE];
};

/* One block: this, and then a small body. */
struct received {
    parcel_item item;
    struct list in_queue;
    struct receiver *receiver;
    parcel_queue *queue; /* these two save a finish from following pointers */
    parcel_flow *flow;
    parcel *kept; /* unless the body is here */
    uint64_t number;
    uint16_t epoch;
    _Alignas(PARCEL_ALIGNMENT) unsigned char body[];
};

static inline bool receiver_is_open(const struct receiver *receiver)
{
    return receiver->by_stream.link != NULL;
}

static inline parcel_queue *queue_with(const parcel_flow *flow, uint64_t serial)
{
    struct hash_node *node = hash_table_find(&flow->queues_by_serial, serial);
    return node ? container_of(node, parcel_queue, by_serial) : NULL;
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

struct receiver *receiver_find(parcel_flow *flow, parcel_peer peer, uint32_t stream);
void receiver_free_if_unused(struct receiver *receiver);
void receiver_destroy(struct receiver *receiver);
void receiver_ack(struct receiver *receiver, uint64_t first, uint64_t count, int status,
                  const char *text);
void receiver_ack_later(struct receiver *receiver, parcel_queue *queue, uint64_t number,
                        size_t count);
void receivers_flush_acks(parcel_flow *flow);
void receivers_take_control(parcel_flow *flow, parcel_peer from, const struct control *control);
void receivers_lose_peer(parcel_flow *flow, parcel_peer peer);
/* Tells the queue's producers that it takes no more. Those with unfinished items in it are told
 * only if `status` is EPEER, and the others then get EAGAIN. */
void receivers_reset(parcel_queue *queue, int status, const char *why);

/* ---- items.c: received items ---- */

/* Shows a parcel as an item. False if it has no trailer. It needs no lock. */
bool item_parse(const parcel *p, parcel_item *item, struct trailer *trailer);
/* Handlers for the port. They take the lock themselves. */
void items_take(parcel *p, void *arg);
void items_take_batch(parcel *p, void *arg);
/* Drops the waiting items that have been cleared, or all of a retired queue's. */
void items_drop_waiting(parcel_queue *queue);
/* Ends a taken item. It takes the lock itself. `failure` goes with a status other than 0. */
void received_finish(const parcel_item *item, int status, const char *failure);

/* ---- queues.c: what closing a flow needs of its queues ---- */

/* Retires them together, so that one with an unfinished item holds up no other. Takes the lock. */
int queues_retire_all(parcel_flow *flow, uint64_t deadline, parcel_error *error);
void queues_stop(parcel_flow *flow);
void queue_destroy(parcel_queue *queue);

/* ---- inputs.c, eof.c and runs.c: the consumer's side of end of input ---- */

/* What a queue's end waits for, unless it is the name_key of an output. */
enum { AWAITS_ANYTHING, AWAITS_ROUTE };

/* These have the next progress look at some queues' ends again. */
void inputs_wake_queue(parcel_queue *queue);
void inputs_wake(parcel_flow *flow, uint64_t awaited);
void inputs_wake_all(parcel_flow *flow);
/* For a route that now leads to a queue of any member, or for a join that has ended. */
void inputs_note_wiring(parcel_flow *flow, const char *queue, bool is_added);
/* Ends the inputs that are due and runs their handlers, and leaves the lock meanwhile. */
void inputs_review(parcel_flow *flow);
/* Records that a queue is fed through its own name or a group. It takes the lock itself. */
int inputs_publish(parcel_queue *queue, const char *target, uint64_t deadline, parcel_error *error);
/* For a queue that leaves a group or is withdrawn. */
void inputs_note_leaving(parcel_queue *queue);

/* Sets the queue's `end`, and returns what that waits for. */
uint64_t eof_check(parcel_queue *queue);

/* Records that a queue has had the end of all that is upstream of it. */
void runs_note_heard(const parcel_queue *queue);
/* Whether a queue of this name has had the end of all the output's producers already. */
bool runs_has_heard(const parcel_queue *queue, const char *output);
/* Whether it had no part in the output's last run, and has waited in vain for the next. */
bool runs_has_missed(const parcel_queue *queue, const char *output);
