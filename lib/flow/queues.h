/* What closing a flow needs of its queues. */
#pragma once

#include "flow/member.h"

void queues_stop(parcel_flow *flow);
void queues_destroy(parcel_flow *flow);
