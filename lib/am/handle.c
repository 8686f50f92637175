/* Reading, keeping, answering and fetching received parcels. */
#include "am/handle.h"

#include "am/answers.h"
#include "am/receive.h"
#include "am/send.h"
#include "base/error.h"
#include "reliable/outbox.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "transfer/completion.h"
#include "transfer/reader.h"

/* A parcel_fetch under way; its ranges follow. */
struct user_fetch {
    struct completion completion;
    struct fetch fetch;
    uint64_t send; /* the sender is told of this id when the reads are over */
};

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

static struct receive *receive_of(parcel *p)
{
    return container_of(p, struct receive, parcel);
}

static struct lane *lane_of(parcel *p)
{
    return p->is_receive ? receive_of(p)->lane : p->stream->lane;
}

/* ---- Keeping ---- */

static struct receive *hold_for_user(parcel *p)
{
    if (p->heir)
        p = p->heir;
    if (!p->is_receive) {
        struct receive *copy = receive_copy_of(p);
        if (copy && p->call) {
            /* It is held for the handler too, which may still answer through its own pointer. */
            copy->holds++;
            copy->parcel.call = p->call;
            p->call = 0;
            p->heir = &copy->parcel;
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

static parcel *debtor_of(parcel *p)
{
    return p->heir ? p->heir : p;
}

bool parcel_wants_reply(parcel *p)
{
    struct lane *lane = lane_of(p);
    if (!lane)
        return false;
    lane_lock(lane);
    bool wants_reply = debtor_of(p)->call != 0;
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
        outbox_release_control(stream);
    else if (request->stream)
        request->call = call;
    else
        outbox_send_control(stream,
                            (struct wire_control){.kind = WIRE_CONTROL_NO_REPLY, .c = call});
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
    int status = send_reply(debtor_of(request), reply, action, error);
    lane_unlock(lane);
    return status;
}

__attribute__((flatten)) int parcel_reply(parcel *request, const parcel_message *reply,
                                          parcel_error *error)
{
    return answer(request, reply, WIRE_REPLY, error);
}

int parcel_reply_error(parcel *request, const char *text)
{
    parcel_message reply = {.body = text,
                            .body_size = strnlen(text, sizeof((parcel_error *)NULL)->text)};
    return answer(request, &reply, WIRE_REPLY_ERROR, NULL);
}

/* ---- Fetching ---- */

static void fetch_doomed(struct fetch *fetch)
{
    struct completion *completion = &container_of(fetch, struct user_fetch, fetch)->completion;
    completion_settle(completion, completion->stream->peer->status);
}

static void finish(struct user_fetch *mine, int status)
{
    completion_settle(&mine->completion, status);
    completion_let_go(&mine->completion);
}

static void fetch_ended(struct fetch *fetch, int status)
{
    struct user_fetch *mine = container_of(fetch, struct user_fetch, fetch);
    answers_ack(mine->completion.stream, mine->send);
    finish(mine, status);
}

static int check_fetch(const parcel *p, const parcel_chunk *into, size_t count, parcel_error *error)
{
    if (count != p->chunk_count || (count > 0 && !into))
        return fail(error, PARCEL_EINVAL, "the parcel has %zu chunks, and the fetch has %zu places",
                    parcel_chunk_count(p), into ? count : 0);
    for (size_t i = 0; i < count; i++) {
        if (p->chunks[i].data || into[i].reserved[0] || into[i].reserved[1])
            return fail(error, PARCEL_EINVAL,
                        "chunk %zu has arrived already, or its place was not zeroed first", i);
        if (into[i].data && into[i].size < p->chunks[i].size)
            return fail(error, PARCEL_EINVAL, "chunk %zu has %zu bytes, and its place has %zu", i,
                        p->chunks[i].size, into[i].size);
    }
    return 0;
}

/* Copies the chunks that came eagerly, and lists the rest. */
static void sort_chunks(const struct receive *receive, const parcel_chunk *into,
                        struct fetch *fetch)
{
    struct wire_iov_list iov_list = receive_iov_list(receive);
    for (size_t i = 0; i < iov_list.chunk_count; i++) {
        struct wire_iov iov = wire_iov_at(&iov_list, i + 1);
        if (into[i].data && wire_iov_is_eager(iov))
            memcpy(into[i].data, iov_list.bytes + iov.address, wire_iov_size(iov));
        else if (into[i].data)
            fetch->ranges[fetch->range_count++] = (struct range){into[i].data, iov};
    }
}

static int refuse_second_fetch(parcel_error *error)
{
    return fail(error, PARCEL_ESTATE, "the parcel was fetched before, or is detached");
}

static int start_fetch(parcel *p, const parcel_chunk *into, const parcel_completion *completion,
                       parcel_error *error)
{
    struct stream *stream = p->stream;
    struct receive *receive = p->chunk_count > 0 ? receive_of(p) : NULL;
    if (!stream || (receive && receive->fetched))
        return refuse_second_fetch(error);
    if (!peer_lives(stream->peer))
        return peer_explain_status(stream->peer, error);
    size_t most_ranges = receive && receive->remainder.chunks > 0 ? p->chunk_count : 0;
    struct user_fetch *mine =
        stream_take_memory(stream, sizeof *mine + most_ranges * sizeof(struct range));
    if (!mine)
        return fail_plainly(error, PARCEL_ENOMEM);
    completion_begin(&mine->completion, stream, OPERATION_FETCH, p->action);
    mine->completion.callbacks = *completion;
    mine->fetch =
        (struct fetch){.ranges = (void *)(mine + 1), .doomed = fetch_doomed, .ended = fetch_ended};
    if (receive) {
        receive->fetched = true;
        sort_chunks(receive, into, &mine->fetch);
    }
    if (receive && mine->fetch.range_count > 0) {
        mine->send = receive->tags.send;
        receive->owes_ack = false; /* the reserved control message is now the fetch's to send */
        reader_fetch(stream, &mine->fetch, FETCH_BACKGROUND);
        return 0;
    }
    if (receive)
        receive_answer(receive);
    finish(mine, 0);
    return 0;
}

int parcel_fetch(parcel *p, const parcel_chunk *into, size_t count,
                 const parcel_completion *completion, parcel_error *error)
{
    struct lane *lane = lane_of(p);
    if (!completion)
        return fail(error, PARCEL_EINVAL, "a fetch needs a completion");
    int status = check_fetch(p, into, count, error);
    if (status < 0 || !lane)
        return status < 0 ? status : refuse_second_fetch(error);
    lane_lock(lane);
    status = start_fetch(p, into, completion, error);
    lane_unlock(lane);
    return status;
}
