/* One liveness connection. socket.c has its connection, protocol.c what is said on it, and
 * liveness.c its clock. All of it runs on the liveness thread. */
#pragma once

#include "liveness/frames.h"
#include "liveness/liveness.h"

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

/* socket.c */
/* As epoll_ctl, on the thread's set. */
void liveness_poll_socket(const struct liveness *liveness, int operation, int socket,
                          uint32_t events, void *what);
/* NULL if memory is short. */
struct connection *connection_create(struct liveness *liveness, enum connection_state state);
void connection_adopt(struct connection *connection, int socket, uint32_t events);
void connection_dial(struct connection *connection, const union net_address *address);
void connection_finish_dialling(struct connection *connection);
void connection_read(struct connection *connection, int most_frames);
/* `cause` is an errno, or 0 for a hang-up. */
void connection_explain_failure(const struct connection *connection, int cause,
                                parcel_error *reason);
void connection_give_up(struct connection *connection, int cause);
/* Gives a guest up at once, and a rank when its last words have been heard. */
void connection_break(struct connection *connection, int cause);
/* Frames are small and rare, so one that does not fit in the socket is dropped: the
 * peer is silent. */
void connection_send(struct connection *connection, struct frame frame, const void *payload);
void connection_cut(struct connection *connection);
void connection_report_request(struct connection *connection, const parcel_error *result);

/* protocol.c */
void connection_connected(struct connection *connection);
void connection_hear(struct connection *connection);
/* The connection has ended, for `reason`. */
void connection_lost(struct connection *connection, const char *reason);
/* Tells the peer why, and cuts. */
void connection_part(struct connection *connection, const char *format, ...) PRINTF_LIKE(2, 3);
/* Tells the peer if the engine has ended it. */
void connection_review(struct connection *connection);
