/* Calls and replies. A call is in its lane's table from its acceptance until the first of:
 *
 *   the reply | a control message that none will come | its deadline | cancel | the peer's end
 *
 * Whatever comes for it after that finds nothing there, and is dropped. */
#include "base/error.h"
#include "core/core.h"

#include <inttypes.h>

/* A public id is the table's, with the lane in bits that the table's index never reaches. */
enum { LANE_SHIFT = 26, MAX_CALLS = 1 << LANE_SHIFT };

static void report_failure(const parcel_error *error, void *arg)
{
    const struct call *call = arg;
    call->handler(NULL, error, call->arg);
}

/* After this nothing else can decide the call's outcome. */
void call_strike_off(struct call *call)
{
    struct lane *lane = call->op.stream->lane;
    ids_remove(&lane->calls, call->id);
    if (call->deadline.place > 0)
        timers_clear(&lane->timers, &call->deadline);
    list_remove(&call->op.in_stream);
    lane->call_count--;
}

static void fail_call(struct call *call, int status)
{
    call_strike_off(call);
    call->op.callbacks = (parcel_completion){.done = report_failure, .arg = call};
    op_end(&call->op, status);
}

/* It takes all that could be refused, and leaves the rest until the request is on its way. */
static struct call *reserve_call(struct stream *stream, parcel_action action, bool has_deadline)
{
    struct lane *lane = stream->lane;
    bool has_room = lane->call_count < MAX_CALLS &&
                    (!has_deadline || timers_reserve(&lane->timers, lane->call_count + 1));
    struct call *call = has_room ? cache_take(&lane->cache, sizeof *call) : NULL;
    if (unlikely(!call || (call->id = ids_add(&lane->calls, call)) == 0)) {
        cache_give(&lane->cache, call);
        return NULL;
    }
    op_begin(&call->op, stream, OP_CALL, action);
    list_init(&call->op.in_stream);
    call->deadline.place = 0;
    lane->call_count++;
    return call;
}

static int start(struct lane *lane, const parcel_message *request, const struct call_terms *terms,
                 parcel_call_id *id, parcel_error *error)
{
    struct stream *stream = NULL;
    int status = stream_open(lane, request->to, request->channel, stream_kind_of(request->action),
                             &stream, error);
    if (status < 0)
        return status;
    struct call *call = reserve_call(stream, request->action, terms->deadline_ms >= 0);
    if (!call)
        return fail_plainly(error, PARCEL_ENOMEM);
    if (unlikely(terms->is_admitted))
        stream->backlog.account = ACCOUNT_UNLIMITED;
    status = send_on_stream(stream, request, request->action, call->id, error);
    if (unlikely(terms->is_admitted))
        stream->backlog.account = ACCOUNT_ORDINARY;
    if (status < 0) {
        call_strike_off(call);
        op_retire(&call->op);
        return status;
    }
    call->fetches_reply = request->flags & PARCEL_FETCH_REPLY;
    call->handler = terms->handler;
    call->arg = terms->arg;
    op_list(&call->op, &stream->calls);
    if (terms->deadline_ms >= 0) {
        timers_set(&lane->timers, &call->deadline,
                   lane_now(lane) + (uint64_t)terms->deadline_ms * MILLISECOND);
        lane->work |= WORK_READ_CLOCK;
    }
    if (id)
        *id = call->id | (uint64_t)(lane - lane->context->lanes) << LANE_SHIFT;
    return 0;
}

int call_start(struct context *context, const parcel_message *request,
               const struct call_terms *terms, parcel_call_id *id, parcel_error *error)
{
    if (unlikely(!terms->handler))
        return fail(error, PARCEL_EINVAL, "a call needs a handler for its reply");
    struct lane *lane = lane_of_channel(context, request->channel);
    lane_lock(lane);
    int status = start(lane, request, terms, id, error);
    lane_unlock(lane);
    return status;
}

/* One whose request is still being prepared is not in its stream's list yet. */
static inline struct call *find(const struct lane *lane, uint64_t id)
{
    struct call *call = ids_find(&lane->calls, id);
    return call && list_linked(&call->op.in_stream) ? call : NULL;
}

int call_cancel(struct context *context, parcel_call_id id)
{
    uint32_t index = (uint32_t)id >> LANE_SHIFT;
    if (index >= context->lane_count)
        return PARCEL_ESTATE;
    struct lane *lane = &context->lanes[index];
    lane_lock(lane);
    struct call *call = find(lane, id ^ (uint64_t)index << LANE_SHIFT);
    if (call)
        fail_call(call, PARCEL_ECANCELED);
    lane_unlock(lane);
    return call ? 0 : PARCEL_ESTATE;
}

struct call *call_find(const struct stream *stream, uint64_t id)
{
    struct call *call = find(stream->lane, id);
    return call && call->op.stream->peer == stream->peer ? call : NULL;
}

int call_reply(parcel *request, const parcel_message *reply, enum wire_reply_action action,
               parcel_error *error)
{
    struct stream *stream = request->stream;
    struct stream *replies = NULL;
    uint64_t call = request->record.call;
    if (!request->owes_reply)
        return fail(error, PARCEL_ESTATE, "the parcel is not a call, or has been answered");
    int status = stream_open(stream->lane, stream->peer->id, stream->channel, STREAM_REPLIES,
                             &replies, error);
    if (status < 0)
        return status;
    /* Sending may leave the lock, and no other thread must answer or end the call meanwhile. */
    request->owes_reply = false;
    stream->holds++;
    replies->backlog.account = (uint8_t)backlog_account_for_replies_to(stream);
    status = send_on_stream(replies, reply, action, call, error);
    if (status == 0)
        controls_release(stream, 1);
    else if (request->stream)
        request->owes_reply = true;
    else
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_NO_REPLY, .c = call});
    stream_drop(stream);
    return status;
}

/* A program's calls fail only with the codes that it has been promised. */
OUT_OF_LINE static void deliver_error(const struct call *call, const parcel *reply)
{
    parcel_error error;
    int32_t code = 0;
    size_t start = min_u64(reply->record.body_size, sizeof code);
    memcpy(&code, reply->record.body, start);
    fail_peer(&error, code < 0 && action_is_of_library(call->op.action) ? code : PARCEL_EREMOTE,
              reply->source, "peer %" PRIu64 " answered: %.*s", reply->source,
              (int)min_u64(reply->record.body_size - start, sizeof error.text),
              (const char *)reply->record.body + start);
    call->handler(NULL, &error, call->arg);
}

void call_deliver(parcel *reply, void *arg)
{
    const struct call *call = arg;
    if (likely(reply->record.action == WIRE_REPLY))
        call->handler(reply, NULL, call->arg);
    else
        deliver_error(call, reply);
}

void call_refuse(struct stream *stream, uint64_t id, int status)
{
    struct call *call = call_find(stream, id);
    if (call)
        fail_call(call, status);
}

void calls_expire(struct lane *lane, uint64_t now)
{
    while (timers_next_due(&lane->timers) <= now)
        fail_call(container_of(timers_first(&lane->timers), struct call, deadline),
                  PARCEL_ETIMEDOUT);
}

void calls_abandon(struct stream *stream)
{
    while (!list_empty(&stream->calls))
        fail_call(container_of(stream->calls.next, struct call, op.in_stream),
                  stream->peer->status);
}
