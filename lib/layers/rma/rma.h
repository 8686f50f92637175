/* A port's one-sided part, which costs nothing until a window or a remote is first made. */
#pragma once

#include "layers/rma/state.h"

/* NULL on failure, with the code in *status. */
struct rma *rma_of(parcel_port *port, int *status, parcel_error *error);
/* Nothing may be using it. */
void rma_destroy_window(parcel_window *window);
