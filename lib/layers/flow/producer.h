/* The producer's side. An output has routes, each with a sender for every queue that it can lead
 * to. An accepted item is a request, with a delivery on one sender of each route:
 *
 *   unsent --(the window and the port have room)--> sent --(ACK)--> ended
 *      ^                                              |
 *      +---- to another sender, if its own fails -----+ */
#pragma once

#include "layers/flow/member.h"

/* Another member, or this one, whose queues we send to. */
struct connection {
    struct list in_flow, in_attempts;
    parcel_flow *flow;
    struct member_record record;
    parcel_peer peer;              /* or PARCEL_NO_PEER, for the reason in `error` */
    uint64_t retry_at, give_up_at; /* of connecting */
    bool is_lost;                  /* its senders have still to be ended */
    bool is_connecting;
    pthread_t thread; /* while it is among the attempts */
    unsigned users;
    char name[NAME_SIZE];
    parcel_error error;
};

struct route_counters {
    uint64_t sent, finished, failed, redelivered;
};

/* Once unbound, it keeps its last target for its unfinished items, and its counters for a while. */
struct route {
    struct list in_output, in_stale;
    struct list streams; /* all its senders, and not only those that it leads to now */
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
    char name[NAME_SIZE];
};

/* The items that a sender has sent since the last on its `sent` list. */
struct ring {
    struct entry *entries;
    size_t capacity, count;
    size_t batched; /* the last of them, which count as sent but have not left yet */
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
    struct list in_flow, in_route, in_batching;
    struct hash_node by_id;
    char queue[NAME_SIZE];
};

/* From parcel_flow_end on it takes no item, and once none is pending it has no routes. */
enum output_state { OUTPUT_OPENING, OUTPUT_OPEN, OUTPUT_ENDING, OUTPUT_ENDED };

