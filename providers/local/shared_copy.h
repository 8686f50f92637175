/* A large read is shared: the peer is offered about half, to write with process_vm_writev. If it
 * is not polling, it never takes the offer, and the reader copies that half too. */
#pragma once

#include "local/state.h"

bool shared_copy_is_possible(struct outbound *outbound, size_t size);
/* The operation ends in this call or a later poll, and always with an event. */
void shared_copy_read(struct outbound *outbound, struct read_part whole, bool is_mapped,
                      struct link_op *op);
/* For one that waits for its helper. Returns whether it has ended. */
bool shared_copy_advance(struct outbound *outbound);
/* Makes sure that no helper will write to a target from now on. */
void shared_copy_revoke(struct outbound *outbound);
