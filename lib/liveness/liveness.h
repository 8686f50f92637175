/* Liveness and handshakes. libfabric says nothing when a peer dies, so each peer that has been
 * contacted is also held by a socket, which the kernel closes with its process and over which pings
 * find a silent one.
 *
 * One thread serves them. It never enters libfabric or takes a lane's lock, so it answers while the
 * application computes, and goes on working if a link wedges. */
#pragma once

#include "base/net.h"
#include "engine/engine.h"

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
    struct engine *engine;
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

void liveness_init(struct liveness *liveness, struct engine *engine);
/* Makes `rank_addresses`, which must then be filled. */
int liveness_expect_ranks(struct liveness *liveness, size_t ranks, parcel_error *error);
int liveness_listen(struct liveness *liveness, const union net_address *address,
                    parcel_error *error);
/* Starts the thread, unless it runs already. */
int liveness_start(struct liveness *liveness, parcel_error *error);
/* Tells every peer that this port has left, or its ranks that it has failed them, and frees all. */
void liveness_close(struct liveness *liveness, bool leaves_cleanly);

/* The engine's hooks. */
void liveness_watch_rank(struct liveness *liveness, uint32_t rank);
void liveness_review(struct liveness *liveness);

/* NULL if memory is short. When the request is over, the engine's host is woken. */
struct connect_request *liveness_begin_request(struct liveness *liveness,
                                               const union net_address *address);
/* Frees it, and returns its result: a time-out, if it is not over. */
int liveness_collect_request(struct liveness *liveness, struct connect_request *request,
                             parcel_peer *peer, parcel_error *error);
