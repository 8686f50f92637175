/* The origin's side of a shared window (segments.h). */
#pragma once

#include "layers/rma/state.h"

/* These two need the lock. If the window cannot be mapped, its operations go as parcels. */
void mapping_open(parcel_remote *remote);
void mapping_close(parcel_remote *remote);
/* Performs an operation that has been checked, by loads and stores. */
int mapping_perform(parcel_remote *remote, const struct rma_operation *operation,
                    parcel_error *error);
/* The same, with an outcome that waits for the next progress like any other, and meanwhile takes
 * room in the backlog. */
int mapping_perform_later(parcel_remote *remote, const struct rma_operation *operation,
                          parcel_completion callbacks, int timeout_ms, parcel_error *error);
