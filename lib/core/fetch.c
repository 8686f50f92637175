/* Brings a parcel's chunks into the user's memory. The functions are those of <parcel/parcel.h>. */
#include "base/error.h"
#include "base/overlap.h"
#include "core/stream.h"

#include <string.h>

struct user_fetch {
    struct op op;
    struct receive *receive; /* whose ack waits for it */
    struct fetch fetch;
    struct range ranges[];
};

static void fetch_ended(struct fetch *fetch, int status)
{
    struct user_fetch *mine = container_of(fetch, struct user_fetch, fetch);
    struct receive *receive = mine->receive;
    struct stream *stream = mine->op.stream;
    receive->fetches--;
    parcel_ack_if_due(receive, stream);
    if (receive->state == RECEIVE_RELEASED && receive->fetches == 0)
        cache_give(&stream->lane->cache, receive);
    list_remove(&mine->op.in_stream);
    op_end(&mine->op, status);
}

static int refuse_second_fetch(parcel_error *error)
{
    return fail(error, PARCEL_ESTATE, "the parcel was fetched before, or is detached");
}

/* ---- Overlaps ---- */

/* A place in a parcel's chunks, taken as one run of bytes. */
struct position {
    size_t chunk, offset;
};

/* Returns how many of `wanted` bytes follow it in one chunk. */
static size_t settle_in_chunk(const parcel *p, struct position *at, size_t wanted)
{
    for (; at->offset >= p->chunks[at->chunk].size; at->chunk++)
        at->offset -= p->chunks[at->chunk].size;
    return min_u64(wanted, p->chunks[at->chunk].size - at->offset);
}

/* Memory that the sender has got back may be anything by now, the places included. */
static inline bool is_lent_by_this_port(parcel *p)
{
    return p->stream && unlikely(p->stream->peer->transport == TRANSPORT_SELF) && p->is_receive &&
           !receive_of(p)->is_fetched && !receive_of(p)->is_withdrawn &&
           peer_lives(p->stream->peer);
}

/* What a port has lent to itself is in the same memory as the places. */
static void add_sources(struct extents *extents, parcel *p, struct position *at, parcel_chunk place)
{
    for (size_t done = 0, some = 0; done < place.size; done += some, at->offset += some) {
        some = settle_in_chunk(p, at, place.size - done);
        struct wire_iov chunk = wire_iov_at(&receive_of(p)->record, at->chunk + 1);
        uintptr_t source = chunk.address + at->offset;
        if (place.data && !wire_iov_is_eager(chunk) && source != (uintptr_t)place.data + done)
            extents_add(extents, source, some, false);
    }
}

/* Each place is filled as far as `sizes` says. */
OUT_OF_LINE static int check_apart(parcel *p, size_t offset, const parcel_chunk *into,
                                   const parcel_chunk *sizes, size_t count, parcel_error *error)
{
    struct extents extents;
    struct position at = {0, offset};
    if (!extents_begin(&extents, is_lent_by_this_port(p) ? 2 * count + p->chunk_count : count))
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t i = 0; i < count; i++) {
        parcel_chunk place = parcel_chunk_of(into[i].data, sizes[i].size);
        extents_add(&extents, (uintptr_t)place.data, place.data ? place.size : 0, true);
        if (is_lent_by_this_port(p))
            add_sources(&extents, p, &at, place);
    }
    if (!extents_end_in_overlap(&extents))
        return 0;
    return fail(error, PARCEL_EINVAL,
                "one place of the fetch overlaps another, or a chunk that this port has lent");
}

static inline bool may_overlap(parcel *p, size_t count)
{
    return unlikely(count > 1 || is_lent_by_this_port(p));
}

/* ---- Any fetch ---- */

/* NULL on failure, with the reason in *status. */
static inline struct user_fetch *begin(parcel *p, size_t most_ranges,
                                       const parcel_completion *completion, int *status,
                                       parcel_error *error)
{
    struct stream *stream = p->stream;
    struct user_fetch *mine = NULL;
    if (!stream || (p->is_receive && receive_of(p)->is_fetched))
        *status = refuse_second_fetch(error);
    else if (!peer_lives(stream->peer))
        *status = peer_explain_status(stream->peer, error);
    else if (p->is_receive && receive_of(p)->is_withdrawn)
        *status =
            fail_peer(error, PARCEL_ECANCELED, p->source, "the sender has withdrawn the chunks");
    else if (!(mine = cache_take(&stream->lane->cache,
                                 sizeof *mine + most_ranges * sizeof *mine->ranges)))
        *status = fail_plainly(error, PARCEL_ENOMEM);
    if (!mine)
        return NULL;
    op_begin(&mine->op, stream, OP_FETCH, p->action);
    mine->op.callbacks = *completion;
    mine->fetch.ranges = mine->ranges;
    mine->fetch.range_count = 0;
    return mine;
}

/* Copies part of a chunk that came eagerly, and lists any other. */
static inline void take(struct user_fetch *mine, const struct receive *receive, size_t index,
                        size_t offset, size_t size, void *into)
{
    struct wire_iov chunk = wire_iov_at(&receive->record, index + 1);
    if (wire_iov_is_eager(chunk))
        copy_chunk(into, receive->eager + chunk.address + offset, size);
    else
        fetch_add_range(&mine->fetch,
                        (struct range){into, {size, chunk.address + offset, chunk.key}});
}

