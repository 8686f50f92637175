/* The memory that the library allocates for a window. Both functions need the lock. */
#pragma once

#include "layers/rma/state.h"

/* The window's key must be complete, but for how to map it. Fails with ENOMEM. */
int window_allocate_memory(parcel_window *window, parcel_error *error);
/* Harmless if the memory is the program's. */
void window_free_memory(parcel_window *window);
