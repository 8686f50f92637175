/* Reading, keeping and replying to received parcels. */
#include "am/handle.h"

#include "am/answers.h"
#include "am/receive.h"
#include "am/send.h"
#include "base/error.h"
#include "reliable/controls.h"
#include "reliable/outbox.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "transfer/completion.h"
#include "transfer/reader.h"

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

bool handle_source_lives(const parcel *p)
{
    return peer_lives(p->stream->peer);
}

/* ---- Keeping ---- */

static struct receive *hold_for_user(parcel *p)
{
    if (p->kept_copy)
        p = p->kept_copy;
    if (!p->is_receive) {
        bool owes_answers = p->call || p->pieces;
        struct receive *copy = receive_adopt(p);
        if (copy && owes_answers) {
            /* It is held for the handler too, which may still answer through its own pointer. */
            copy->holds++;
            p->kept_copy = &copy->parcel;
        }
        return copy;
    }
    if (!receive_own_bytes(receive_of(p)))
        return NULL;
    receive_of(p)->holds++;
    return receive_of(p);
}

parcel *parcel_keep(parcel *p)
{
    struct lane *lane = lane_of(p);
    if (!lane) {
        receive_of(p)->holds++;
        return p;
    }
    lane_lock(lane);
    struct receive *receive = hold_for_user(p);
    if (receive && receive->handles++ == 0) {
        list_append(&lane->am->kept, &receive->in_order);
        if (receive->parcel.stream)
            stream_begin_work(receive->parcel.stream);
    }
    lane_count(lane, PARCELS_KEPT, receive != NULL);
    lane_unlock(lane);
    return receive ? &receive->parcel : NULL;
}

static void detach(struct receive *receive)
{
    if (!receive->parcel.stream)
        return;
    stream_end_work(receive->parcel.stream);
    receive_detach(receive);
}

void parcel_detach(parcel *kept)
{
    struct lane *lane = kept->is_receive ? lane_of(kept) : NULL;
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
    struct lane *lane = receive->lane;
    if (!lane) {
        receive_drop(receive);
        return;
    }
    lane_lock(lane);
    assert(receive->handles > 0 && "only a handle from parcel_keep can be released");
    if (--receive->handles == 0) {
        list_remove(&receive->in_order);
        if (kept->stream)
            stream_end_work(kept->stream);
    }
    lane_discount(lane, PARCELS_KEPT, 1);
    receive_drop(receive);
    lane_tell_idle_waiters(lane);
    lane_unlock(lane);
}

void handles_orphan(struct lane *lane)
{
    while (!list_empty(&lane->am->kept)) {
        struct receive *receive = container_of(list_pop(&lane->am->kept), struct receive, in_order);
        detach(receive);
        receive->lane = NULL;
        pool_hold(receive->pool);
    }
}

/* ---- Replying ---- */

bool parcel_wants_reply(parcel *p)
{
    struct lane *lane = lane_of(p);
    if (!lane)
        return false;
    lane_lock(lane);
    bool wants_reply = owner_of(p)->call != 0;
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
    stream_hold(stream);
    status = post_on_stream(replies, reply, action, call, error);
    if (status == 0)
        controls_release(stream);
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
    struct lane *lane = lane_of(request);
    if (!lane)
        return fail(error, PARCEL_ESTATE, "the parcel's port has closed");
    lane_lock(lane);
    int status = send_reply(owner_of(request), reply, action, error);
    lane_unlock(lane);
    return status;
}

__attribute__((flatten)) int parcel_reply(parcel *request, const parcel_message *reply,
                                          parcel_error *error)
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
