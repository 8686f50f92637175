/* The producer's structs. An output has routes, each with a sender for every queue that it can lead
 * to. An accepted item is a request, with a delivery on one sender of each route:
 *
 *   unsent --(the window and the port have room)--> sent --(ACK)--> ended
 *      ^                                              |
 *      +---- to another sender, if its own fails -----+ */
#pragma once

#include "layers/flow/member.h"

/* Another member, or this one, whose queues we send to. */
struct connection {
    struct list in_flow;
    struct member_record record;
    parcel_peer peer;  /* or PARCEL_NO_PEER, for the reason in `error` */
    uint64_t retry_at; /* of connecting */
    bool is_lost;      /* its senders have still to be ended */
    bool is_connecting;
    unsigned users, time_outs;
    char name[NAME_SIZE];
    parcel_error error;
};

struct route_counters {
    uint64_t sent, finished, failed, redelivered;
};

/* Once unbound, it keeps its last target for its unfinished items, and its counters for a while. */
struct route {
    struct list in_output;
    bool is_bound, is_paused;
    bool has_rerouted; /* items that may still be waiting for room at their new queue */
    int policy;        /* 0 for a single queue */
    struct sender **senders;
    size_t sender_count, turn;
    struct sender *chosen; /* for the item being admitted */
    struct set *set;
    parcel_candidate *candidates; /* room for the chooser's */
    parcel_output *output;
    struct route_counters counters;
    struct route_record record;
    uint64_t last_bound; /* its output's `updates` at that time */
    char name[NAME_SIZE];
};

/* The items that a sender has sent since the last on its `sent` list. */
struct ring {
    struct entry *entries;
    size_t capacity, count;
};

/* The producer's end of a stream. */
struct sender {
    struct list unsent, sent;
    struct ring ring;
    size_t load, sent_count, window;
    uint64_t next_number;
    parcel_flow *flow;
    struct connection *connection;
    struct route *route;
    struct set *set;
    uint32_t id;
    bool is_open, is_routed;
    bool has_refused;           /* an item, for want of room */
    int reset;                  /* the status of its RESET, or 0 */
    uint64_t serial, name_hash; /* its queue's */
    struct list in_flow;
    char queue[NAME_SIZE];
};

/* From parcel_flow_end on it takes no item, and once its consumers have been told it has no routes.
 */
enum output_state { OUTPUT_OPEN, OUTPUT_ENDING, OUTPUT_ENDED };

struct parcel_output {
    bool is_abandoned; /* left by a parcel_flow_output that failed, for the next to take */
    struct list in_flow, routes;
    parcel_flow *flow;
    size_t bound_count;
    uint64_t updates;           /* of its routes */
    struct route *only_route;   /* unless more or fewer are bound */
    struct sender *only_sender; /* if that route leads to one queue, and is not paused */
    parcel_output_spec spec;
    enum output_state state;
    size_t producers; /* from parcel_flow_set_producers, or 0 */
    bool wants_room;  /* it has refused an item since its room handler last became due */
    struct list in_writable;
    parcel_room_handler *room_handler;
    void *room_arg;
    char name[NAME_SIZE];
};

struct delivery {
    struct list in_sender;
    struct request *request;
    uint64_t number;
    uint16_t epoch;
    bool is_redelivered, is_rerouted;
};

/* One block: this, its deliveries, its chunks, its body, room for a trailer, and
 * any copied chunks. */
struct request {
    struct list in_flow, in_completed;
    parcel_output *output;
    uint64_t serial, key;
    size_t size, body_size, chunk_count;
    unsigned char *body;
    parcel_chunk *chunks;
    parcel_completion completion;
    const parcel_item *origin; /* if it is being forwarded */
    parcel_error *failure;     /* the first; NULL also if there was no memory for it */
    int status;
    unsigned pending, references; /* deliveries; and zero-copy sends, and running callbacks */
    uint8_t hops;
    bool leaves_now, is_reported;
    struct delivery deliveries[];
};

/* This member's key of a kind that each of an output's producers has. */
static inline struct store_key output_key(const parcel_output *output, const char *kind)
{
    return flow_key(output->flow, "%s/%s/%s", kind, output->name, output->flow->member);
}

static inline uint64_t route_pending(const struct route *route)
{
    return route->counters.sent - route->counters.finished - route->counters.failed;
}

static inline bool route_is_unused(const struct route *route)
{
    return !route->is_bound && route_pending(route) == 0;
}

static inline bool sender_has_room(const struct sender *sender)
{
    return sender->load < sender->window && sender->is_open;
}
