/* Operations: the sends, calls and fetches that have an outcome to report. */
#pragma once

#include "core/stream.h"

enum op_kind { OP_SEND, OP_CALL, OP_FETCH };

/* What borrows the user's buffers, or awaits a reply: it has one outcome, and one release.
 *
 * It waits to be settled and for its buffers, in either order. A failure's `done` runs as soon as
 * it is settled if there is a `release`. Otherwise `done` waits for both, and `release` follows it.
 * It must come first in a block of the lane's cache, which it then frees. */
struct op {
    struct list in_stream;
    struct op *next_due;
    struct stream *stream;
    parcel_completion callbacks;
    uint64_t begun; /* roughly, unless it is timed */
    parcel_action action;
    int status;
    uint8_t kind;
    bool is_timed, is_settled, has_buffers_back;
    bool is_due, is_last_run; /* for a run of its callbacks, and whether that run frees it */
    bool is_reported;
};

static inline bool completion_is_wanted(const parcel_completion *callbacks)
{
    return callbacks->done || callbacks->release;
}

/* Word by word, since a wider load of what the caller has just stored waits for all our stores. */
static inline void completion_copy(parcel_completion *to, const volatile parcel_completion *from)
{
    to->done = from->done;
    to->release = from->release;
    to->arg = from->arg;
}

/* The usual end of one. */
static inline void completion_run(const parcel_completion *callbacks)
{
    if (callbacks->done)
        callbacks->done(NULL, callbacks->arg);
    if (callbacks->release)
        callbacks->release(callbacks->arg);
}

/* Its callbacks are added on acceptance, so that a refusal runs none. */
static inline void op_begin(struct op *op, struct stream *stream, enum op_kind kind,
                            parcel_action action)
{
    *op = (struct op){.stream = stream, .action = action, .kind = (uint8_t)kind};
    stream_begin_work(stream);
}

/* Lists one that has to wait for the peer. */
static inline void op_list(struct op *op, struct list *list)
{
    struct lane *lane = op->stream->lane;
    list_append(list, &op->in_stream);
    op->is_timed = lane->trace || lane->context->options.timing;
    op->begun = unlikely(op->is_timed) ? lane_now(lane) : clock_roughly_now();
}

/* Only the first outcome counts. The status is 0, ENOACTION, a call's, or the peer's. */
void op_settle(struct op *op, int status);
/* The same, and nothing will touch the buffers again. */
void op_end(struct op *op, int status);
/* Frees one that is to have no callback. */
void op_retire(struct op *op);
/* Runs the callbacks that are due. It leaves the lane's lock meanwhile. */
void ops_complete(struct lane *lane);
