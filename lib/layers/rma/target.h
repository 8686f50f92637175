/* Serves the requests of origins that cannot map a window. Every write is this port's own, after
 * its own checks, so no provider is trusted to check keys or to stop a write. */
#pragma once

#include "layers/rma/state.h"

/* The handler of rma->action. */
void target_serve(parcel *p, void *arg);
