/* The receiver's state machine for one parcel, and the memory that goes with it. */
#include "engine/receive.h"

#include "engine/stream.h"

/* A fetch made for a receive; its ranges follow. */
struct receive_fetch {
    struct fetch fetch;
    struct receive *receive;
    enum receive_state then;
};

/* ---- Memory ---- */

/* The block counts against the sender's credit for as long as the receive is attached. */
static void *take_on_credit(struct receive *receive, size_t size)
{
    void *block = stream_take_memory(receive->parcel.stream, size);
    if (block) {
        receive->credit_held += pool_block_size(size);
        credit_hold(receive->parcel.stream, pool_block_size(size));
    }
    return block;
}

static struct receive *allocate(struct stream *stream, parcel_action action, const void *bytes,
                                size_t size)
{
    struct receive *receive = stream_take_memory(stream, sizeof *receive);
    if (!receive)
        return NULL;
    *receive = (struct receive){
        .parcel = {.source = stream->peer->id,
                   .action = action,
                   .channel = stream->channel,
                   .stream = stream,
                   .is_receive = true},
        .lane = stream->lane,
        .pool = stream->lane->cache.pool,
        .bytes = bytes,
        .size = size,
        .credit_held = pool_block_size(sizeof *receive),
        .holds = 1,
    };
    list_init(&receive->in_order);
    list_init(&receive->in_waiting);
    credit_hold(stream, receive->credit_held);
    stream_hold(stream);
    return receive;
}

static size_t payload_size(const struct receive *receive)
{
    return receive->remainder.body + (receive->two_phase ? 0 : receive->remainder.chunks);
}

size_t receive_cost(const struct receive *receive)
{
    return (receive->spill.size ? pool_block_size(receive->spill.size) : 0) +
           (payload_size(receive) ? pool_block_size(payload_size(receive)) : 0);
}

void receive_answer(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    if (!receive->owes_ack)
        return;
    receive->owes_ack = false;
    receiver_answer(stream, receive->tags.send);
}

void receive_detach(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    if (!stream)
        return;
    receive_answer(receive);
    receiver_end_call(&receive->parcel);
    receiver_release_budget(stream, &receive->reservation);
    credit_let_go(stream, receive->credit_held);
    receive->parcel.stream = NULL;
    stream_drop(stream);
}

