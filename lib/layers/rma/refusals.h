/* How a target says no. A put that is no call has its refusal kept for its remote's next flush.
 * These take the lock themselves. */
#pragma once

#include "layers/rma/state.h"

void refusals_reply(parcel *call, const parcel_error *error);
/* Replies, or keeps the refusal. If it cannot be kept, the origin is evicted. */
void refusals_add(struct rma *rma, parcel *p, uint64_t remote, const parcel_error *error);
void refusals_answer_flush(struct rma *rma, parcel *p, uint64_t remote);
void refusals_forget(struct rma *rma, parcel_peer origin);
void refusals_close(struct rma *rma);
