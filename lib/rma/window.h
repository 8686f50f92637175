/* What the rest of this layer needs of window.c. */
#pragma once

#include "rma/state.h"

/* Nothing may be using it. */
void window_destroy(parcel_window *window);
