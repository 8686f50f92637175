/* Runs completion callbacks, outside the lock and each exactly once. */
#include "transfer/completion.h"

#include "base/error.h"
#include "reliable/events.h"
#include "reliable/stream.h"
#include "transfer/state.h"

#include <inttypes.h>

void completion_begin(struct completion *completion, struct stream *stream, enum operation kind,
                      parcel_action action)
{
    *completion = (struct completion){
        .stream = stream,
        .started = unlikely(lane_is_traced(stream->lane)) ? lane_now(stream->lane) : NEVER,
        .begun = clock_roughly_now(),
        .action = action,
        .kind = (uint8_t)kind};
    list_append(&stream->transfer->operations, &completion->in_stream);
    stream_begin_work(stream);
}

__attribute__((noinline)) static void record_time(const struct completion *completion)
{
    static const uint8_t kinds[] = {[OPERATION_SEND] = TRACE_LENT,
                                    [OPERATION_CALL] = TRACE_CALL,
                                    [OPERATION_FETCH] = TRACE_FETCH};
    struct lane *lane = completion->stream->lane;
    if (completion->kind == OPERATION_SEND && lane->context->options.timing) {
        lane_count(lane, COMPLETIONS_TIMED, 1);
        lane_count(lane, COMPLETION_NS, lane_now(lane) - completion->started);
    }
    stream_trace(completion->stream,
                 (struct trace_event){kinds[completion->kind], .action = completion->action,
                                      .began = completion->started});
}

static void retire(struct completion *completion)
{
    struct stream *stream = completion->stream;
    if (unlikely(completion->started != NEVER))
        record_time(completion);
    list_remove(&completion->in_stream);
    stream_give_memory(stream, completion);
    stream_end_work(stream);
}

static void queue_if_due(struct completion *completion)
{
    if (!completion->settled || completion->queued)
        return;
    bool has_early_news =
        completion->status < 0 && completion->callbacks.release && !completion->reported;
    if (completion->buffers_free && !completion_is_wanted(&completion->callbacks)) {
        retire(completion);
    } else if (completion->buffers_free || has_early_news) {
        completion->queued = true;
        list_append(lane_queue(completion->stream->lane, QUEUE_COMPLETIONS), &completion->in_lane);
    }
}

void completion_settle(struct completion *completion, int status)
{
    if (completion->settled)
        return;
    completion->settled = true;
    completion->status = status;
    if (unlikely(status < 0) && completion->kind == OPERATION_FETCH && !completion->callbacks.done)
        events_raise(completion->stream, PARCEL_EVENT_FETCH_FAILED, 0);
    queue_if_due(completion);
}

void completion_end(struct completion *completion, int status)
{
    completion->buffers_free = true;
    if (completion->settled)
        queue_if_due(completion);
    else
        completion_settle(completion, status);
}

__attribute__((noinline)) static void report_failure(const struct completion *completion)
{
    parcel_error error;
    parcel_peer peer = completion->stream->peer->id;
    int status = completion->status;
    if (status == PARCEL_ENOACTION)
        peer_explain_no_action(peer, completion->action, &error);
    else if (status == PARCEL_ENOENT)
        fail_peer(&error, status, peer, "peer %" PRIu64 " revoked its window meanwhile", peer);
    else if (status == PARCEL_ECANCELED && completion->kind == OPERATION_SEND)
        fail_peer(&error, status, peer,
                  "the parcel for action %" PRIu32 " of peer %" PRIu64 " was withdrawn",
                  completion->action, peer);
    else if (status == PARCEL_ETIMEDOUT || status == PARCEL_ECANCELED || status == PARCEL_ENOREPLY)
        fail_peer(&error, status, peer, "the call to action %" PRIu32 " of peer %" PRIu64 " %s",
                  completion->action, peer,
                  status == PARCEL_ETIMEDOUT   ? "timed out waiting for its reply"
                  : status == PARCEL_ECANCELED ? "was cancelled"
                                               : "was let go with no reply");
    else
        peer_explain_status(completion->stream->peer, &error);
    completion->callbacks.done(&error, completion->callbacks.arg);
}

static void call_back(const struct completion *completion)
{
    const parcel_completion *callbacks = &completion->callbacks;
    if (callbacks->done && !completion->reported) {
        if (completion->status < 0)
            report_failure(completion);
        else
            callbacks->done(NULL, callbacks->arg);
    }
    if (callbacks->release && completion->last_run)
        callbacks->release(callbacks->arg);
}

static struct completion *completion_at(struct list *node)
{
    return container_of(node, struct completion, in_lane);
}

void completions_run(struct lane *lane)
{
    struct list due;
    list_move(&due, lane_queue(lane, QUEUE_COMPLETIONS));
    /* Another thread may free the buffers while we are out, so what to run is decided first. */
    list_each (node, &due)
        completion_at(node)->last_run = completion_at(node)->buffers_free;

    lane_leave_for_callback(lane);
    list_each (node, &due) {
        call_back(completion_at(node));
        host_tell_waiters(lane->context->host);
    }
    lane_return_from_callback(lane);

    while (!list_empty(&due)) {
        struct completion *completion = completion_at(list_pop(&due));
        completion->reported = true;
        completion->queued = false;
        if (completion->last_run)
            retire(completion);
        else
            queue_if_due(completion);
    }
}
