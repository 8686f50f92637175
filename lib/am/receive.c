/* The state machine for one received parcel, and the memory that goes with it. */
#include "am/receive.h"

#include "am/answers.h"
#include "reliable/credit.h"
#include "reliable/inbox.h"
#include "reliable/stream.h"
#include "transfer/reader.h"

/* A fetch made for a receive; its ranges follow. */
struct receive_fetch {
    struct fetch fetch;
    struct receive *receive;
    enum receive_state then;
};

/* ---- The receive budget ---- */

/* A caller has asked for its reply, and the library's layers have limits of their own, which a
 * guest is not trusted to keep. */
static bool needs_budget(const struct stream *stream)
{
    return stream->kind == STREAM_PARCELS ||
           (stream->kind != STREAM_REPLIES && peer_is_guest(stream->peer));
}

static bool reserve_budget(struct stream *stream, size_t size, struct reservation *reservation)
{
    struct am_stream *am = stream->am;
    struct lane *lane = stream->lane;
    struct budget *budget = &lane->am->receive_budget;
    if (size == 0)
        return true;
    if (am->read_ahead >= stream->link->traits.read_ahead)
        return false; /* a delivery will bring us back */
    if (!needs_budget(stream)) {
        *reservation = (struct reservation){.size = size};
    } else if (budget_fits(budget, &am->quota, size, SIZE_MAX)) {
        *reservation = budget_reserve(budget, &am->quota, size);
    } else if (!budget_lease(budget, &am->quota, size, lane_now(lane), reservation)) {
        stream_watch(stream); /* a lease may run out */
        lane_count(lane, STALLS_MEMORY, !list_linked(&am->in_lane));
        if (!list_linked(&am->in_lane))
            stream_trace(stream, (struct trace_event){TRACE_NO_MEMORY, .size = size});
        list_append_once(&lane->am->want_memory, &am->in_lane);
        return false;
    }
    am->read_ahead += size;
    lane_count(lane, HELD_BYTES, size);
    return true;
}

void receives_offer_memory(struct lane *lane)
{
    while (!list_empty(&lane->am->want_memory))
        stream_schedule_receive(
            container_of(list_pop(&lane->am->want_memory), struct am_stream, in_lane)->stream);
}

static void release_budget(struct stream *stream, struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    bool was_oversize = reservation->oversize;
    if (reservation->size == 0)
        return;
    lane_discount(lane, HELD_BYTES, reservation->size);
    if (!needs_budget(stream)) {
        reservation->size = 0;
        return;
    }
    budget_release(&lane->am->receive_budget, &stream->am->quota, reservation);
    if (was_oversize)
        lanes_defer(lane->context, DEFERRED_OFFER_MEMORY);
    else
        receives_offer_memory(lane);
}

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
                   .pieces = &receive->pieces,
                   .is_receive = true},
        .lane = stream->lane,
        .pool = stream->lane->context->pool,
        .pieces.iovs = {bytes, .size = size},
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
    return receive->remainder.body + (receive->on_body ? 0 : receive->remainder.chunks);
}

static size_t receive_cost(const struct receive *receive)
{
    return (receive->spill.size ? pool_cost(receive->spill.size) : 0) +
           (payload_size(receive) ? pool_cost(payload_size(receive)) : 0);
}

void receive_detach(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    if (!stream)
        return;
    answers_finish_with(stream, &receive->pieces);
    answers_end_call(&receive->parcel);
    hash_table_remove(&stream->am->receives, &receive->in_receives);
    receive_stop_borrowing(receive);
    release_budget(stream, &receive->reservation);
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
    parcel_chunk *chunks = receive->parcel.chunks;
    void *blocks[] = {receive->own_bytes, receive->payload,
                      chunks == &receive->only_chunk ? NULL : chunks, receive};
    for (size_t i = 0; i < count_of(blocks); i++) {
        if (lane)
            cache_give(lane_cache(lane), blocks[i]);
        else
            pool_give(pool, blocks[i]);
    }
    if (!lane)
        pool_drop(pool);
}

