/* Follows each call to its one outcome. */
#include "am/calls.h"

#include "am/send.h"
#include "am/state.h"
#include "base/error.h"
#include "reliable/routes.h"
#include "transfer/completion.h"

#include <inttypes.h>

/* A public id is the table's, with the lane in bits that the table's index never reaches. */
enum { LANE_SHIFT = 26, MAX_CALLS = 1 << LANE_SHIFT };

struct call {
    struct completion completion; /* runs the handler if the call fails */
    struct list in_stream;
    struct timer deadline;
    uint64_t id;
    bool fetches_reply;
    parcel_reply_handler *handler;
    void *arg;
};

static void report_failure(const parcel_error *error, void *arg)
{
    const struct call *call = arg;
    call->handler(NULL, error, call->arg);
}

/* After this nothing else can decide the call's outcome. */
static void withdraw(struct call *call)
{
    struct lane *lane = call->completion.stream->lane;
    ids_remove(&lane->am->calls, call->id);
    timers_clear(lane_timers(lane), &call->deadline);
    list_remove(&call->in_stream);
    lane->am->call_count--;
}

static void fail_call(struct call *call, int status)
{
    withdraw(call);
    call->completion.callbacks = (parcel_completion){.done = report_failure, .arg = call};
    completion_end(&call->completion, status);
}

/* It takes all that could be refused, and leaves the rest until the request is on its way. */
static struct call *call_reserve(struct lane *lane)
{
    bool has_room = lane->am->call_count < MAX_CALLS &&
                    timers_reserve(lane_timers(lane), lane->am->call_count + 1);
    struct call *call = has_room ? cache_take(lane_cache(lane), sizeof *call) : NULL;
    if (!call || (call->id = ids_add(&lane->am->calls, call)) == 0) {
        cache_give(lane_cache(lane), call);
        return NULL;
    }
    list_init(&call->in_stream);
    lane->am->call_count++;
    return call;
}

static void call_forgo(struct lane *lane, struct call *call)
{
    ids_remove(&lane->am->calls, call->id);
    lane->am->call_count--;
    cache_give(lane_cache(lane), call);
}

static void call_begin(struct call *call, struct stream *stream, const parcel_message *request,
                       const struct call_terms *terms)
{
    completion_begin(&call->completion, stream, OPERATION_CALL, request->action);
    call->deadline.place = 0;
    call->fetches_reply = request->flags & PARCEL_FETCH_REPLY;
    call->handler = terms->handler;
    call->arg = terms->arg;
    list_append(&stream->am->calls, &call->in_stream);
    if (terms->deadline_ms >= 0)
        timers_set(lane_timers(stream->lane), &call->deadline,
                   lane_now(stream->lane) + (uint64_t)terms->deadline_ms * MILLISECOND);
}

static int start(struct lane *lane, const parcel_message *request, const struct call_terms *terms,
                 parcel_call_id *id, parcel_error *error)
{
    struct stream *stream = NULL;
    int status = stream_open(lane, request->to, request->channel, stream_kind_of(request->action),
                             &stream, error);
    if (status < 0)
        return status;
    struct call *call = call_reserve(lane);
    if (!call)
        return fail_plainly(error, PARCEL_ENOMEM);
    if ((status = post_on_stream(stream, request, request->action, call->id, error)) < 0) {
        call_forgo(lane, call);
        return status;
    }
    call_begin(call, stream, request, terms);
    if (id)
        *id = call->id | (uint64_t)(lane - lane->context->lanes) << LANE_SHIFT;
    return 0;
}

__attribute__((flatten)) int calls_start(struct context *context, const parcel_message *request,
                                         const struct call_terms *terms, parcel_call_id *id,
                                         parcel_error *error)
{
    if (!terms->handler)
        return fail(error, PARCEL_EINVAL, "a call needs a handler for its reply");
    struct lane *lane = lane_of_channel(context, request->channel);
    lane_lock(lane);
    int status = start(lane, request, terms, id, error);
    lane_unlock(lane);
    return status;
}

/* One whose request is still being prepared is not in its stream's list yet. */
static struct call *find(const struct lane *lane, uint64_t id)
{
    struct call *call = ids_find(&lane->am->calls, id);
    return call && list_linked(&call->in_stream) ? call : NULL;
}

int calls_cancel(struct context *context, parcel_call_id id)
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

/* Only the peer that was called may answer. */
static struct call *find_for(const struct stream *stream, uint64_t id)
{
    struct call *call = find(stream->lane, id);
    return call && call->completion.stream->peer == stream->peer ? call : NULL;
}

bool calls_expect(const struct stream *replies, uint64_t id, struct action *style)
{
    const struct call *call = find_for(replies, id);
    *style = (struct action){.on_body = call && call->fetches_reply};
    return call != NULL;
}

/* A program's calls fail only with the codes that it has been promised. */
__attribute__((noinline)) static void deliver_error(const struct call *call, const parcel *reply)
{
    parcel_error error;
    int32_t code = 0;
    size_t start = min_u64(reply->body_size, sizeof code);
    memcpy(&code, reply->body, start);
    fail_peer(&error,
              code < 0 && action_is_of_library(call->completion.action) ? code : PARCEL_EREMOTE,
              reply->source, "peer %" PRIu64 " answered: %.*s", reply->source,
              (int)min_u64(reply->body_size - start, sizeof error.text),
              (const char *)reply->body + start);
    call->handler(NULL, &error, call->arg);
}

void calls_deliver(struct stream *replies, uint64_t id, parcel *reply)
{
    struct call *call = find_for(replies, id);
    withdraw(call);
    lane_leave_for_callback(replies->lane);
    if (likely(reply->action == WIRE_REPLY))
        call->handler(reply, NULL, call->arg);
    else
        deliver_error(call, reply);
    lane_return_from_callback(replies->lane);
    completion_end(&call->completion, 0);
}

void calls_refused(struct stream *stream, uint64_t id, int status)
{
    struct call *call = find_for(stream, id);
    if (call)
        fail_call(call, status);
}

void calls_expire(struct lane *lane, uint64_t now)
{
    while (timers_next_due(lane_timers(lane)) <= now)
        fail_call(container_of(timers_first(lane_timers(lane)), struct call, deadline),
                  PARCEL_ETIMEDOUT);
}

void calls_abandon(struct stream *stream)
{
    while (!list_empty(&stream->am->calls))
        fail_call(container_of(stream->am->calls.next, struct call, in_stream),
                  stream->peer->status);
}