static inline void launch(struct user_fetch *mine, parcel *p)
{
    struct stream *stream = p->stream;
    if (mine->fetch.range_count == 0) {
        mine->op.is_timed = (mine->op.begun = lane_trace_time(stream->lane)) != 0;
        op_end(&mine->op, 0);
        return;
    }
    mine->receive = receive_of(p);
    mine->receive->fetches++;
    mine->fetch.op = &mine->op;
    mine->fetch.ended = fetch_ended;
    op_list(&mine->op, &stream->fetches);
    reader_fetch(stream, &mine->fetch, FETCH_BACKGROUND);
}

/* ---- Whole chunks ---- */

static int check_places(const parcel *p, const parcel_chunk *into, size_t count,
                        parcel_error *error)
{
    if (count != p->chunk_count || (count > 0 && !into))
        return fail(error, PARCEL_EINVAL, "the parcel has %zu chunks, and the fetch has %zu places",
                    p->chunk_count, into ? count : 0);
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

static int fetch_chunks(parcel *p, const parcel_chunk *into, const parcel_completion *completion,
                        parcel_error *error)
{
    int status = may_overlap(p, p->chunk_count)
                     ? check_apart(p, 0, into, p->chunks, p->chunk_count, error)
                     : 0;
    struct user_fetch *mine =
        status == 0 ? begin(p, p->chunk_count, completion, &status, error) : NULL;
    if (!mine)
        return status;
    for (size_t i = 0; i < p->chunk_count; i++)
        if (into[i].data)
            take(mine, receive_of(p), i, 0, p->chunks[i].size, into[i].data);
    launch(mine, p);
    if (p->chunk_count == 0)
        return 0;
    receive_of(p)->is_fetched = true;
    if (receive_of(p)->owes_ack)
        parcel_ack_if_due(receive_of(p), p->stream);
    if (receive_of(p)->is_lasting)
        parcel_stop_borrowing(receive_of(p));
    return 0;
}

int parcel_fetch(parcel *p, const parcel_chunk *into, size_t count,
                 const parcel_completion *completion, parcel_error *error)
{
    struct lane *lane = p->lane;
    if (!completion)
        return fail(error, PARCEL_EINVAL, "a fetch needs a completion");
    int status = check_places(p, into, count, error);
    if (status < 0 || !lane)
        return status < 0 ? status : refuse_second_fetch(error);
    lane_lock(lane);
    status = fetch_chunks(p, into, completion, error);
    lane_unlock(lane);
    return status;
}

/* ---- Ranges ---- */

static int check_range(const parcel *p, size_t offset, const parcel_chunk *into, size_t count,
                       parcel_error *error)
{
    size_t total = 0;
    if ((count > 0 && !into) || count > WIRE_MAX_CHUNKS || (p->chunk_count > 0 && p->chunks->data))
        return fail(error, PARCEL_EINVAL,
                    "a range needs an array of pieces, and chunks that have not arrived yet");
    for (size_t i = 0; i < p->chunk_count; i++)
        total += p->chunks[i].size;
    bool is_outside = offset > total;
    for (size_t i = 0; i < count && !is_outside; offset += into[i++].size) {
        if (into[i].reserved[0] || into[i].reserved[1])
            return fail(error, PARCEL_EINVAL, "piece %zu was not zeroed first", i);
        is_outside = into[i].size > total - offset;
    }
    return is_outside ? fail(error, PARCEL_EINVAL,
                             "the range ends beyond the chunks, which have %zu bytes", total)
                      : 0;
}

static int fetch_range(parcel *p, size_t offset, const parcel_chunk *into, size_t count,
                       const parcel_completion *completion, parcel_error *error)
{
    int status = may_overlap(p, count) ? check_apart(p, offset, into, into, count, error) : 0;
    if (status < 0)
        return status;

    struct user_fetch *mine = begin(p, p->chunk_count + count, completion, &status, error);
    if (!mine)
        return status;
    struct position at = {0, offset};
    for (const parcel_chunk *piece = into; piece < into + count; piece++)
        for (size_t done = 0, some = 0; done < piece->size; done += some, at.offset += some) {
            some = settle_in_chunk(p, &at, piece->size - done);
            if (piece->data)
                take(mine, receive_of(p), at.chunk, at.offset, some,
                     (unsigned char *)piece->data + done);
        }
    launch(mine, p);
    return 0;
}

int parcel_fetch_range(parcel *p, size_t offset, const parcel_chunk *into, size_t count,
                       const parcel_completion *completion, parcel_error *error)
{
    struct lane *lane = p->lane;
    if (!completion)
        return fail(error, PARCEL_EINVAL, "a fetch needs a completion");
    int status = check_range(p, offset, into, count, error);
    if (status < 0 || !lane)
        return status < 0 ? status : refuse_second_fetch(error);
    lane_lock(lane);
    status = fetch_range(p, offset, into, count, completion, error);
    lane_unlock(lane);
    return status;
}