/* ---- What the handler will see ---- */

/* Points the body and chunks at their bytes: in the iov list, or one after another in the payload.
 * If `fetch` is not NULL, it gets what must be read. */
static void locate_pieces(struct receive *receive, struct fetch *fetch)
{
    struct parcel *p = &receive->parcel;
    struct wire_iov_list iov_list = receive->pieces.iovs;
    unsigned char *next = receive->payload;
    receive->pieces.eager = iov_list.bytes;
    if (!receive->has_iov_list) {
        p->body = receive->pieces.iovs.bytes;
        p->body_size = receive->pieces.iovs.size;
        return;
    }
    for (size_t piece = 0; piece <= p->chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(&iov_list, piece);
        parcel_chunk bytes = {.size = wire_iov_size(iov)};
        bool is_wanted = piece == 0 || !receive->on_body;
        if (is_wanted && wire_iov_is_eager(iov)) {
            bytes.data = without_const(iov_list.bytes + iov.address);
        } else if (is_wanted) {
            bytes.data = next;
            if (fetch)
                fetch_add_range(fetch, (struct range){next, iov});
            next += round_up(bytes.size, WIRE_ALIGNMENT);
        }
        if (piece > 0) {
            p->chunks[piece - 1] = bytes;
        } else {
            p->body = bytes.data;
            p->body_size = bytes.size;
        }
    }
}

