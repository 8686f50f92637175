/* Runs a stream's handlers: one at a time, in order, on whichever thread gets there first.
 *
 * Parcels are handled straight from their packet while nothing is ahead of them. Behind one that
 * has to be read, they queue as receives (receive.h), and the reads of those that follow start
 * early. */
#pragma once

#include "reliable/types.h"

/* Handles what can be handled, in a stream that the caller holds. It leaves the lane's lock while
 * handlers run. `lone` is NULL, or for an idle stream a packet that has been in no queue. */
void dispatch_run(struct stream *stream, struct link_packet *lone);
bool dispatch_is_idle(const struct stream *stream);
/* Receive budget has been freed on another lane. */
void dispatch_offer_memory(struct lane *lane);
/* Copies the chunks of kept parcels out of the packets that they came in. */
void dispatch_return_packets(struct lane *lane);
void dispatch_abandon(struct stream *stream);
