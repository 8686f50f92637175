/* Follows each call to its one outcome. */
#include "engine/calls.h"

#include "base/error.h"
#include "engine/completion.h"
#include "engine/send.h"
#include "engine/stream.h"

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
    struct calls *calls = &call->completion.stream->lane->calls;
    ids_remove(&calls->ids, call->id);
    timers_clear(&calls->deadlines, &call->deadline);
    list_remove(&call->in_stream);
    calls->count--;
}

static void finish(struct call *call, int status)
{
    completion_settle(&call->completion, status);
    completion_let_go(&call->completion);
}

static void fail_call(struct call *call, int status)
{
    withdraw(call);
    call->completion.callbacks = (parcel_completion){.done = report_failure, .arg = call};
    finish(call, status);
}

/* It takes all that could be refused, and leaves the rest until the request is on its way. */
static struct call *call_reserve(struct lane *lane)
{
    struct calls *calls = &lane->calls;
    bool has_room = calls->count < MAX_CALLS && timers_reserve(&calls->deadlines, calls->count + 1);
    struct call *call = has_room ? cache_take(&lane->cache, sizeof *call) : NULL;
    if (!call || (call->id = ids_add(&calls->ids, call)) == 0) {
        cache_give(&lane->cache, call);
        return NULL;
    }
    list_init(&call->in_stream);
    calls->count++;
    return call;
}

static void call_forgo(struct lane *lane, struct call *call)
{
    ids_remove(&lane->calls.ids, call->id);
    lane->calls.count--;
    cache_give(&lane->cache, call);
}

static void call_begin(struct call *call, struct stream *stream, const parcel_message *request,
                       const struct call_terms *terms)
{
    struct engine_host *host = stream->lane->engine->host;
    completion_begin(&call->completion, stream, OPERATION_CALL, request->action);
    call->deadline.place = 0;
    call->fetches_reply = request->flags & PARCEL_FETCH_REPLY;
    call->handler = terms->handler;
    call->arg = terms->arg;
    list_append(&stream->calls, &call->in_stream);
    if (terms->deadline_ms >= 0)
        timers_set(&stream->lane->calls.deadlines, &call->deadline,
                   host->now(host) + (uint64_t)terms->deadline_ms * MILLISECOND);
}

static int start(struct lane *lane, const parcel_message *request, const struct call_terms *terms,
                 parcel_call_id *id, parcel_error *error)
{
    struct stream *stream = NULL;
    int status = stream_open(lane, request->to, request->channel, STREAM_PARCELS, &stream, error);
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
        *id = call->id | (uint64_t)(lane - lane->engine->lanes) << LANE_SHIFT;
    return 0;
}

int calls_start(struct engine *engine, const parcel_message *request,
                const struct call_terms *terms, parcel_call_id *id, parcel_error *error)
{
    if (!terms->handler)
        return fail(error, PARCEL_EINVAL, "a call needs a handler for its reply");
    struct lane *lane = lane_of_channel(engine, request->channel);
    lane_lock(lane);
    int status = start(lane, request, terms, id, error);
    lane_unlock(lane);
    return status;
}

/* One whose request is still being prepared is not in its stream's list yet. */
static struct call *find(const struct lane *lane, uint64_t id)
{
    struct call *call = ids_find(&lane->calls.ids, id);
    return call && list_linked(&call->in_stream) ? call : NULL;
}

int calls_cancel(struct engine *engine, parcel_call_id id)
{
    uint32_t index = (uint32_t)id >> LANE_SHIFT;
    if (index >= engine->lane_count)
        return PARCEL_ESTATE;
    struct lane *lane = &engine->lanes[index];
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

const struct action *calls_expected(const struct stream *replies, uint64_t id)
{
    static const struct action styles[] = {{.two_phase = false}, {.two_phase = true}};
    const struct call *call = find_for(replies, id);
    return call ? &styles[call->fetches_reply] : NULL;
}

void calls_deliver(struct stream *replies, uint64_t id, parcel *reply)
{
    struct call *call = find_for(replies, id);
    withdraw(call);
    lane_leave_for_callback(replies->lane);
    if (likely(parcel_action_of(reply) == WIRE_REPLY)) {
        call->handler(reply, NULL, call->arg);
    } else {
        parcel_error error;
        fail_peer(&error, PARCEL_EREMOTE, replies->peer->id, "peer %" PRIu64 " answered: %.*s",
                  replies->peer->id, (int)min_u64(parcel_body_size(reply), sizeof error.text),
                  (const char *)parcel_body(reply));
        call->handler(NULL, &error, call->arg);
    }
    lane_return_from_callback(replies->lane);
    finish(call, 0);
}

void calls_refused(struct stream *stream, uint64_t id, int status)
{
    struct call *call = find_for(stream, id);
    if (call)
        fail_call(call, status);
}

void calls_expire(struct lane *lane, uint64_t now)
{
    while (timers_next_due(&lane->calls.deadlines) <= now)
        fail_call(container_of(timers_first(&lane->calls.deadlines), struct call, deadline),
                  PARCEL_ETIMEDOUT);
}

void calls_abandon(struct stream *stream)
{
    while (!list_empty(&stream->calls))
        fail_call(container_of(stream->calls.next, struct call, in_stream), stream->peer->status);
}

void calls_destroy(struct calls *calls)
{
    ids_destroy(&calls->ids);
    timers_destroy(&calls->deadlines);
}
