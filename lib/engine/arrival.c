/* The receiver's state machine for one parcel, and the memory that goes with it. */
#include "engine/arrival.h"

#include "engine/stream.h"

/* A fetch made for an arrival; its ranges follow. */
struct arrival_fetch {
    struct fetch fetch;
    struct arrival *arrival;
    enum arrival_state then;
};

/* ---- Memory ---- */

/* The block counts against the sender's credit for as long as the arrival is attached. */
static void *take_on_credit(struct arrival *arrival, size_t size)
{
    void *block = stream_take_memory(arrival->parcel.stream, size);
    if (block) {
        arrival->credit_held += pool_block_size(size);
        credit_hold(arrival->parcel.stream, pool_block_size(size));
    }
    return block;
}

static struct arrival *allocate(struct stream *stream, parcel_action action, const void *bytes,
                                size_t size)
{
    struct arrival *arrival = stream_take_memory(stream, sizeof *arrival);
    if (!arrival)
        return NULL;
    *arrival = (struct arrival){
        .parcel = {.source = stream->peer->id,
                   .action = action,
                   .channel = stream->channel,
                   .stream = stream,
                   .is_arrival = true},
        .lane = stream->lane,
        .pool = stream->lane->cache.pool,
        .bytes = bytes,
        .size = size,
        .credit_held = pool_block_size(sizeof *arrival),
        .holds = 1,
    };
    list_init(&arrival->in_order);
    list_init(&arrival->in_waiting);
    credit_hold(stream, arrival->credit_held);
    stream_hold(stream);
    return arrival;
}

static size_t payload_size(const struct arrival *arrival)
{
    return arrival->remainder.body + (arrival->two_phase ? 0 : arrival->remainder.chunks);
}

size_t arrival_cost(const struct arrival *arrival)
{
    return (arrival->spill.size ? pool_block_size(arrival->spill.size) : 0) +
           (payload_size(arrival) ? pool_block_size(payload_size(arrival)) : 0);
}

void arrival_answer(struct arrival *arrival)
{
    struct stream *stream = arrival->parcel.stream;
    if (!arrival->owes_note)
        return;
    arrival->owes_note = false;
    receiver_answer(stream, arrival->tags.send);
}

void arrival_detach(struct arrival *arrival)
{
    struct stream *stream = arrival->parcel.stream;
    if (!stream)
        return;
    arrival_answer(arrival);
    receiver_end_call(&arrival->parcel);
    receiver_repay(stream, &arrival->loan);
    credit_let_go(stream, arrival->credit_held);
    arrival->parcel.stream = NULL;
    stream_drop(stream);
}

void arrival_drop(struct arrival *arrival)
{
    if (atomic_fetch_sub(&arrival->holds, 1) > 1)
        return;
    arrival_detach(arrival);
    struct lane *lane = arrival->lane;
    struct pool *pool = arrival->pool;
    void *blocks[] = {arrival->own_bytes, arrival->payload, arrival->parcel.chunks, arrival};
    for (size_t i = 0; i < count_of(blocks); i++) {
        if (lane)
            cache_give(&lane->cache, blocks[i]);
        else
            pool_give(pool, blocks[i]);
    }
    if (!lane)
        pool_drop(pool);
}

/* ---- What the handler will see ---- */

/* Points the body and chunks at their bytes: in the manifest, or one after another in the payload.
 * If `ranges` is not NULL, it gets what must be read. Returns how many there are. */
