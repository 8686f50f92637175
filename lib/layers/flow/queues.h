/* What closing a flow needs of its queues. */
#pragma once

#include "layers/flow/member.h"

/* Retires them together, so that one with an unfinished item holds up no other. Takes the lock. */
int queues_retire_all(parcel_flow *flow, uint64_t deadline, parcel_error *error);
void queues_stop(parcel_flow *flow);
void queues_destroy(parcel_flow *flow);
