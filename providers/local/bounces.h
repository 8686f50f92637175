/* Reads through a bounce buffer: the peer copies each piece into the segment, and we copy it out.
 * It works on any memory, but only while the peer polls. */
#pragma once

#include "local/state.h"

int bounces_read(struct outbound *outbound, struct read_part whole, struct link_op *op);
/* Returns whether any got further. */
bool bounces_advance(struct outbound *outbound);
/* Fails those that are waiting. */
void bounces_abandon(struct outbound *outbound);
