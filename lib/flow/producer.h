/* The producer's side. An output has a plan: its routes, each with a feed for every queue that it
 * can lead to. An accepted item is a shipment, with a delivery on one feed of each route:
 *
 *   unsent --(the window and the port have room)--> sent --(OUTCOME)--> ended
 *      ^                                              |
 *      +------ to another feed, if its own ends ------+ */
#pragma once

#include "flow/member.h"

/* Another member, or this one, whose queues we feed. */
struct contact {
    struct list in_flow;
    struct member_fact fact;
    parcel_peer peer;  /* or PARCEL_NO_PEER, for the reason in `trouble` */
    uint64_t retry_at; /* of connecting */
    bool is_lost;      /* its feeds have still to be ended */
    unsigned users, time_outs;
    char name[NAME_SIZE];
    parcel_error trouble;
};

struct route_counters {
    uint64_t sent, finished, failed, redelivered;
};

/* It lasts as long as its output, and keeps its last target while it is unbound. */
struct route {
    struct list in_output;
    bool is_bound, is_paused;
    int policy; /* 0 for a single queue */
    struct feed **feeds;
    size_t feed_count, turn;
    struct feed *chosen; /* for the item being admitted */
    struct set *set;
    parcel_candidate *candidates; /* room for the chooser's */
    parcel_output *output;
    struct route_counters counters;
    struct route_fact fact;
    char name[NAME_SIZE];
};

/* The items that a feed has sent since the last on its `sent` list. */
struct journal {
    struct entry *entries;
    size_t capacity, count;
};

struct feed {
    struct list unsent, sent;
    struct journal journal;
    size_t load, sent_count, window;
    uint64_t next_number;
    parcel_flow *flow;
    struct contact *contact;
    struct route *route;
    struct set *set;
    uint32_t id;
    bool is_open, is_planned;
    int end;                    /* the status of its END, or 0 */
    uint64_t serial, name_hash; /* its queue's */
    struct list in_flow;
    char queue[NAME_SIZE];
};

struct parcel_output {
    bool is_spare; /* left by a parcel_flow_output that failed, for the next to take */
    struct list in_flow, routes;
    parcel_flow *flow;
    size_t bound_count;
    struct route *only_route; /* unless more or fewer are bound */
    struct feed *only_feed;   /* if that route leads to one queue, and is not paused */
    parcel_output_spec spec;
    char name[NAME_SIZE];
};

struct delivery {
    struct list in_feed;
    struct shipment *shipment;
    uint64_t number;
    uint16_t epoch;
    bool is_redelivered;
};

/* One block: this, its deliveries, its chunks, its body, room for a trailer, and
 * any copied chunks. */
struct shipment {
    struct list in_flow, in_due;
    parcel_output *output;
    uint64_t serial, key;
    size_t size, body_size, chunk_count;
    unsigned char *body;
    parcel_chunk *chunks;
    parcel_completion completion;
    const parcel_item *origin; /* if it is being forwarded */
    parcel_error *failure;     /* the first; NULL also if there was no memory for it */
    int status;
    unsigned pending, holds; /* deliveries; and loans to the port, and running callbacks */
    uint8_t hops;
    bool leaves_now, is_reported;
    struct delivery deliveries[];
};

/* plans.c */
/* Brings the plans and contacts into line with the facts. False if memory is short. */
bool plans_update(parcel_flow *flow);
/* Fails with ENOENT, EINVAL or EREFUSED. The feed may have no room. */
int plan_choose(struct route *route, const parcel_item *item, struct feed **feed,
                parcel_error *error);
/* Frees the feeds and contacts that have no more use. */
void plans_tidy(parcel_flow *flow);
void plans_destroy(parcel_flow *flow);

/* feeds.c */
void feed_add(struct feed *feed, struct delivery *delivery);
void feed_pump(struct feed *feed);
/* Ends the feeds of lost contacts, drops what has been cleared, and pumps all. */
void feeds_review(parcel_flow *flow);
void feeds_fail_all(parcel_flow *flow);
void feeds_lose_peer(parcel_flow *flow, parcel_peer peer, const parcel_error *why);
void feeds_take_notice(parcel_flow *flow, parcel_peer from, const struct notice *notice);
/* The sent delivery that an answer is for, or NULL. */
struct delivery *feeds_find_answered(parcel_flow *flow, parcel_peer from,
                                     const struct trailer *trailer);

static inline bool feed_has_room(const struct feed *feed)
{
    return feed->load < feed->window && feed->is_open;
}

/* journal.c */
enum { JOURNAL_BODY = 104 };

static inline bool journal_takes(const parcel_item *item)
{
    return item->chunk_count == 0 && item->body_size <= JOURNAL_BODY &&
           !(item->flags & PARCEL_NOW) && !has_completion(&item->completion);
}

/* The feed must have room. False if the item needs a shipment after all. */
bool journal_send(struct feed *feed, const parcel_item *item);
/* Ends the items that it can, and leaves the outcome's others on the `sent` list. */
void journal_take_outcome(struct feed *feed, const struct notice *outcome);
/* Moves all to the `sent` list. */
void journal_unpack(struct feed *feed);

/* shipments.c */
/* Returns the delivery, on no feed yet, of a new shipment that copies the item; or NULL. */
struct delivery *shipment_of_one_route(parcel_output *output, const parcel_item *item);
parcel_item shipment_item(const struct shipment *shipment);
/* One of its deliveries has ended. `failure` may be NULL. */
void shipment_note_outcome(struct shipment *shipment, const parcel_error *failure);
void shipment_let_go(struct shipment *shipment);
/* These two leave the lock while user code runs. */
void shipments_report(parcel_flow *flow);
void shipments_take_answer(parcel_flow *flow, parcel *p);
