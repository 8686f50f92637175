/* What the port's callbacks need of the outputs. */
#pragma once

#include "layers/flow/member.h"

/* Leaves the lock while user code runs. */
void outputs_take_answer(parcel_flow *flow, parcel *p);
