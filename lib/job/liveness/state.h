/* The liveness thread's state, which only this directory may include. */
#pragma once

#include "base/bytes.h"
#include "base/net.h"
#include "core/core.h"
#include "job/liveness/frames.h"
#include "job/liveness/keys.h"
#include "job/security/socket.h"

#include <pthread.h>

/* A parcel_connect, shared with the thread. */
struct join_request {
    struct list node;
    union net_address address;
    char host[NI_MAXHOST]; /* as the caller named it */
    atomic_bool is_over;
    atomic_bool is_abandoned; /* by its caller, so that the thread must free it */
    parcel_peer peer;
    parcel_error result;
    atomic_int last_errno;
    parcel_error last_answer; /* from a port that was busy; under the lock */
};

struct rank_state {
    union net_address address;
    struct list in_wanted; /* under the lock */
    unsigned connections;  /* that are not temporary */
    bool is_being_asked;   /* over a temporary one */
    bool knows_its_loss, was_reported, was_handed_over;
    uint64_t answering_at, greeting_at; /* the last ticks at which it was doing so */
    struct list in_inherited, in_lookups;
    uint32_t lookup_ticks; /* + 1, while its address is being asked for */
};

struct lookups {
    struct bytes record; /* this port's own */
    int (*introduce)(void *arg, parcel_peer rank, const unsigned char *record, size_t size,
                     parcel_error *error);
    void *arg;
    struct list wanted; /* under the lock */
    struct list pending;
    size_t pending_count;
};

struct liveness {
    struct context *context;
    int listener, epoll, bell;
    int spare;                 /* given up for a moment, to tell a dialler that there are no more */
    union net_address address; /* the listener's */
    struct rank_state *ranks;
    struct liveness_keys keys;
    void (*_Atomic accept_others)(void *arg); /* see liveness_serve_listener */
    void *others_arg;
    bool takes_guests, can_wedge, is_leaving_early;
    /* A fabric that can only ever have so many peers leaves the rest to a local link. */
    _Atomic uint64_t overflow_host_id;
    atomic_size_t fabric_room;

    struct lock lock; /* for what other threads ask of this one, down to `is_running` */
    struct list new_requests;
    struct list wanted;     /* ranks to dial */
    atomic_bool is_closing; /* so ranks may be leaving, and none is dialled for being silent */
    bool must_stop;
    bool is_running;
    struct lock start_lock; /* taken before that one */

    pthread_t thread;
    struct list all;
    struct list strangers; /* the oldest first */
    size_t stranger_count;
    struct list inherited; /* ranks to watch, since a neighbour has stopped */
    struct lookups lookups;
    size_t temporary_count, guest_count;
    unsigned endings_reviewed;
    bool has_news, has_departures; /* of any rank */
    uint64_t ticks;
    uint64_t ticks_unheard; /* since any rank said anything */

    uint64_t frames_sent;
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
    CONNECTION_LINGERING, /* cut, but for last words that must wait for the handshake */
    CONNECTION_BROKEN,    /* a rank's connection has ended, for `cause` */
    CONNECTION_CUT,       /* to be freed */
};

struct connection {
    struct list node, in_strangers;
    struct liveness *liveness;
    enum connection_state state;
    struct secure_socket socket;  /* its descriptor is -1 while there is none */
    struct peer *peer;            /* held */
    struct join_request *request; /* until it is over */
    uint64_t ticks, silent_ticks;
    uint64_t short_since,
        short_until; /* while the peer asks after a port that has no descriptors */
    bool has_asked_lanes, has_heard_leaving;
    bool is_temporary;
    bool may_be_unaccepted; /* dialled at a contact, and not heard from yet */
    uint64_t useful_at;     /* a tick, for a temporary one that we dialled; or else NEVER */
    struct bytes unsent, unread;
    int cause;
    unsigned refusals;
    struct frame frame; /* being acted on */
    unsigned char *payload;
};