static size_t locate_pieces(struct arrival *arrival, struct range *ranges)
{
    struct parcel *p = &arrival->parcel;
    struct wire_manifest manifest = arrival_manifest(arrival);
    unsigned char *next = arrival->payload;
    size_t range_count = 0;
    if (!arrival->has_manifest) {
        p->body = arrival->bytes;
        p->body_size = arrival->size;
        return 0;
    }
    for (size_t piece = 0; piece <= p->chunk_count; piece++) {
        struct wire_extent extent = wire_extent_at(&manifest, piece);
        parcel_chunk bytes = {.size = wire_extent_size(extent)};
        bool is_wanted = piece == 0 || !arrival->two_phase;
        if (is_wanted && wire_extent_rides(extent)) {
            bytes.data = without_const(manifest.bytes + extent.address);
        } else if (is_wanted) {
            bytes.data = next;
            if (ranges)
                ranges[range_count++] = (struct range){next, extent};
            next += round_up(bytes.size, WIRE_ALIGNMENT);
        }
        if (piece > 0) {
            p->chunks[piece - 1] = bytes;
        } else {
            p->body = bytes.data;
            p->body_size = bytes.size;
        }
    }
    return range_count;
}

static bool copy_bytes(struct arrival *arrival)
{
    arrival->own_bytes = take_on_credit(arrival, arrival->size);
    if (arrival->own_bytes)
        arrival->bytes = memcpy(arrival->own_bytes, arrival->bytes, arrival->size);
    return arrival->own_bytes != NULL;
}

bool arrival_own_bytes(struct arrival *arrival)
{
    if (arrival->own_bytes)
        return true;
    if (!copy_bytes(arrival))
        return false;
    locate_pieces(arrival, NULL);
    return true;
}

struct arrival *arrival_copy_of(const struct parcel *p)
{
    struct arrival *arrival = allocate(p->stream, p->action, p->body, p->body_size);
    if (arrival && !arrival_own_bytes(arrival)) {
        arrival_drop(arrival);
        return NULL;
    }
    if (arrival)
        arrival->state = ARRIVAL_DELIVERED;
    return arrival;
}

/* ---- Transitions ---- */

static void fetch_ended(struct fetch *fetch, int status)
{
    struct arrival_fetch *mine = container_of(fetch, struct arrival_fetch, fetch);
    struct arrival *arrival = mine->arrival;
    struct stream *stream = arrival->parcel.stream;
    if (status == 0) {
        arrival->state = (uint8_t)mine->then;
        receiver_resume(arrival);
    }
    stream_give_memory(stream, mine);
    arrival_drop(arrival);
}

static struct arrival_fetch *fetch_create(struct arrival *arrival, size_t most_ranges,
                                          enum arrival_state then)
{
    struct arrival_fetch *mine = stream_take_memory(
        arrival->parcel.stream, sizeof *mine + most_ranges * sizeof(struct range));
    if (mine)
        *mine = (struct arrival_fetch){
            {.ranges = (void *)(mine + 1), .ended = fetch_ended}, arrival, then};
    return mine;
}

static enum arrival_result start_reading(struct arrival_fetch *mine)
{
    mine->arrival->state = ARRIVAL_READING;
    mine->arrival->holds++;
    reader_fetch(mine->arrival->parcel.stream, &mine->fetch, FETCH_BLOCKING);
    return ARRIVAL_OK;
}

static enum arrival_result read_manifest(struct arrival *arrival)
{
    if (!arrival->own_bytes)
        arrival->own_bytes = stream_take_memory(arrival->parcel.stream, arrival->spill.size);
    struct arrival_fetch *mine =
        arrival->own_bytes ? fetch_create(arrival, 1, ARRIVAL_WANTS_PAYLOAD) : NULL;
    if (!mine)
        return ARRIVAL_SHORT;
    arrival->bytes = arrival->own_bytes;
    arrival->size = arrival->spill.size;
    mine->fetch.ranges[mine->fetch.range_count++] =
        (struct range){arrival->own_bytes, arrival->spill};
    return start_reading(mine);
}

