/* A link that makes another's packets arrive once and in order. It numbers them, sorts them as they
 * come, and drops repeats and those of strangers. It posts a failed send or read again. */
#pragma once

#include "link.h"

#include <assert.h>

enum packet_flag {
    PACKET_PROBE = 1 << 0, /* asks for an answer, to learn what has arrived */
    PACKET_ANSWER = 1 << 1,
    PACKET_GREETING = 1 << 2, /* only names its sender, for a link that is making a connection */
};

enum { PACKET_NUMBER_MASK = 0x7fff };

/* A packet with anything behind this uses up `sequence`. Numbers are cut to their low bits. */
struct packet_header {
    uint64_t token;
    uint64_t source : 24; /* the sender's slot in the receiver's directory */
    uint64_t lane : 6;    /* the sender's */
    uint64_t flags : 4;
    uint64_t sequence : 15;
    uint64_t received : 15; /* in the opposite direction: the next number expected */
};
static_assert(sizeof(struct packet_header) == LINK_HEADROOM, "it is written in the headroom");

/* Puts such a link in the place of one lane's. False if memory is short. */
bool packets_wrap(struct link **link);
