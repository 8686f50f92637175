/* Brings a parcel's chunks into the user's memory. The functions are those of <parcel/parcel.h>. */
#include "base/error.h"
#include "base/overlap.h"
#include "core/receive.h"

#include <string.h>

struct user_fetch {
    struct op op;
    parcel *parcel; /* whose ack waits for it */
    struct fetch fetch;
    struct range ranges[];
};

static void fetch_ended(struct fetch *fetch, int status)
{
    struct user_fetch *mine = container_of(fetch, struct user_fetch, fetch);
    parcel *p = mine->parcel;
    struct stream *stream = mine->op.stream;
    p->fetches--;
    parcel_ack_if_due(p, stream);
    if (p->state == RECEIVE_RELEASED && p->fetches == 0)
        parcel_recycle(p);
    list_remove(&mine->op.in_stream);
    op_end(&mine->op, status);
}

static int refuse_second_fetch(parcel_error *error)
{
    return fail(error, PARCEL_ESTATE, "the parcel was fetched before, or is detached");
}

/* A place in a parcel's chunks, taken as one run of bytes. */
struct position {
    struct wire_chunk chunk;
    struct wire_list rest;
    size_t skipped; /* from the start of that chunk */
};

static struct position position_at(const parcel *p, size_t offset)
{
    return (struct position){.rest = parcel_list(p), .skipped = offset};
}

/* Moves over the part of one chunk that comes next, up to `most` bytes, and returns it. */
static struct wire_chunk next_part(struct position *at, size_t most)
{
    while (at->skipped >= at->chunk.size) {
        at->skipped -= at->chunk.size;
        at->chunk = wire_next_chunk(&at->rest);
    }
    struct wire_chunk part = {min_u64(most, at->chunk.size - at->skipped),
                              at->chunk.bytes ? at->chunk.bytes + at->skipped : NULL,
                              at->chunk.address + at->skipped, at->chunk.key};
    at->skipped += part.size;
    return part;
}

/* ---- Overlaps ---- */

/* Memory that the sender has got back may be anything by now, the places included. */
static inline bool is_lent_by_this_port(const parcel *p)
{
    return p->owes_ack && p->stream && p->stream->peer->transport == TRANSPORT_SELF &&
           !p->is_fetched && !p->is_withdrawn && peer_lives(p->stream->peer);
}

/* What a port has lent to itself is in the same memory as the places. */
static void add_sources(struct extents *extents, struct position *at, parcel_chunk place)
{
    for (size_t done = 0; done < place.size;) {
        struct wire_chunk part = next_part(at, place.size - done);
        if (place.data && !part.bytes && part.address != (uintptr_t)place.data + done)
            extents_add(extents, part.address, part.size, false);
        done += part.size;
    }
}

