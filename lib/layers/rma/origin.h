/* Sends operations to a target as parcels, and follows each call to its one outcome. */
#pragma once

#include "layers/rma/state.h"

/* The operation has been checked against the rkey. */
int origin_send(parcel_remote *remote, const struct rma_operation *operation, int timeout_ms,
                parcel_error *error);
/* The same for an operation with a completion, on a window that is mapped here. */
int origin_perform_mapped(parcel_remote *remote, const struct rma_operation *operation,
                          int timeout_ms, parcel_error *error);
/* Ends one of the remote's holds. The last frees it. */
void origin_drop(parcel_remote *remote);
