/* One tether. socket.c has its connection, conversation.c what is said on it, and tethers.c its
 * clock. All of it runs on the tethers' thread. */
#pragma once

#include "tether/frames.h"
#include "tether/tethers.h"

enum tether_state {
    TETHER_RESTING, /* between two attempts to dial */
    TETHER_DIALLING,
    TETHER_STRANGER,   /* accepted, and nothing is known of it */
    TETHER_JOINING,    /* a visit has sent JOIN */
    TETHER_WELCOMED,   /* a guest has been sent WELCOME */
    TETHER_CONFIRMING, /* a visit has sent READY */
    TETHER_HOLDING,
    TETHER_BROKEN, /* a rank's connection has ended, for `cause` */
    TETHER_CUT,    /* to be freed */
};

struct tether {
    struct list node;
    struct tethers *tethers;
    enum tether_state state;
    int socket;
    struct peer *peer;   /* held */
    struct visit *visit; /* until it is over */
    uint64_t ticks, silent_ticks;
    bool has_asked_lanes, has_heard_leaving;
    int cause;
    struct frame frame; /* being received */
    unsigned char *payload;
    size_t received;
};

/* socket.c */
/* As epoll_ctl, on the thread's set. */
void tethers_poll_socket(const struct tethers *tethers, int operation, int socket, uint32_t events,
                         void *what);
/* NULL if memory is short. */
struct tether *tether_create(struct tethers *tethers, enum tether_state state);
void tether_adopt(struct tether *tether, int socket, uint32_t events);
void tether_dial(struct tether *tether, const union net_address *address);
void tether_finish_dialling(struct tether *tether);
void tether_read(struct tether *tether, int most_frames);
/* `cause` is an errno, or 0 for a hang-up. */
void tether_explain_failure(const struct tether *tether, int cause, parcel_error *reason);
void tether_give_up(struct tether *tether, int cause);
/* Gives a guest up at once, and a rank when its last words have been heard. */
void tether_break(struct tether *tether, int cause);
/* Frames are small and rare, so one that does not fit in the socket is dropped: the
 * peer is silent. */
void tether_send(struct tether *tether, struct frame frame, const void *payload);
void tether_cut(struct tether *tether);
void tether_report_visit(struct tether *tether, const parcel_error *result);

/* conversation.c */
void tether_connected(struct tether *tether);
void tether_hear(struct tether *tether);
/* The connection has ended, for `reason`. */
void tether_lost(struct tether *tether, const char *reason);
/* Tells the peer why, and cuts. */
void tether_part(struct tether *tether, const char *format, ...) PRINTF_LIKE(2, 3);
/* Tells the peer if the engine has ended it. */
void tether_review(struct tether *tether);
