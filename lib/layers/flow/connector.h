/* Connects to the members outside the job. These are for the watcher thread, and take the lock. */
#pragma once

#include "layers/flow/member.h"

/* Starts the attempts that are due, and waits for none. Returns when to call it again. */
uint64_t connector_poll(parcel_flow *flow);
/* Waits for the attempts that are under way. */
void connector_join_all(parcel_flow *flow);
