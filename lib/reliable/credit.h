/* A stream's flow control, in both directions. Every header carries the running totals, so a lost
 * or late one does no harm. The totals wrap at 2^32.
 *
 * A window limits two things. Its bytes bound the parcels that the receiver has not finished with,
 * kept ones included. Divided by the link's packet_cost, it bounds the packets not yet received,
 * and so what the provider buffers. Windows start small, and double with use while the budget
 * allows. When it does not, idle peers are asked to give theirs back. */
#pragma once

#include "reliable/types.h"

enum {
    /* Memory per byte of window: one for the provider, and two since blocks are powers of two. */
    CREDIT_MEMORY_FACTOR = 3,
    /* A packet may use a quarter of the window, and credit returns by the quarter. */
    CREDIT_PARTS = 4,
    /* No link lets more packets than this be unacknowledged. */
    CREDIT_MAX_PACKETS = 1024,
};

void credit_init(struct stream *stream);
void credit_destroy(struct stream *stream);

/* The window that the peer allows us. */
void credit_set_window(struct stream *stream, unsigned window_log2);
/* Asks the lane's idle peers for their credit; and takes a RECLAIM, or its answer. */
void credit_reclaim(struct lane *lane);
bool credit_take_control(struct stream *stream, const struct wire_control *control);
/* Tells the peer, if enough has been received or freed since it was last told. */
void credit_review(struct stream *stream);
/* Memory for a waiting or kept parcel counts against its sender's window. */
void credit_hold(struct stream *stream, size_t bytes);
void credit_let_go(struct stream *stream, size_t bytes);
