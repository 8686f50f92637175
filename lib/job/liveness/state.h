/* The liveness thread's state and functions, which only this directory may include. */
#pragma once

#include "base/clock.h"
#include "job/liveness/frames.h"
#include "job/liveness/liveness.h"
#include "job/security/socket.h"

#include <pthread.h>

#define TICK (125 * MILLISECOND)

/* A parcel_connect, shared with the thread. */
struct join_request {
    struct list node;
    union net_address address;
    char host[NI_MAXHOST];        /* as the caller named it */
    _Atomic parcel_peer on_trial; /* or 0 */
    atomic_bool fabric_works, avoids_fabric;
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
    struct list wanted; /* under the lock */
    struct list pending;
    size_t pending_count;
};

struct liveness {
    struct context *context;
    struct liveness_setup *setup;
    int listener, epoll, bell;
    int spare;                 /* given up for a moment, to tell a dialler that there are no more */
    union net_address address; /* the listener's */
    struct rank_state *ranks;
    void (*_Atomic accept_others)(void *arg); /* see liveness_serve_listener */
    void *others_arg;
    bool takes_guests;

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
    CONNECTION_TRYING,     /* a request, or such a guest, waits for the trial of the fabric */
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
    struct peer *peer;            /* held, if it is a guest */
    struct join_request *request; /* until it is over */
    uint64_t ticks, silent_ticks;
    uint64_t short_since, short_until; /* while the peer asks, and we lack descriptors */
    bool has_asked_lanes, has_heard_leaving;
    bool is_temporary;
    bool is_beyond_loopback, avoids_fabric, needs_trial;
    const struct guest_link *guest_links[2]; /* as the port had them when it began */
    bool may_be_unaccepted;                  /* dialled at a contact, and not heard from yet */
    uint64_t useful_at; /* a tick, for a temporary one that we dialled; or else NEVER */
    struct bytes unsent, unread;
    int cause;
    unsigned refusals;
    struct frame frame; /* being acted on */
    unsigned char *payload;
};

/* ---- connection.c: one connection's life, and the frames that it sends ---- */

/* As epoll_ctl, on the thread's set. */
void liveness_poll_socket(const struct liveness *liveness, int operation, int socket,
                          uint32_t events, void *what);
/* NULL if memory is short. */
struct connection *connection_create(struct liveness *liveness, enum connection_state state);
/* Harmless for one that is not among them. */
void connection_leave_strangers(struct connection *connection);
/* A stranger that has got so far cannot be told to come back, and would take a hang-up for our
 * death. */
bool connection_may_be_of_rank(const struct connection *connection);
/* One that is a STRANGER is the handshake's server. False if memory is short. */
bool connection_adopt(struct connection *connection, int socket, uint32_t events);
/* What the socket will not take waits for a flush. A peer that has read nothing for megabytes gets
 * no more, since it is silent anyway. */
void connection_send(struct connection *connection, struct frame frame, const void *payload);
void connection_send_text(struct connection *connection, struct frame frame, const char *text);
void connection_flush(struct connection *connection);

void connection_hold_rank(struct connection *connection, struct peer *rank, bool is_temporary);
void connection_drop_peer(struct connection *connection);
/* NULL unless the peer is a rank. */
struct rank_state *connection_rank(const struct connection *connection);

/* The first closes the socket alone. The second also fails a peer that is still held, and
 * lingers if it has words that wait for the handshake. */
void connection_hang_up(struct connection *connection);
void connection_cut(struct connection *connection);
void connection_report_request(struct connection *connection, const parcel_error *result);
/* `cause` is an errno, or 0 for a hang-up. */
void connection_explain_failure(const struct connection *connection, int cause,
                                parcel_error *reason);

/* ---- socket.c: dials, accepts, and reads frames ---- */

void connection_dial(struct connection *connection);
void connection_finish_dialling(struct connection *connection);
void connection_read(struct connection *connection, int most_reads);

void liveness_take_spare(struct liveness *liveness);
void liveness_accept_strangers(struct liveness *liveness);

/* ---- protocol.c: what is said over a connection, and what follows from it ---- */

void connection_connected(struct connection *connection);
/* Acts on the frame that has just been received. */
void connection_hear(struct connection *connection);
/* The connection has ended: for `reason`, or with an errno that is 0 for a hang-up. */
void connection_lost(struct connection *connection, const char *reason);
void connection_give_up(struct connection *connection, int cause);
/* The handshake has failed, or TLS has; `why` lacks its subject. */
void connection_distrust(struct connection *connection, const parcel_error *why);
/* Gives a guest up at once, and a rank when its last words have been heard. */
void connection_break(struct connection *connection, int cause);
/* Tells the peer why, and cuts. `is_ending` says that the reason holds for every peer. */
void connection_part(struct connection *connection, bool is_ending, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Acts on the outcome of a trial, if there is one. */
void connection_review_trial(struct connection *connection);
/* Tells the peer if the core has ended it. */
void connection_review(struct connection *connection);

/* ---- guest_links.c: which link a guest gets ---- */

/* Our address record, with those of the links beside the fabric. False if memory is short. */
bool connection_write_address(const struct connection *connection, uint64_t host_id,
                              struct bytes *record);
/* Makes a guest of the record in the frame. Fails with a sentence that lacks its subject, and may
 * have set the connection's peer even so. */
int connection_admit(struct connection *connection, uint64_t host_id, uint64_t token,
                     parcel_error *why);
/* Where the secrets of the connection's guest are kept; NULL if it has none. */
struct keyring *connection_keyring(const struct connection *connection);

/* ---- news.c: spreads the news that a rank has ended or fallen silent ---- */

/* The connection has found its peer lost, for a reason that others would find too. With no reason,
 * the peer has left a job that goes on. */
void news_of_loss(struct connection *connection, const char *reason);
/* Acts on a FRAME_LOST. */
void news_take(struct connection *connection);
/* Tells a new connection all the news so far, since losses may have cut its far end off from it. */
void news_repeat(struct connection *connection);

/* This port has given the connection's rank up by itself, so its neighbours must watch it. */
void news_hand_over(struct connection *connection);
/* Acts on a FRAME_WATCH. */
void news_take_over(struct connection *connection);

/* ---- overlay.c: which ranks hold a connection to each other ---- */

enum { SMALL_JOB = 32 };

static inline bool overlay_is_large(const struct liveness *liveness)
{
    return liveness->context->ranks > SMALL_JOB;
}

void overlay_open(struct liveness *liveness);
/* The next living rank of the ring. Nobody else may be watching it. */
size_t overlay_successor(struct liveness *liveness);
/* Dials the ranks that other threads have asked for, and those that a loss calls for. */
void overlay_review(struct liveness *liveness);
void overlay_tick(struct liveness *liveness);

/* ---- lookup.c: finds a rank's address at first contact ---- */

/* Sends the questions that other threads have asked for. */
void lookups_review(struct liveness *liveness);
/* Repeats them by other ways, and in the end gives up. */
void lookups_tick(struct liveness *liveness);
/* Acts on a FRAME_LOOK_UP. */
void lookups_take(struct connection *connection);
