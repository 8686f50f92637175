/* Brings a parcel's chunks into the user's memory. */
#include "core/receive.h"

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

OUT_OF_LINE static bool fetch_as_operation(parcel *p, const parcel_chunk *into,
                                           const parcel_completion *completion)
{
    struct user_fetch *mine = begin(p, p->record.chunk_count, completion);
    if (!mine)
        return false;
    take_chunks(mine, p, into);
    launch(mine, p);
    parcel_ack_if_due(p, p->stream);
    if (p->is_lasting)
        parcel_stop_borrowing(p);
    return true;
}

/* One that a handler makes of eager chunks is only a copy, and a note on the parcel. */
bool fetch_chunks(parcel *p, const parcel_chunk *into, const parcel_completion *completion)
{
    if (p->is_lasting || p->owes_ack || p->record.chunk_count == 0 || p->lane->trace)
        return fetch_as_operation(p, into, completion);
    completion_copy(&p->completion, completion);
    p->has_completion = true;
    stream_begin_work(p->stream);
    take_chunks(NULL, p, into);
    return true;
}

bool fetch_range(parcel *p, size_t offset, const parcel_chunk *into, size_t count,
                 const parcel_completion *completion)
{
    struct user_fetch *mine = begin(p, p->record.chunk_count + count, completion);
    if (!mine)
        return false;
    struct wire_position at = {.rest = parcel_list(p), .skipped = offset};
    for (const parcel_chunk *piece = into; piece < into + count; piece++)
        for (size_t done = 0; done < piece->size;) {
            struct wire_chunk part = wire_next_part(&at, piece->size - done);
            if (piece->data)
                take(mine, part, (unsigned char *)piece->data + done);
            done += part.size;
        }
    launch(mine, p);
    return true;
}
