/* The consumer's side. An intake is this end of a feed. Its items go
 *
 *   waiting --(pop, or the handler)--> taken --(finish)--> an OUTCOME, shared with its neighbours
 *      +--(cleared)--> an OUTCOME;  or (retired) --> dropped, and the intake's END covers it */
#pragma once

#include "flow/member.h"

struct queue_counters {
    uint64_t received, finished, cleared, held;
};

struct parcel_queue {
    struct list in_flow;
    parcel_flow *flow;
    struct list waiting, intakes;
    size_t intake_count; /* of those whose producers are there */
    size_t taken;
    uint64_t serial;
    bool is_retired;
    parcel_queue_spec spec;
    struct queue_counters counters;
    char name[NAME_SIZE];
    char writers[]; /* each with a comma before and after; empty for all */
};

struct intake {
    struct list in_bucket, in_queue, in_owing;
    parcel_queue *queue;
    struct set *set;
    parcel_peer peer;
    uint32_t feed;
    uint64_t next_number;
    uint64_t owed_first, owed_count; /* finished, and not yet told */
    size_t held, window;
    char producer[NAME_SIZE];
};

/* One block: this, and then a small body. */
struct received {
    parcel_item item;
    struct list in_queue;
    parcel_flow *flow;
    struct intake *intake;
    parcel *kept; /* unless the body is here */
    uint64_t number;
    uint16_t epoch;
    _Alignas(PARCEL_ALIGNMENT) unsigned char body[];
};

static inline struct received *received_of(const parcel_item *item)
{
    return container_of(without_const(item), struct received, item);
}

/* Needs no lock. */
static inline bool received_was_cleared(const parcel_item *item)
{
    return set_has_cleared(received_of(item)->intake->set, received_of(item)->epoch);
}

/* intakes.c */
/* Shows a parcel as an item. False if it has no trailer. It needs no lock. */
bool item_unwrap(const parcel *p, parcel_item *item, struct trailer *trailer);
/* Returns the item if it is for the caller to give to its queue's handler. */
struct received *intakes_take_item(parcel_flow *flow, parcel *p);
void intakes_take_notice(parcel_flow *flow, parcel_peer from, const struct notice *notice);
void intakes_lose_peer(parcel_flow *flow, parcel_peer peer);
void intakes_send_owed(parcel_flow *flow);
/* Drops the waiting items that have been cleared, or all of a retired queue's. */
void intakes_drop_waiting(parcel_queue *queue);
/* Tells the queue's producers that it takes no more. */
void intakes_end(parcel_queue *queue, const char *why);
/* Ends a taken item. It takes the lock itself. `failure` goes with a status other than 0. */
void received_end(const parcel_item *item, int status, const char *failure);

/* queues.c */
void queues_stop(parcel_flow *flow);
void queues_destroy(parcel_flow *flow);
