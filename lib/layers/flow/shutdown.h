/* Stops a member that has been aborted or closed, or has run out of memory. */
#pragma once

#include "layers/flow/member.h"

/* Fails all the flow's work, now and from now on. */
void flow_fail(parcel_flow *flow, int code, const char *why);
