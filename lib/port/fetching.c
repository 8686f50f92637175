/* The public functions that fetch chunks, and what they refuse. */
#include "base/error.h"
#include "base/overlap.h"
#include "core/core.h"

static int refuse_second_fetch(parcel_error *error)
{
    return fail(error, PARCEL_ESTATE, "the parcel was fetched before, or is detached");
}

/* Memory that the sender has got back may be anything by now, the places included. */
static inline bool is_lent_by_this_port(const parcel *p)
{
    return p->owes_ack && p->stream && p->stream->peer->transport == TRANSPORT_SELF &&
           !p->is_fetched && !p->is_withdrawn && peer_lives(p->stream->peer);
}

/* What a port has lent to itself is in the same memory as the places. */
static void add_sources(struct extents *extents, struct wire_position *at, parcel_chunk place)
{
    for (size_t done = 0; done < place.size;) {
        struct wire_chunk part = wire_next_part(at, place.size - done);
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
    struct wire_position at = {.rest = parcel_list(p), .skipped = offset};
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

/* With the lane's lock. The arguments are as for check_apart. */
static IN_LINE int check_fetch(parcel *p, size_t offset, const parcel_chunk *into,
                               const parcel_chunk *sizes, size_t count, parcel_error *error)
{
    if (unlikely(!p->stream || p->is_fetched))
        return refuse_second_fetch(error);
    if (unlikely(!peer_lives(p->stream->peer)))
        return peer_explain_status(p->stream->peer, error);
    if (unlikely(p->is_withdrawn))
        return fail_peer(error, PARCEL_ECANCELED, p->source, "the sender has withdrawn the chunks");
    return unlikely(count > 1 || is_lent_by_this_port(p))
               ? check_apart(p, offset, into, sizes, count, error)
               : 0;
}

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
    status = check_fetch(p, 0, into, p->chunks, count, error);
    if (status == 0 && !fetch_chunks(p, into, completion))
        status = fail_plainly(error, PARCEL_ENOMEM);
    lane_unlock(lane);
    return status;
}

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
    status = check_fetch(p, offset, into, into, count, error);
    if (status == 0 && !fetch_range(p, offset, into, count, completion))
        status = fail_plainly(error, PARCEL_ENOMEM);
    lane_unlock(lane);
    return status;
}
