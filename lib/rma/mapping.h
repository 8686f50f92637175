/* An allocated window is a file in memory, which peers on this host map.
 *
 * A mapping cannot be taken away from a peer. So a revocation moves the *target* instead, to a copy
 * at the same address, and whatever a peer stores later goes to pages that nobody reads. */
#pragma once

#include "rma/state.h"

/* The target's side. The window's key must be complete, but for how to map it. */
int mapping_create(parcel_window *window, parcel_error *error);
int mapping_withdraw(parcel_window *window, parcel_error *error);
void mapping_destroy(parcel_window *window);

/* The origin's side. If the window cannot be mapped, its operations go as parcels. */
void mapping_open(parcel_remote *remote);
void mapping_close(parcel_remote *remote);
/* Performs an operation that has been checked, by loads and stores. */
int mapping_perform(parcel_remote *remote, const struct rma_operation *operation,
                    parcel_error *error);
/* The same, with an outcome that waits for the next progress, like any other. */
int mapping_perform_later(parcel_remote *remote, const struct rma_operation *operation,
                          parcel_completion callbacks, parcel_error *error);
