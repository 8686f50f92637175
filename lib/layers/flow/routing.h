/* Turns the wiring into each output's routes, senders and connections. */
#pragma once

#include "layers/flow/member.h"

/* Brings them into line with the table. If memory is short, the flow fails. */
void routing_update(parcel_flow *flow);
void routing_destroy(parcel_flow *flow);
