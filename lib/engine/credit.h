/* A stream's flow control, in both directions. Every header carries the running totals, so a lost
 * or late one does no harm. The totals wrap at 2^32.
 *
 * A window limits two things. Its bytes bound the parcels that the receiver has not finished with,
 * kept ones included. Divided by the link's packet_cost, it bounds the packets not yet received,
 * and so what the provider buffers. Windows start small, and double with use while the budget
 * allows. */
#pragma once

#include "wire/format.h"

#include <stdbool.h>
#include <stddef.h>

struct stream;

enum {
    /* Memory per byte of window: one for the provider, and two since blocks are powers of two. */
    CREDIT_MEMORY_FACTOR = 3,
    /* A packet may use a quarter of the window, and credit returns by the quarter. */
    CREDIT_PARTS = 4,
    /* No link lets more packets than this be unacknowledged. */
    CREDIT_MAX_PACKETS = 1024,
};

struct credit {
    /* What the peer allows us. */
    uint32_t sent, acknowledged, packet_window; /* packets */
    uint32_t charged, limit, window;            /* bytes */

    /* What we allow the peer. */
    uint32_t received, received_told, packets_per_ack;
    uint32_t arrived, consumed, limit_due, limit_told;
    uint32_t received_at_growth, consumed_at_growth;
    uint8_t own_window_log2;
    size_t held; /* by parcels that are waiting or kept */
};

void credit_init(struct stream *stream);
void credit_destroy(struct stream *stream);

/* The window that the peer allows us. */
void credit_set_window(struct stream *stream, unsigned window_log2);
/* Tells the peer, if enough has been received or freed since it was last told. */
void credit_review(struct stream *stream);
void credit_hold(struct stream *stream, size_t bytes);
void credit_let_go(struct stream *stream, size_t bytes);

static inline bool comes_after(uint32_t total, uint32_t other)
{
    return (int32_t)(total - other) > 0;
}

static inline bool credit_allows(const struct credit *credit, uint32_t charge)
{
    return credit->sent - credit->acknowledged < credit->packet_window &&
           charge <= credit->limit - credit->charged;
}

/* Takes in what a header says of our packets. A total that could not be ahead is an old one. */
static inline void credit_learn(struct credit *credit, const struct wire_header *header)
{
    uint32_t packets = (header->received - credit->acknowledged) & WIRE_16_BITS;
    uint32_t bytes =
        ((header->limit - credit->limit / WIRE_ALIGNMENT) & WIRE_24_BITS) * WIRE_ALIGNMENT;
    if (packets <= credit->sent - credit->acknowledged)
        credit->acknowledged += packets;
    if (credit->limit + bytes - credit->charged <= UINT32_C(1) << WIRE_MAX_WINDOW_LOG2)
        credit->limit += bytes;
}

/* Works out the limit for the next header, so that a send need not. */
static inline void credit_raise_limit(struct credit *credit)
{
    uint32_t window = UINT32_C(1) << credit->own_window_log2;
    uint32_t due = credit->consumed + (credit->held < window ? window - (uint32_t)credit->held : 0);
    if (comes_after(due, credit->limit_due))
        credit->limit_due = due;
}