static bool copy_bytes(struct receive *receive)
{
    receive->own_bytes = take_on_credit(receive, receive->pieces.iovs.size);
    if (receive->own_bytes)
        receive->pieces.iovs.bytes =
            memcpy(receive->own_bytes, receive->pieces.iovs.bytes, receive->pieces.iovs.size);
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

void receive_stop_borrowing(struct receive *receive)
{
    if (!receive->borrowed)
        return;
    list_remove(&receive->in_waiting);
    inbox_give_back(receive->lane, receive->borrowed);
    receive->borrowed = NULL;
}

void receives_copy_borrowed(struct lane *lane)
{
    list_each (node, lane_queue(lane, QUEUE_BORROWED)) {
        struct receive *receive = container_of(node, struct receive, in_waiting);
        struct wire_iov chunk = wire_iov_at(&receive->pieces.iovs, 1);
        memcpy((unsigned char *)receive->own_bytes + chunk.address,
               receive->pieces.eager + chunk.address, wire_iov_size(chunk));
        receive->pieces.eager = receive->own_bytes;
        receive_stop_borrowing(receive);
    }
}

static void copy_one_chunk(struct receive *receive, const struct parcel *p)
{
    struct pieces *pieces = &receive->pieces;
    *pieces = *p->pieces;
    bool leaves_chunk = !p->chunks->data && wire_iov_is_eager(wire_iov_at(&pieces->iovs, 1));
    pieces->iovs.bytes =
        memcpy(receive->own_bytes, pieces->iovs.bytes,
               leaves_chunk ? sizeof(struct wire_one_chunk) + p->body_size : pieces->iovs.size);
    receive->has_iov_list = true;
    receive->on_body = !p->chunks->data;
    receive->parcel.chunks = &receive->only_chunk;
    receive->parcel.chunk_count = 1;
    locate_pieces(receive, NULL);
    if (!leaves_chunk || pieces->is_fetched)
        return;
    pieces->eager = p->pieces->eager;
    receive->borrowed = p->stream->am->packet;
    receive->borrowed->borrowers++;
    list_append(lane_queue(receive->lane, QUEUE_BORROWED), &receive->in_waiting);
}

struct receive *receive_adopt(struct parcel *p)
{
    struct receive *receive = allocate(p->stream, p->action, p->body, p->body_size);
    if (!receive)
        return NULL;
    if (p->pieces ? !(receive->own_bytes = take_on_credit(receive, p->pieces->iovs.size))
                  : !receive_own_bytes(receive)) {
        receive_drop(receive);
        return NULL;
    }
    if (p->pieces) {
        copy_one_chunk(receive, p);
        *p->pieces = (struct pieces){0};
        hash_table_add(&p->stream->am->receives, &receive->in_receives, receive->pieces.send);
    }
    receive->state = RECEIVE_DELIVERED;
    receive->parcel.call = p->call;
    p->call = 0;
    return receive;
}

/* ---- Transitions ---- */

static void resume(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    if (receive->state != RECEIVE_READY)
        list_prepend(&stream->am->waiting, &receive->in_waiting);
    stream_schedule_receive(stream);
}

static void fetch_ended(struct fetch *fetch, int status)
{
    struct receive_fetch *mine = container_of(fetch, struct receive_fetch, fetch);
    struct receive *receive = mine->receive;
    struct stream *stream = receive->parcel.stream;
    if (status == 0) {
        if (mine->then == RECEIVE_READY && receive->reservation.oversize)
            budget_keep_lease(&stream->lane->am->receive_budget, &stream->am->quota);
        receive->state = (uint8_t)mine->then;
        resume(receive);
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
    receive->pieces.iovs.bytes = receive->own_bytes;
    receive->pieces.iovs.size = receive->spill.size;
    mine->fetch.ranges[mine->fetch.range_count++] =
        (struct range){receive->own_bytes, receive->spill};
    return start_reading(mine);
}

static bool check_iov_list(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    struct wire_iov_list iov_list = receive->pieces.iovs;
    struct wire_remainder found;
    const char *flaw = wire_check_iov_list(&iov_list, stream->am->max_parcel, &found);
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
    if (p->chunk_count == 1)
        p->chunks = &receive->only_chunk;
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
    size_t most_ranges = 1 + (receive->on_body ? 0 : p->chunk_count);
    struct receive_fetch *mine =
        receive->payload ? fetch_create(receive, most_ranges, RECEIVE_READY) : NULL;
    if (!mine)
        return RECEIVE_SHORT;
    locate_pieces(receive, &mine->fetch);
    return start_reading(mine);
}

enum receive_result receive_advance(struct receive *receive)
{
    if (receive->state == RECEIVE_WANTS_MEMORY) {
        if (!reserve_budget(receive->parcel.stream, receive_cost(receive), &receive->reservation))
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
    receive->parcel.chunk_count = receive->pieces.iovs.chunk_count = record->contents.chunk_count;
    receive->pieces.iovs.is_one_chunk = record->flags & WIRE_ONE_CHUNK;
    receive->pieces.send = record->tags.send;
    receive->spill = record->spill.iov_list;
    receive->remainder = record->spill.remainder;
    if (receive->has_iov_list && !receive->spill.size && !check_iov_list(receive))
        return RECEIVE_MALFORMED;
    if (!(record->flags & WIRE_ONE_CHUNK) &&
        (receive->spill.size || receive->remainder.body || receive->remainder.chunks))
        reader_set_validity(stream, record->contents.validity);

    struct action action;
    bool is_wanted = answers_find_action(stream, record->action, record->tags.call, &action);
    receive->on_body = is_wanted && action.on_body;
    bool is_ready = receive_cost(receive) == 0 && (is_wanted || receive->parcel.chunk_count == 0);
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
    if (result == RECEIVE_OK && !answers_reserve(&receive->parcel, record->tags))
        result = RECEIVE_SHORT;
    if (result != RECEIVE_OK) {
        receive_drop(receive);
        return result;
    }
    receive->pieces.owes_ack = true;
    if (receive->pieces.send)
        hash_table_add(&stream->am->receives, &receive->in_receives, receive->pieces.send);
    *created = receive;
    return RECEIVE_OK;
}