void receive_drop(struct receive *receive)
{
    if (atomic_fetch_sub(&receive->holds, 1) > 1)
        return;
    receive_detach(receive);
    struct lane *lane = receive->lane;
    struct pool *pool = receive->pool;
    void *blocks[] = {receive->own_bytes, receive->payload, receive->parcel.chunks, receive};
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

/* Points the body and chunks at their bytes: in the iov list, or one after another in the payload.
 * If `ranges` is not NULL, it gets what must be read. Returns how many there are. */
static size_t locate_pieces(struct receive *receive, struct range *ranges)
{
    struct parcel *p = &receive->parcel;
    struct wire_iov_list iov_list = receive_iov_list(receive);
    unsigned char *next = receive->payload;
    size_t range_count = 0;
    if (!receive->has_iov_list) {
        p->body = receive->bytes;
        p->body_size = receive->size;
        return 0;
    }
    for (size_t piece = 0; piece <= p->chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(&iov_list, piece);
        parcel_chunk bytes = {.size = wire_iov_size(iov)};
        bool is_wanted = piece == 0 || !receive->two_phase;
        if (is_wanted && wire_iov_is_eager(iov)) {
            bytes.data = without_const(iov_list.bytes + iov.address);
        } else if (is_wanted) {
            bytes.data = next;
            if (ranges)
                ranges[range_count++] = (struct range){next, iov};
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

static bool copy_bytes(struct receive *receive)
{
    receive->own_bytes = take_on_credit(receive, receive->size);
    if (receive->own_bytes)
        receive->bytes = memcpy(receive->own_bytes, receive->bytes, receive->size);
    return receive->own_bytes != NULL;
}

bool receive_own_bytes(struct receive *receive)
{
    if (receive->own_bytes)
        return true;
    if (!copy_bytes(receive))
        return false;
    locate_pieces(receive, NULL);
    return true;
}

struct receive *receive_copy_of(const struct parcel *p)
{
    struct receive *receive = allocate(p->stream, p->action, p->body, p->body_size);
    if (receive && !receive_own_bytes(receive)) {
        receive_drop(receive);
        return NULL;
    }
    if (receive)
        receive->state = RECEIVE_DELIVERED;
    return receive;
}

/* ---- Transitions ---- */

static void fetch_ended(struct fetch *fetch, int status)
{
    struct receive_fetch *mine = container_of(fetch, struct receive_fetch, fetch);
    struct receive *receive = mine->receive;
    struct stream *stream = receive->parcel.stream;
    if (status == 0) {
        receive->state = (uint8_t)mine->then;
        receiver_resume(receive);
    }
    stream_give_memory(stream, mine);
    receive_drop(receive);
}

static struct receive_fetch *fetch_create(struct receive *receive, size_t most_ranges,
                                          enum receive_state then)
{
    struct receive_fetch *mine = stream_take_memory(
        receive->parcel.stream, sizeof *mine + most_ranges * sizeof(struct range));
    if (mine)
        *mine = (struct receive_fetch){
            {.ranges = (void *)(mine + 1), .ended = fetch_ended}, receive, then};
    return mine;
}

static enum receive_result start_reading(struct receive_fetch *mine)
{
    mine->receive->state = RECEIVE_READING;
    mine->receive->holds++;
    reader_fetch(mine->receive->parcel.stream, &mine->fetch, FETCH_BLOCKING);
    return RECEIVE_OK;
}

static enum receive_result read_iov_list(struct receive *receive)
{
    if (!receive->own_bytes)
        receive->own_bytes = stream_take_memory(receive->parcel.stream, receive->spill.size);
    struct receive_fetch *mine =
        receive->own_bytes ? fetch_create(receive, 1, RECEIVE_WANTS_PAYLOAD) : NULL;
    if (!mine)
        return RECEIVE_SHORT;
    receive->bytes = receive->own_bytes;
    receive->size = receive->spill.size;
    mine->fetch.ranges[mine->fetch.range_count++] =
        (struct range){receive->own_bytes, receive->spill};
    return start_reading(mine);
}

static bool check_iov_list(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    struct wire_iov_list iov_list = receive_iov_list(receive);
    struct wire_remainder found;
    const char *flaw =
        wire_check_iov_list(&iov_list, stream->lane->engine->options.max_parcel, &found);
    if (!flaw && receive->spill.size &&
        (found.body != receive->remainder.body || found.chunks != receive->remainder.chunks))
        flaw = "an iov list that contradicts its record";
    if (flaw)
        stream_reject(stream, flaw);
    receive->remainder = found;
    return !flaw;
}

static enum receive_result read_payload(struct receive *receive)
{
    struct parcel *p = &receive->parcel;
    if (receive->spill.size && !check_iov_list(receive))
        return RECEIVE_MALFORMED;
    if (p->chunk_count > 0 && !p->chunks &&
        !(p->chunks = take_on_credit(receive, p->chunk_count * sizeof *p->chunks)))
        return RECEIVE_SHORT;
    if (payload_size(receive) == 0) {
        locate_pieces(receive, NULL);
        receive->state = RECEIVE_READY;
        return RECEIVE_OK;
    }
    if (!receive->payload)
        receive->payload = stream_take_memory(p->stream, payload_size(receive));
    size_t most_ranges = 1 + (receive->two_phase ? 0 : p->chunk_count);
    struct receive_fetch *mine =
        receive->payload ? fetch_create(receive, most_ranges, RECEIVE_READY) : NULL;
    if (!mine)
        return RECEIVE_SHORT;
    mine->fetch.range_count = locate_pieces(receive, mine->fetch.ranges);
    return start_reading(mine);
}

enum receive_result receive_advance(struct receive *receive)
{
    if (receive->state == RECEIVE_WANTS_MEMORY) {
        if (!receiver_reserve_budget(receive->parcel.stream, receive_cost(receive),
                                     &receive->reservation))
            return RECEIVE_OVER_BUDGET;
        receive->state = receive->spill.size ? RECEIVE_WANTS_IOV_LIST : RECEIVE_WANTS_PAYLOAD;
    }
    return receive->state == RECEIVE_WANTS_IOV_LIST ? read_iov_list(receive)
                                                    : read_payload(receive);
}

static enum receive_result take_in(struct receive *receive, const struct wire_record *record,
                                   bool is_next)
{
    struct stream *stream = receive->parcel.stream;
    receive->tags = record->tags;
    receive->has_iov_list = record->flags & WIRE_IOV_LIST;
    receive->parcel.chunk_count = record->contents.chunk_count;
    receive->spill = record->spill.iov_list;
    receive->remainder = record->spill.remainder;
    if (receive->has_iov_list && !receive->spill.size && !check_iov_list(receive))
        return RECEIVE_MALFORMED;
    if (receive->spill.size || receive->remainder.body || receive->remainder.chunks)
        stream->reader.validity = record->contents.validity;

    const struct action *action = receiver_action_for(stream, record->action, record->tags.call);
    receive->two_phase = action && action->two_phase;
    bool is_ready = receive_cost(receive) == 0 && (action || receive->parcel.chunk_count == 0);
    if (!receive->spill.size && !(is_ready && is_next) && !copy_bytes(receive))
        return RECEIVE_SHORT;
    return is_ready ? read_payload(receive) : RECEIVE_OK;
}

enum receive_result receive_create(struct stream *stream, const struct wire_record *record,
                                   bool is_next, struct receive **created)
{
    struct receive *receive = allocate(stream, record->action, record->bytes, record->size);
    if (!receive)
        return RECEIVE_SHORT;
    enum receive_result result = take_in(receive, record, is_next);
    if (result == RECEIVE_OK && !receiver_reserve_controls(&receive->parcel, record->tags))
        result = RECEIVE_SHORT;
    if (result != RECEIVE_OK) {
        receive_drop(receive);
        return result;
    }
    receive->owes_ack = true;
    *created = receive;
    return RECEIVE_OK;
}
