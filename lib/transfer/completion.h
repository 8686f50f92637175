/* The end of an operation that borrowed the user's buffers: one outcome, and one release.
 *
 * It waits to be `settled` and for `buffers_free`, in either order. A failure's `done` runs as soon
 * as it is settled if there is a `release`. Otherwise `done` waits for both, and `release` follows
 * it. Then the block is freed. */
#pragma once

#include "reliable/types.h"

enum operation { OPERATION_SEND, OPERATION_CALL, OPERATION_FETCH };

/* It must come first in a block of the lane's cache, which it frees. */
struct completion {
    struct list in_lane, in_stream;
    struct stream *stream;
    parcel_completion callbacks;
    uint64_t started; /* under the timing or trace option, or else NEVER */
    uint64_t begun;   /* roughly */
    parcel_action action;
    int status;
    uint8_t kind;
    bool settled, buffers_free;
    bool queued, last_run; /* for a run of its callbacks, and whether that run frees it */
    bool reported;         /* `done` has run */
};

static inline bool completion_is_wanted(const parcel_completion *callbacks)
{
    return callbacks->done || callbacks->release;
}

void completion_begin(struct completion *completion, struct stream *stream, enum operation kind,
                      parcel_action action);
/* Only the first outcome counts. The status is 0, ENOACTION, a call's, or the peer's. */
void completion_settle(struct completion *completion, int status);
/* The same, and nothing will touch the buffers again. */
void completion_end(struct completion *completion, int status);

/* Runs the callbacks that are due. It leaves the lane's lock meanwhile. */
void completions_run(struct lane *lane);
