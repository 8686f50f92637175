/* Runs operations' callbacks, outside the lock and each exactly once. */
#include "core/op.h"
#include "base/error.h"

#include <inttypes.h>

OUT_OF_LINE static void record_time(const struct op *op)
{
    static const uint8_t kinds[] = {
        [OP_SEND] = TRACE_LENT, [OP_CALL] = TRACE_CALL, [OP_FETCH] = TRACE_FETCH};
    struct lane *lane = op->stream->lane;
    if (op->kind == OP_SEND && lane->context->options.timing) {
        lane->counters.of[COMPLETIONS_TIMED]++;
        lane->counters.of[COMPLETION_NS] += lane_now(lane) - op->begun;
    }
    stream_trace(op->stream,
                 (struct trace_event){kinds[op->kind], .action = op->action, .began = op->begun});
}

void op_retire(struct op *op)
{
    struct stream *stream = op->stream;
    if (unlikely(op->is_timed))
        record_time(op);
    cache_give(&stream->lane->cache, op);
    stream_end_work(stream);
}

static inline void queue_if_due(struct op *op)
{
    struct lane *lane = op->stream->lane;
    if (op->is_due)
        return;
    if (op->has_buffers_back && !completion_is_wanted(&op->callbacks)) {
        op_retire(op);
    } else if (op->has_buffers_back ||
               (op->status < 0 && op->callbacks.release && !op->is_reported)) {
        /* Another thread may get the buffers back meanwhile, so what to run is decided now. */
        op->is_last_run = op->has_buffers_back;
        op->is_due = true;
        op->next_due = NULL;
        *lane->last_due = op;
        lane->last_due = &op->next_due;
        lane->work |= WORK_COMPLETE;
    }
}

void op_settle(struct op *op, int status)
{
    if (!op->is_settled) {
        op->is_settled = true;
        op->status = status;
        if (unlikely(status < 0) && op->kind == OP_FETCH && !op->callbacks.done)
            stream_raise(op->stream, PARCEL_EVENT_FETCH_FAILED);
    }
    queue_if_due(op);
}

void op_end(struct op *op, int status)
{
    op->has_buffers_back = true;
    op_settle(op, status);
}

OUT_OF_LINE static void report_failure(const struct op *op)
{
    parcel_error error;
    parcel_peer peer = op->stream->peer->id;
    int status = op->status;
    if (status == PARCEL_ENOACTION)
        peer_explain_no_action(peer, op->action, &error);
    else if (status == PARCEL_ENOENT)
        fail_peer(&error, status, peer, "peer %" PRIu64 " revoked its window meanwhile", peer);
    else if (status == PARCEL_ECANCELED && op->kind == OP_SEND)
        fail_peer(&error, status, peer,
                  "the parcel for action %" PRIu32 " of peer %" PRIu64 " was withdrawn", op->action,
                  peer);
    else if (status == PARCEL_ETIMEDOUT || status == PARCEL_ECANCELED || status == PARCEL_ENOREPLY)
        fail_peer(&error, status, peer, "the call to action %" PRIu32 " of peer %" PRIu64 " %s",
                  op->action, peer,
                  status == PARCEL_ETIMEDOUT   ? "timed out waiting for its reply"
                  : status == PARCEL_ECANCELED ? "was cancelled"
                                               : "was let go with no reply");
    else
        peer_explain_status(op->stream->peer, &error);
    op->callbacks.done(&error, op->callbacks.arg);
}

void ops_complete(struct lane *lane)
{
    struct op *due = lane->first_due;
    lane->first_due = NULL;
    lane->last_due = &lane->first_due;
    lane->work &= ~(unsigned)WORK_COMPLETE;
    lane_leave_for_callback(lane);
    for (const struct op *op = due; op; op = op->next_due) {
        const parcel_completion *callbacks = &op->callbacks;
        if (callbacks->done && !op->is_reported) {
            if (unlikely(op->status < 0))
                report_failure(op);
            else
                callbacks->done(NULL, callbacks->arg);
        }
        if (callbacks->release && op->is_last_run)
            callbacks->release(callbacks->arg);
        host_tell_waiters(lane->host);
    }
    lane_return_from_callback(lane);
    for (struct op *op; (op = due) != NULL;) {
        due = op->next_due;
        if (likely(op->is_last_run)) {
            op_retire(op);
        } else {
            op->is_reported = true;
            op->is_due = false;
            queue_if_due(op);
        }
    }
}
