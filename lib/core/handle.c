/* Reading, keeping and replying to received parcels. */
#include "core/core.h"

#include "base/error.h"

parcel_peer parcel_source(const parcel *p)
{
    return p->source;
}

parcel_action parcel_action_of(const parcel *p)
{
    return p->action;
}

uint32_t parcel_channel(const parcel *p)
{
    return p->channel;
}

const void *parcel_body(const parcel *p)
{
    return p->body;
}

size_t parcel_body_size(const parcel *p)
{
    return p->body_size;
}

size_t parcel_chunk_count(const parcel *p)
{
    return p->chunk_count;
}

const parcel_chunk *parcel_chunks(const parcel *p)
{
    return p->chunks;
}

/* ---- Keeping ---- */

/* A bare body owes its sender nothing, so each handle to one can be a copy of its own. */
static struct receive *copy_plain(const parcel *p)
{
    struct receive *receive = cache_take(&p->lane->cache, sizeof *receive);
    if (!receive)
        return NULL;
    memset(receive, 0, offsetof(struct receive, holds));
    receive->parcel = *p;
    receive->parcel.is_receive = true;
    receive->record.bytes = p->body;
    receive->record.size = p->body_size;
    receive->state = RECEIVE_DELIVERED;
    if (parcel_make_lasting(receive, false))
        return receive;
    cache_give(&p->lane->cache, receive);
    return NULL;
}

static struct receive *hold_for_user(parcel *p)
{
    if (!p->is_receive)
        return copy_plain(p);
    if (!receive_of(p)->is_lasting && !parcel_make_lasting(receive_of(p), true))
        return NULL;
    receive_of(p)->holds++;
    return receive_of(p);
}

parcel *parcel_keep(parcel *p)
{
    struct lane *lane = p->lane;
    if (!lane) {
        receive_of(p)->holds++;
        return p;
    }
    lane_lock(lane);
    struct receive *receive = hold_for_user(p);
    if (receive && receive->handles++ == 0) {
        list_append(&lane->kept, &receive->in_order);
        if (receive->parcel.stream) {
            stream_begin_work(receive->parcel.stream);
            parcel_spare_credit(receive);
        }
    }
    lane->counters.of[PARCELS_KEPT] += receive != NULL;
    lane_unlock(lane);
    return receive ? &receive->parcel : NULL;
}

static void detach(struct receive *receive)
{
    if (!receive->parcel.stream)
        return;
    stream_end_work(receive->parcel.stream);
    parcel_cut_off(receive);
}

void parcel_detach(parcel *kept)
{
    struct lane *lane = kept->is_receive ? kept->lane : NULL;
    if (!lane)
        return;
    lane_lock(lane);
    if (receive_of(kept)->handles > 0)
        detach(receive_of(kept));
    lane_tell_idle_waiters(lane);
    lane_unlock(lane);
}

void parcel_release(parcel *kept)
{
    if (!kept)
        return;
    assert(kept->is_receive && "only a handle from parcel_keep can be released");
    struct receive *receive = receive_of(kept);
    struct lane *lane = receive->parcel.lane;
    if (!lane) {
        parcel_drop(receive);
        return;
    }
    lane_lock(lane);
    assert(receive->handles > 0 && "only a handle from parcel_keep can be released");
    if (--receive->handles == 0) {
        list_remove(&receive->in_order);
        if (kept->stream)
            stream_end_work(kept->stream);
    }
    lane->counters.of[PARCELS_KEPT]--;
    parcel_drop(receive);
    lane_tell_idle_waiters(lane);
    lane_unlock(lane);
}

void handles_orphan(struct lane *lane)
{
    while (!list_empty(&lane->kept)) {
        struct receive *receive = container_of(list_pop(&lane->kept), struct receive, in_order);
        detach(receive);
        receive->parcel.lane = NULL;
        pool_hold(receive->pool);
    }
}

/* ---- Replying ---- */

bool parcel_wants_reply(parcel *p)
{
    struct lane *lane = p->lane;
    if (!lane)
        return false;
    lane_lock(lane);
    bool wants_reply = p->call != 0;
    lane_unlock(lane);
    return wants_reply;
}

static int send_reply(parcel *request, const parcel_message *reply, enum wire_reply_action action,
                      parcel_error *error)
{
    struct stream *stream = request->stream;
    struct stream *replies = NULL;
    uint64_t call = request->call;
    if (!call)
        return fail(error, PARCEL_ESTATE, "the parcel is not a call, or has been answered");
    int status = stream_open(stream->lane, stream->peer->id, stream->channel, STREAM_REPLIES,
                             &replies, error);
    if (status < 0)
        return status;
    /* Sending may leave the lock, and no other thread must answer or end the call meanwhile. */
    request->call = 0;
    stream->holds++;
    replies->backlog.account = (uint8_t)backlog_account_for_replies_to(stream);
    status = send_on_stream(replies, reply, action, call, error);
    if (status == 0)
        controls_release(stream, 1);
    else if (request->stream)
        request->call = call;
    else
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_NO_REPLY, .c = call});
    stream_drop(stream);
    return status;
}

static int answer(parcel *request, const parcel_message *reply, enum wire_reply_action action,
                  parcel_error *error)
{
    struct lane *lane = request->lane;
    if (!lane)
        return fail(error, PARCEL_ESTATE, "the parcel's port has closed");
    lane_lock(lane);
    int status = send_reply(request, reply, action, error);
    lane_unlock(lane);
    return status;
}

int parcel_reply(parcel *request, const parcel_message *reply, parcel_error *error)
{
    return answer(request, reply, WIRE_REPLY, error);
}

int handle_reply_error(parcel *request, int32_t code, const char *text)
{
    struct {
        int32_t code;
        char text[sizeof((parcel_error *)NULL)->text];
    } body = {.code = code};
    size_t length = strnlen(text, sizeof body.text);
    memcpy(body.text, text, length);
    parcel_message reply = {.body = &body, .body_size = sizeof code + length};
    return answer(request, &reply, WIRE_REPLY_ERROR, NULL);
}

int parcel_reply_error(parcel *request, const char *text)
{
    return handle_reply_error(request, PARCEL_EREMOTE, text);
}
