/* The watcher thread. It keeps the member's copy of the wiring, starts connections, and
 * tells the store what it has seen. It runs no callback, so it works while the application
 * computes. */
#pragma once

#include "layers/flow/member.h"

/* These take the lock themselves. The first reads the wiring as it is now. */
int watcher_start(parcel_flow *flow, uint64_t deadline, parcel_error *error);
void watcher_stop(parcel_flow *flow);
