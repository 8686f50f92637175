/* The consumer's side of end of input. */
#pragma once

#include "layers/flow/member.h"

/* For any change of the table that may end an output, or lead one to a queue. */
void eof_note_change(parcel_flow *flow);
/* Ends the inputs that are due and runs their handlers, and leaves the lock meanwhile. */
void eof_review(parcel_flow *flow);
