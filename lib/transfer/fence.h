/* A guest could begin a read, leave the bytes in our socket's queue, and acknowledge the send. Once
 * the memory had been used again, it would get what was meant for another. So on a link that
 * finishes begun reads, a guest's send keeps its buffers until a later packet has left. */
#pragma once

#include "reliable/types.h"

struct send;

/* For a guest's send whose ack has just come. */
void fence_hold(struct send *send);
/* Posts that packet, if any send waits for one. */
void fence_pump(struct stream *stream);
void fence_abandon(struct stream *stream);
