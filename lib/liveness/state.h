/* The liveness thread's state, which only this directory may include. */
#pragma once

#include "base/net.h"
#include "lane/lane.h"
#include "liveness/frames.h"

#include <pthread.h>

/* A parcel_connect, shared with the thread. */
struct connect_request {
    struct list node;
    union net_address address;
    atomic_bool is_over;
    atomic_bool is_abandoned; /* by its caller, so that the thread must free it */
    parcel_peer peer;
    parcel_error result;
    atomic_int last_errno;
};

struct liveness {
    struct context *context;
    int listener, epoll, bell;
    union net_address address;         /* the listener's */
    union net_address *rank_addresses; /* by rank */
    bool takes_guests, can_wedge;

    struct lock lock; /* for what other threads ask of this one, down to `is_running` */
    struct list new_requests;
    uint32_t *new_ranks;
    size_t new_rank_count;
    bool must_stop;
    bool is_running;

    pthread_t thread;
    struct list all;
    size_t ranks_called; /* of `new_ranks` */
    bool is_listener_paused, has_broken;
    uint64_t wedge_mark;
    unsigned wedged_ticks;
};

enum connection_state {
    CONNECTION_RESTING, /* between two attempts to dial */
    CONNECTION_DIALLING,
    CONNECTION_STRANGER,   /* accepted, and nothing is known of it */
    CONNECTION_JOINING,    /* a request has sent JOIN */
    CONNECTION_WELCOMED,   /* a guest has been sent WELCOME */
    CONNECTION_CONFIRMING, /* a request has sent READY */
    CONNECTION_HOLDING,
    CONNECTION_BROKEN, /* a rank's connection has ended, for `cause` */
    CONNECTION_CUT,    /* to be freed */
};

struct connection {
    struct list node;
    struct liveness *liveness;
    enum connection_state state;
    int socket;
    struct peer *peer;               /* held */
    struct connect_request *request; /* until it is over */
    uint64_t ticks, silent_ticks;
    bool has_asked_lanes, has_heard_leaving;
    int cause;
    struct frame frame; /* being received */
    unsigned char *payload;
    size_t received;
};