struct parcel_output {
    struct list in_flow, routes;
    struct hash_node by_name;
    parcel_flow *flow;
    size_t bound_count;
    bool is_paused;             /* one of its bound routes is */
    struct sender *only_sender; /* if its one route leads to one queue, and is not paused */
    parcel_output_spec spec;
    enum output_state state;
    size_t producers; /* from parcel_flow_set_producers, or 0 */
    size_t ordinal;   /* how many its member had opened before */
    size_t requests;  /* unreported */
    parcel_error
        unheard; /* the first failure that no listener, completion or flush has been given */
    char failure[TEXT_SIZE];    /* that it ends with */
    _Atomic uint64_t last_feed; /* stands for the queue that it last forwarded from */
    bool wants_room;            /* it has refused an item since its room handler last became due */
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
    uint8_t retries;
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

/* Gives the failure that nobody has been told of, once; or 0. */
int output_take_unheard(parcel_output *output, parcel_error *error);

/* ---- requests.c: accepted items, as their producer keeps them ---- */

struct send_args {
    parcel_output *output;
    const parcel_item *item;
    const parcel_item *origin; /* the same, if it is being forwarded */
    size_t copied;             /* bytes of chunks */
    bool waits;                /* or else a refusal is for the room handler to follow up */
};

/* Its deliveries are the caller's to fill in. NULL if memory is short. */
struct request *request_create(const struct send_args *args, size_t routes);
parcel_item request_item(const struct request *request);
/* One of its deliveries has ended. `failure` may be NULL. */
void request_note_outcome(struct request *request, const parcel_error *failure);
void request_release(struct request *request);
/* Runs the callbacks of completed requests, and leaves the lock meanwhile. */
void requests_report(parcel_flow *flow);
/* The request whose callbacks this thread is running, or NULL. It needs no lock. */
const struct request *request_being_reported(void);

/* ---- ring.c: a sender's small items that have not been acknowledged ---- */

static inline bool ring_fits(const parcel_item *item)
{
    return item->chunk_count == 0 && item->body_size <= MOST_BATCHED_BODY &&
           !(item->flags & PARCEL_NOW) && !has_completion(&item->completion);
}

/* The sender must have room. False if the item needs a request after all. */
bool ring_send(struct sender *sender, const parcel_item *item);
/* Ends the items that it can, and leaves the ACK's others on the `sent` list. */
void ring_take_ack(struct sender *sender, const struct control *ack);
/* Moves all to the `sent` list, or those that are batched to the `unsent` one. */
void ring_unpack(struct sender *sender);
void ring_send_batch(struct sender *sender);

/* ---- batches.c: sees to it that batched items leave ---- */

/* False if the sender may not batch. */
bool batches_begin(struct sender *sender);
void batches_send(parcel_flow *flow);
/* Sends what is batched, and batches no more. It takes the lock itself. */
void batches_stop(parcel_flow *flow);

/* ---- room.c: tells an output that has refused an item when to try again ---- */

/* `route` is the one whose chosen sender had no room, or NULL for another reason. */
void room_note_refusal(parcel_output *output, struct route *route);
/* For a sender that has refused an item, and now has room. */
void room_note_sender(struct sender *sender);
/* For a change of the wiring, of a connection, or of the flow's error. */
void room_note_change(parcel_flow *flow);
void room_note_output(parcel_output *output);
/* Runs the handlers that are due, and leaves the lock meanwhile. */
void room_report(parcel_flow *flow);

/* ---- routing.c: turns the wiring into each output's routes, senders and connections ---- */

parcel_output *routing_find_output(const parcel_flow *flow, const char *name);
/* These mark routes as stale: one, those to a queue or a group, those of an output, or all. */
void routing_note_route(parcel_flow *flow, const char *route, const char *output);
void routing_note_target(parcel_flow *flow, const char *target);
void routing_note_output(parcel_output *output);
void routing_note_all(parcel_flow *flow);
/* Brings the stale routes into line with the table. If memory is short, the flow fails. */
void routing_update(parcel_flow *flow);
void routing_destroy(parcel_flow *flow);

/* ---- balancer.c: picks the queue that an item goes to, by its route's policy ---- */

/* Fails with ENOENT, EINVAL or EREFUSED. The sender may have no room. */
int balancer_choose(struct route *route, const parcel_item *item, struct sender **sender,
                    parcel_error *error);

/* ---- senders.c: the producer's ends of the streams ---- */

void sender_add(struct sender *sender, struct delivery *delivery);
/* Opens the stream if need be, and sends what the window and the port have room for. */
void sender_push(struct sender *sender);

/* Moves items off lost connections, drops those that have been cleared, and pushes the rest. */
void senders_review(parcel_flow *flow);
void senders_review_route(struct route *route);
/* Frees the senders and connections that have no more use. */
void senders_collect(parcel_flow *flow);
void senders_fail_all(parcel_flow *flow);
void senders_lose_peer(parcel_flow *flow, parcel_peer peer, const parcel_error *why);
void senders_take_control(parcel_flow *flow, parcel_peer from, const struct control *control);
/* A handler for the port. It takes the lock itself. */
void senders_take_answer(parcel *p, void *flow);

/* ---- ending.c: what a producer tells its consumers through the store ---- */

/* These two take the lock themselves. */
int ending_publish(parcel_output *output, const char *state, uint64_t deadline,
                   parcel_error *error);
void ending_note_forward(parcel_output *output, const parcel_item *item);
void ending_note_send(parcel_flow *flow, const parcel_item *item);
void ending_note_finish(parcel_flow *flow);
/* For a member that was taken for lost, whose run may have been swept away meanwhile. */
void ending_restore(parcel_flow *flow);

/* ---- connector.c: for the watcher thread; these take the lock ---- */

/* Starts the attempts that are due, and waits for none. Returns when to call it again. */
uint64_t connector_poll(parcel_flow *flow);
/* Waits for the attempts under way, and gives up on the members that have not been reached. */
void connector_stop(parcel_flow *flow);
