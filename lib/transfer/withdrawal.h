/* Asks for lent buffers back before the receiver has finished with them. */
#pragma once

#include "reliable/types.h"

/* Withdraws the sends to `peer`, or to PARCEL_ALL_PEERS, whose completion has `arg`. Returns how
 * many there were. It takes the lanes' locks itself. */
int withdrawal_begin(struct context *context, parcel_peer peer, const void *arg, int grace_ms);
/* Asks again, and evicts the peers whose time is up. */
void withdrawal_keep_time(struct lane *lane, uint64_t now, bool is_tick);
