/* What a running core can say of itself. These take the lanes' locks, and leave out a lane whose
 * thread is stuck with its lock held. */
#pragma once

#include "core/core.h"

/* state.c. False, with the lock not taken, if the lane is stuck. */
bool inspect_lock(struct lane *lane);
void inspect_describe_lanes(struct context *context, FILE *out);
void inspect_diagnose(struct context *context, struct causes *causes);

/* counters.c. One JSON object. `provider` names the fabric. */
void inspect_write_json(struct context *context, const char *provider, FILE *out);

/* timeline.c. Every rank empties the trace option's file before any writes to it. A write adds the
 * events since the last. `origin` is the time of day that stands for 0, in nanoseconds. */
int timeline_create(const char *path, parcel_error *error);
int timeline_write(struct context *context, const char *path, uint64_t origin, uint64_t deadline,
                   parcel_error *error);
