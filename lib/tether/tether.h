/* One tether, and the two files that handle it: conversation.c for what is said, and tethers.c for
 * the sockets and the clock. All of it runs on the tethers' thread. */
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
    bool has_asked_lanes, is_mourned;
    int cause;
    struct frame frame; /* being received */
    unsigned char *payload;
    size_t received;
};

/* tethers.c */
/* Frames are small and rare, so one that does not fit in the socket is dropped: the peer is silent.
 */
void tether_send(struct tether *tether, struct frame frame, const void *payload);
void tether_cut(struct tether *tether);
void tether_end_visit(struct tether *tether, const parcel_error *result);

/* conversation.c */
void tether_connected(struct tether *tether);
void tether_hear(struct tether *tether);
/* The connection has ended, for `reason`. */
void tether_lost(struct tether *tether, const char *reason);
/* Tells the peer why, and cuts. */
void tether_part(struct tether *tether, const char *format, ...) PRINTF_LIKE(2, 3);
/* Tells the peer if the engine has ended it. */
void tether_review(struct tether *tether);