/* Each place is filled as far as `sizes` says. */
OUT_OF_LINE static int check_apart(parcel *p, size_t offset, const parcel_chunk *into,
                                   const parcel_chunk *sizes, size_t count, parcel_error *error)
{
    struct extents extents;
    struct position at = position_at(p, offset);
    if (!extents_begin(&extents,
                       is_lent_by_this_port(p) ? 2 * count + p->record.chunk_count : count))
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t i = 0; i < count; i++) {
        parcel_chunk place = parcel_chunk_of(into[i].data, sizes[i].size);
        extents_add(&extents, (uintptr_t)place.data, place.data ? place.size : 0, true);
        if (is_lent_by_this_port(p))
            add_sources(&extents, &at, place);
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

static IN_LINE int check_state(const parcel *p, parcel_error *error)
{
    if (unlikely(!p->stream || p->is_fetched))
        return refuse_second_fetch(error);
    if (unlikely(!peer_lives(p->stream->peer)))
        return peer_explain_status(p->stream->peer, error);
    return likely(!p->is_withdrawn) ? 0
                                    : fail_peer(error, PARCEL_ECANCELED, p->source,
                                                "the sender has withdrawn the chunks");
}

/* NULL if memory is short. */
static struct user_fetch *begin(parcel *p, size_t most_ranges, const parcel_completion *completion)
{
    struct user_fetch *mine =
        cache_take(&p->lane->cache, sizeof *mine + most_ranges * sizeof *mine->ranges);
    if (!mine)
        return NULL;
    op_begin(&mine->op, p->stream, OP_FETCH, p->record.action);
    completion_copy(&mine->op.callbacks, completion);
    mine->fetch.ranges = mine->ranges;
    mine->fetch.range_count = 0;
    return mine;
}

/* Copies what came eagerly, and lists anything else. */
static IN_LINE void take(struct user_fetch *mine, struct wire_chunk part, void *into)
{
    if (part.bytes)
        copy_chunk(into, part.bytes, part.size);
    else if (mine)
        fetch_add_range(&mine->fetch, (struct range){into, {part.size, part.address, part.key}});
}

static void launch(struct user_fetch *mine, parcel *p)
{
    struct stream *stream = p->stream;
    if (mine->fetch.range_count == 0) {
        mine->op.is_timed = (mine->op.begun = lane_trace_time(stream->lane)) != 0;
        op_end(&mine->op, 0);
        return;
    }
    mine->parcel = p;
    p->fetches++;
    mine->fetch.ended = fetch_ended;
    op_list(&mine->op, &stream->fetches);
    reader_fetch(stream, &mine->fetch, FETCH_BACKGROUND);
}

/* ---- Whole chunks ---- */

static int check_places(const parcel *p, const parcel_chunk *into, size_t count,
                        parcel_error *error)
{
    if (count != p->record.chunk_count || (count > 0 && !into))
        return fail(error, PARCEL_EINVAL, "the parcel has %u chunks, and the fetch has %zu places",
                    p->record.chunk_count, into ? count : 0);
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

static IN_LINE void take_chunks(struct user_fetch *mine, parcel *p, const parcel_chunk *into)
{
    struct wire_list list = parcel_list(p);
    for (size_t i = 0; i < p->record.chunk_count; i++) {
        struct wire_chunk chunk = wire_next_chunk(&list);
        if (into[i].data)
            take(mine, chunk, into[i].data);
    }
    p->is_fetched = p->record.chunk_count > 0;
}

OUT_OF_LINE static int fetch_as_operation(parcel *p, const parcel_chunk *into,
                                          const parcel_completion *completion, parcel_error *error)
{
    struct user_fetch *mine = begin(p, p->record.chunk_count, completion);
    if (!mine)
        return fail_plainly(error, PARCEL_ENOMEM);
    take_chunks(mine, p, into);
    launch(mine, p);
    parcel_ack_if_due(p, p->stream);
    if (p->is_lasting)
        parcel_stop_borrowing(p);
    return 0;
}

/* One that a handler makes of eager chunks is only a copy, and a note on the parcel. */
static IN_LINE int fetch_chunks(parcel *p, const parcel_chunk *into, size_t count,
                                const parcel_completion *completion, parcel_error *error)
{
    int status = check_state(p, error);
    if (unlikely(status < 0 || (may_overlap(p, count) &&
                                (status = check_apart(p, 0, into, p->chunks, count, error)) < 0)))
        return status;
    if (p->is_lasting || p->owes_ack || count == 0 || p->lane->trace)
        return fetch_as_operation(p, into, completion, error);
    completion_copy(&p->completion, completion);
    p->has_completion = true;
    stream_begin_work(p->stream);
    take_chunks(NULL, p, into);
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
    status = fetch_chunks(p, into, count, completion, error);
    lane_unlock(lane);
    return status;
}

/* ---- Ranges ---- */

static int check_range(const parcel *p, size_t offset, const parcel_chunk *into, size_t count,
                       parcel_error *error)
{
    size_t total = 0;
    if ((count > 0 && !into) || count > WIRE_MAX_CHUNKS ||
        (p->record.chunk_count > 0 && p->chunks->data))
        return fail(error, PARCEL_EINVAL,
                    "a range needs an array of pieces, and chunks that have not arrived yet");
    for (size_t i = 0; i < p->record.chunk_count; i++)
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
    int status = check_state(p, error);
    if (status < 0 ||
        (may_overlap(p, count) && (status = check_apart(p, offset, into, into, count, error)) < 0))
        return status;
    struct user_fetch *mine = begin(p, p->record.chunk_count + count, completion);
    if (!mine)
        return fail_plainly(error, PARCEL_ENOMEM);
    struct position at = position_at(p, offset);
    for (const parcel_chunk *piece = into; piece < into + count; piece++)
        for (size_t done = 0; done < piece->size;) {
            struct wire_chunk part = next_part(&at, piece->size - done);
            if (piece->data)
                take(mine, part, (unsigned char *)piece->data + done);
            done += part.size;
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
