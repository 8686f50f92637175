/* What goes over a liveness connection: a TCP connection between two ports, beside their fabric.
 *
 *   first           the handshake of security/handshake.h, whose preamble is HANDSHAKE
 *   between ranks   HELLO ->                                    then PING, PONG, and
 *   with a guest    JOIN -> <- WELCOME  READY -> <- READY       at the end LEAVING or PARTED
 *
 * Either end may send PARTED at any time, with a sentence that says why. A listener that has not
 * begun the handshake may send that, BUSY or LEAVING in its place. */
#pragma once

#include <stdint.h>

/* A rank dials those that are a power of this ahead of it, and so needs their addresses at once. */
enum { LIVENESS_STRIDE_FACTOR = 4 };

enum frame_kind {
    FRAME_HELLO = 1,
    FRAME_JOIN,
    FRAME_WELCOME,
    FRAME_READY,
    FRAME_PING,
    FRAME_PONG,
    FRAME_LEAVING,
    FRAME_PARTED,
    FRAME_BUSY,    /* in place of any answer: it has no descriptor to spare, so dial again later */
    FRAME_LOST,    /* news of a rank, to be passed on; see news.c */
    FRAME_ASKING,  /* as HELLO, for a temporary connection */
    FRAME_RELEASE, /* a temporary connection ends, and both ports go on */
    FRAME_LOOK_UP, /* an address record on its way to the rank in `slot`; see lookup.c */
    FRAME_WATCH,   /* the sender no longer watches the rank in `slot`, which may be alive */
    FRAME_HANDSHAKE,
    FRAME_TRYING, /* before READY, and with its `slot`: the fabric is about to be probed */
    FRAME_OPTIONAL = 1 << 15, /* in a kind: a port that does not know it skips it */
};

#define FRAME_MAGIC UINT32_C(0x72687474) /* "tthr" */

enum { FRAME_MAX_PAYLOAD = 36 * 1024 }; /* an address record with 64 lanes */

/* The first four fields, and PARTED, keep their places in every version. */
struct frame {
    uint32_t magic;
    uint16_t version; /* of the wire format */
    uint16_t kind;
    uint32_t payload_size; /* JOIN, WELCOME: an address record. PARTED, BUSY, LOST: text. */
    uint32_t slot;         /* HELLO: the sender's rank. WELCOME, READY: the receiver's slot there.
        LOST: the rank. */
    uint64_t value;        /* HELLO, WELCOME: the token. PING: whether to report the lanes.
                              PONG: a bit for each lane that has polled since it was last asked.
        JOIN: whether its fabric is full. PARTED: whether the port is ending.
 LEAVING: whether other ranks may be staying. LOST: whether it left. */
};
