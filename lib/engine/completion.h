/* The end of an operation that borrowed the user's buffers: one outcome, and one release.
 *
 *                  settle                     let_go
 *   UNDER_WAY  ------------->  SETTLED  ------------------>  OVER      (or in the other order)
 *                        (`done` runs now if it is a         (`done` if it has not run, then
 *                         failure and there is a `release`)   `release`; the block is freed)
 */
#pragma once

#include "base/list.h"

#include <parcel/parcel.h>

struct lane;
struct stream;

enum operation { OPERATION_SEND, OPERATION_CALL, OPERATION_FETCH };

/* It must come first in a block of the lane's cache, which it frees. */
struct completion {
    struct list in_lane, in_stream;
    struct stream *stream;
    parcel_completion callbacks;
    uint64_t started; /* under the timing option, or else NEVER */
    uint64_t begun;   /* roughly */
    parcel_action action;
    int status;
    uint8_t kind;
    bool settled, buffers_free;
    bool reported, queued, last_run;
};

static inline bool completion_is_wanted(const parcel_completion *callbacks)
{
    return callbacks->done || callbacks->release;
}

void completion_begin(struct completion *completion, struct stream *stream, enum operation kind,
                      parcel_action action);
/* Only the first outcome counts. The status is 0, ENOACTION, a call's, or the peer's. */
void completion_settle(struct completion *completion, int status);
/* Nothing will touch the buffers again. */
void completion_let_go(struct completion *completion);

/* Runs the callbacks that are due. It leaves the lane's lock meanwhile. */
void completions_run(struct lane *lane);