static bool check_manifest(struct arrival *arrival)
{
    struct stream *stream = arrival->parcel.stream;
    struct wire_manifest manifest = arrival_manifest(arrival);
    struct wire_remainder found;
    const char *flaw =
        wire_check_manifest(&manifest, stream->lane->engine->options.max_parcel, &found);
    if (!flaw && arrival->spill.size &&
        (found.body != arrival->remainder.body || found.chunks != arrival->remainder.chunks))
        flaw = "a manifest that contradicts its record";
    if (flaw)
        stream_reject(stream, flaw);
    arrival->remainder = found;
    return !flaw;
}

static enum arrival_result read_payload(struct arrival *arrival)
{
    struct parcel *p = &arrival->parcel;
    if (arrival->spill.size && !check_manifest(arrival))
        return ARRIVAL_MALFORMED;
    if (p->chunk_count > 0 && !p->chunks &&
        !(p->chunks = take_on_credit(arrival, p->chunk_count * sizeof *p->chunks)))
        return ARRIVAL_SHORT;
    if (payload_size(arrival) == 0) {
        locate_pieces(arrival, NULL);
        arrival->state = ARRIVAL_READY;
        return ARRIVAL_OK;
    }
    if (!arrival->payload)
        arrival->payload = stream_take_memory(p->stream, payload_size(arrival));
    size_t most_ranges = 1 + (arrival->two_phase ? 0 : p->chunk_count);
    struct arrival_fetch *mine =
        arrival->payload ? fetch_create(arrival, most_ranges, ARRIVAL_READY) : NULL;
    if (!mine)
        return ARRIVAL_SHORT;
    mine->fetch.range_count = locate_pieces(arrival, mine->fetch.ranges);
    return start_reading(mine);
}

enum arrival_result arrival_advance(struct arrival *arrival)
{
    if (arrival->state == ARRIVAL_WANTS_MEMORY) {
        if (!receiver_borrow(arrival->parcel.stream, arrival_cost(arrival), &arrival->loan))
            return ARRIVAL_OVER_BUDGET;
        arrival->state = arrival->spill.size ? ARRIVAL_WANTS_MANIFEST : ARRIVAL_WANTS_PAYLOAD;
    }
    return arrival->state == ARRIVAL_WANTS_MANIFEST ? read_manifest(arrival)
                                                    : read_payload(arrival);
}

static enum arrival_result take_in(struct arrival *arrival, const struct wire_record *record,
                                   bool is_next)
{
    struct stream *stream = arrival->parcel.stream;
    arrival->tags = record->tags;
    arrival->has_manifest = record->flags & WIRE_MANIFEST;
    arrival->parcel.chunk_count = record->contents.chunk_count;
    arrival->spill = record->spill.manifest;
    arrival->remainder = record->spill.remainder;
    if (arrival->has_manifest && !arrival->spill.size && !check_manifest(arrival))
        return ARRIVAL_MALFORMED;
    if (arrival->spill.size || arrival->remainder.body || arrival->remainder.chunks)
        stream->reader.seal = record->contents.seal;

    const struct action *action = receiver_action_for(stream, record->action, record->tags.call);
    arrival->two_phase = action && action->two_phase;
    bool is_ready = arrival_cost(arrival) == 0 && (action || arrival->parcel.chunk_count == 0);
    if (!arrival->spill.size && !(is_ready && is_next) && !copy_bytes(arrival))
        return ARRIVAL_SHORT;
    return is_ready ? read_payload(arrival) : ARRIVAL_OK;
}

enum arrival_result arrival_create(struct stream *stream, const struct wire_record *record,
                                   bool is_next, struct arrival **created)
{
    struct arrival *arrival = allocate(stream, record->action, record->bytes, record->size);
    if (!arrival)
        return ARRIVAL_SHORT;
    enum arrival_result result = take_in(arrival, record, is_next);
    if (result == ARRIVAL_OK && !receiver_promise_notes(&arrival->parcel, record->tags))
        result = ARRIVAL_SHORT;
    if (result != ARRIVAL_OK) {
        arrival_drop(arrival);
        return result;
    }
    arrival->owes_note = true;
    *created = arrival;
    return ARRIVAL_OK;
}
