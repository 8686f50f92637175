/* The life of a received parcel that is more than a bare body: its memory, its reads and its ack.
 */
#include "core/stream.h"

/* A fetch made for a parcel whose handler is waiting for it; its ranges follow. */
struct blocking_fetch {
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
    struct inbox *inbox = &stream->inbox;
    struct lane *lane = stream->lane;
    struct budget *budget = &lane->receive_budget;
    if (size == 0)
        return true;
    if (inbox->read_ahead >= stream->link->traits.read_ahead)
        return false; /* a delivery will bring us back */
    if (!needs_budget(stream)) {
        *reservation = (struct reservation){.size = size};
    } else if (budget_fits(budget, &inbox->quota, size, SIZE_MAX)) {
        *reservation = budget_reserve(budget, &inbox->quota, size);
    } else if (!budget_lease(budget, &inbox->quota, size, lane_now(lane), reservation)) {
        stream_watch(stream); /* a lease may run out */
        lane->counters.of[STALLS_MEMORY] += !list_linked(&inbox->in_lane);
        if (!list_linked(&inbox->in_lane))
            stream_trace(stream, (struct trace_event){TRACE_NO_MEMORY, .size = size});
        list_append_once(&lane->want_memory, &inbox->in_lane);
        return false;
    }
    inbox->read_ahead += size;
    lane->counters.of[HELD_BYTES] += size;
    return true;
}

static void release_budget(struct stream *stream, struct quota *quota,
                           const struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    lane->counters.of[HELD_BYTES] -= reservation->size;
    if (reservation->size == 0 || !needs_budget(stream))
        return;
    budget_release(&lane->receive_budget, quota, reservation);
    if (reservation->oversize)
        lanes_defer(lane->context, WORK_OFFER_MEMORY);
    else
        receive_resume(lane);
}

/* Its sender may have to send more before it can be released. So a kept parcel gives its credit
 * back while the budget can stand in. It leaves room for what has to be read. */
void parcel_spare_credit(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    struct budget *budget = &stream->lane->receive_budget;
    struct quota *quota = &stream->inbox.kept_quota;
    size_t size = receive->credit_held;
    if (stream->credit.held <= ((size_t)1 << stream->credit.own_window_log2) / CREDIT_PARTS ||
        size == 0 || !needs_budget(stream) ||
        !budget_fits(budget, quota, size + quota->held, SIZE_MAX))
        return;
    receive->kept_reservation = budget_reserve(budget, quota, size);
    receive->credit_held = 0;
    stream->lane->counters.of[HELD_BYTES] += size;
    credit_let_go(stream, size);
}

/* ---- What the handler will see ---- */

static void hold_credit(struct receive *receive, size_t size)
{
    receive->credit_held += pool_block_size(size);
    credit_hold(receive->parcel.stream, pool_block_size(size));
}

static inline bool make_chunks(struct receive *receive)
{
    struct parcel *p = &receive->parcel;
    if (p->chunks || p->chunk_count == 0)
        return true;
    size_t size = p->chunk_count * sizeof *p->chunks;
    p->chunks = p->chunk_count == 1 ? &receive->only_chunk : cache_take(&p->lane->cache, size);
    if (p->chunk_count > 1 && p->chunks && receive->is_lasting)
        hold_credit(receive, size);
    return p->chunks != NULL;
}

/* Points the body and chunks at their bytes: in the iov list, or one after another in the payload.
 * `fetch` gets what must be read, and may be NULL if there is nothing. */
static inline void point_at_pieces(struct receive *receive, struct fetch *fetch)
{
    struct parcel *p = &receive->parcel;
    const struct wire_record *record = &receive->record;
    unsigned char *next = fetch ? receive->payload : NULL;
    receive->eager = record->bytes;
    if (!(record->flags & WIRE_IOV_LIST)) {
        p->body = record->bytes;
        p->body_size = record->size;
        return;
    }
    for (size_t piece = 0; piece <= p->chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(record, piece);
        parcel_chunk bytes = {.size = wire_iov_size(iov)};
        bool is_wanted = piece == 0 || !receive->on_body;
        if (is_wanted && wire_iov_is_eager(iov)) {
            bytes.data = without_const(record->bytes + iov.address);
        } else if (is_wanted && fetch) {
            bytes.data = next;
            fetch_add_range(fetch, (struct range){next, iov});
            next += wire_padded(bytes.size);
        }
        if (piece > 0) {
            p->chunks[piece - 1] = bytes;
        } else {
            p->body = bytes.data;
            p->body_size = bytes.size;
        }
    }
}

bool parcel_locate(struct receive *receive)
{
    if (unlikely(!make_chunks(receive)))
        return false;
    point_at_pieces(receive, NULL);
    return true;
}

/* ---- Outlasting the packet ---- */

static void copy_eager_pieces(const struct receive *receive, const unsigned char *from,
                              size_t first, size_t last)
{
    for (size_t piece = first; piece <= last; piece++) {
        struct wire_iov iov = wire_iov_at(&receive->record, piece);
        if (wire_iov_is_eager(iov))
            copy_chunk((unsigned char *)receive->own_bytes + iov.address, from + iov.address,
                       wire_iov_size(iov));
    }
}

static void copy_record(struct receive *receive, bool may_borrow)
{
    struct parcel *p = &receive->parcel;
    const unsigned char *from = receive->record.bytes;
    bool leaves_chunks =
        may_borrow && receive->on_body && p->chunk_count > 0 && receive->record.size > KIB;
    receive->record.bytes = memcpy(receive->own_bytes, from,
                                   leaves_chunks ? (1 + p->chunk_count) * sizeof(struct wire_iov)
                                                 : receive->record.size);
    if (leaves_chunks)
        copy_eager_pieces(receive, from, 0, 0);
    if (receive->state >= RECEIVE_READY)
        point_at_pieces(receive, NULL);
    if (!leaves_chunks || receive->is_fetched)
        return;
    receive->eager = from;
    receive->borrowed = p->stream->inbox.packet;
    receive->borrowed->holds++;
    list_append(&p->lane->borrowing, &receive->in_waiting);
    p->lane->work |= WORK_RETURN_PACKETS;
}

bool parcel_make_lasting(struct receive *receive, bool may_borrow)
{
    struct parcel *p = &receive->parcel;
    struct cache *cache = &p->lane->cache;
    bool has_bytes = !(receive->record.flags & WIRE_SPILLED);
    void *bytes = has_bytes ? cache_take(cache, receive->record.size) : NULL;
    if ((has_bytes && !bytes) || (receive->state == RECEIVE_READY && !make_chunks(receive))) {
        cache_give(cache, bytes);
        return false;
    }
    memset(&receive->holds, 0, sizeof *receive - offsetof(struct receive, holds));
    atomic_init(&receive->holds, 1);
    list_init(&receive->in_order);
    list_init(&receive->in_waiting);
    receive->is_lasting = true;
    receive->pool = cache->pool;
    receive->own_bytes = bytes;
    p->stream->holds++;
    hold_credit(receive, sizeof *receive);
    if (p->chunks && p->chunk_count > 1)
        hold_credit(receive, p->chunk_count * sizeof *p->chunks);
    if (has_bytes) {
        hold_credit(receive, receive->record.size);
        copy_record(receive, may_borrow);
    }
    if (receive->owes_ack ||
        (receive->record.flags & WIRE_COUNTED && receive->state != RECEIVE_DELIVERED))
        hash_table_add(&p->stream->inbox.receives, &receive->by_ordinal, receive->ordinal);
    return true;
}

void parcel_stop_borrowing(struct receive *receive)
{
    if (!receive->borrowed)
        return;
    list_remove(&receive->in_waiting);
    packet_drop(receive->parcel.lane, receive->borrowed);
    receive->borrowed = NULL;
}

void parcels_return_packets(struct lane *lane)
{
    lane->work &= ~(unsigned)WORK_RETURN_PACKETS;
    list_each (node, &lane->borrowing) {
        struct receive *receive = container_of(node, struct receive, in_waiting);
        copy_eager_pieces(receive, receive->eager, 1, receive->parcel.chunk_count);
        receive->eager = receive->own_bytes;
        parcel_stop_borrowing(receive);
    }
}

/* ---- Reading what its handler needs ---- */

static size_t payload_size(const struct receive *receive)
{
    const struct wire_remainder *remainder = &receive->record.spill.remainder;
    return remainder->body + (receive->on_body ? 0 : remainder->chunks);
}

static void fetch_ended(struct fetch *fetch, int status)
{
    struct blocking_fetch *mine = container_of(fetch, struct blocking_fetch, fetch);
    struct receive *receive = mine->receive;
    struct stream *stream = receive->parcel.stream;
    if (status == 0) {
        if (mine->then == RECEIVE_READY && receive->reservation.oversize)
            budget_keep_lease(&stream->lane->receive_budget, &stream->inbox.quota);
        receive->state = (uint8_t)mine->then;
        if (receive->state != RECEIVE_READY)
            list_prepend(&stream->inbox.waiting, &receive->in_waiting);
        stream_schedule_receive(stream);
    }
    cache_give(&stream->lane->cache, mine);
    parcel_drop(receive);
}

/* Makes sure of the block at `into` too. NULL if memory is short. */
static struct fetch *begin_fetch(struct receive *receive, void **into, size_t size,
                                 size_t most_ranges, enum receive_state then)
{
    struct stream *stream = receive->parcel.stream;
    struct cache *cache = &stream->lane->cache;
    if (!*into)
        *into = cache_take(cache, size);
    struct blocking_fetch *mine =
        *into ? cache_take(cache, sizeof *mine + most_ranges * sizeof(struct range)) : NULL;
    if (!mine)
        return NULL;
    *mine = (struct blocking_fetch){
        {.ranges = (void *)(mine + 1), .ended = fetch_ended}, receive, then};
    receive->state = RECEIVE_READING;
    receive->holds++;
    reader_fetch(stream, &mine->fetch, FETCH_BLOCKING);
    return &mine->fetch;
}

static bool read_iov_list(struct receive *receive)
{
    struct wire_record *record = &receive->record;
    struct fetch *fetch = begin_fetch(receive, &receive->own_bytes, record->spill.iov_list.size, 1,
                                      RECEIVE_WANTS_PAYLOAD);
    if (!fetch)
        return false;
    record->bytes = receive->own_bytes;
    record->size = record->spill.iov_list.size;
    fetch_add_range(fetch, (struct range){receive->own_bytes, record->spill.iov_list});
    return true;
}

static bool read_payload(struct receive *receive)
{
    struct fetch *fetch = NULL;
    if (!make_chunks(receive))
        return false;
    if (payload_size(receive) == 0)
        receive->state = RECEIVE_READY;
    else if (!(fetch = begin_fetch(receive, &receive->payload, payload_size(receive),
                                   1 + (receive->on_body ? 0 : receive->parcel.chunk_count),
                                   RECEIVE_READY)))
        return false;
    point_at_pieces(receive, fetch);
    return true;
}

bool parcel_advance(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    size_t spilled = receive->record.spill.iov_list.size;
    if (receive->state == RECEIVE_WANTS_MEMORY) {
        size_t cost = (spilled ? pool_cost(spilled) : 0) +
                      (payload_size(receive) ? pool_cost(payload_size(receive)) : 0);
        if (!reserve_budget(stream, cost, &receive->reservation))
            return false;
        receive->state = spilled ? RECEIVE_WANTS_IOV_LIST : RECEIVE_WANTS_PAYLOAD;
    }
    bool has_list = receive->state == RECEIVE_WANTS_PAYLOAD;
    const char *flaw =
        has_list && spilled ? wire_check_spilled(&receive->record, stream->inbox.max_parcel) : NULL;
    if (flaw)
        return stream_reject(stream, flaw);
    return (has_list ? read_payload(receive) : read_iov_list(receive)) ||
           stream_lacks(stream, SHORT_OF_MEMORY);
}

/* ---- The end ---- */

void parcel_ack_if_due(struct receive *receive, struct stream *stream)
{
    bool may_yet_fetch = receive->on_body && receive->record.spill.remainder.chunks > 0 &&
                         !receive->is_fetched && !receive->is_withdrawn && receive->parcel.stream;
    if (!receive->owes_ack || may_yet_fetch || receive->fetches > 0)
        return;
    receive->owes_ack = false;
    controls_send(stream, (struct wire_control){receive->is_withdrawn ? WIRE_CONTROL_WITHDRAWN
                                                                      : WIRE_CONTROL_ACK,
                                                .a = receive->ordinal});
}

static inline void answer_for_good(struct receive *receive, struct stream *stream)
{
    struct parcel *p = &receive->parcel;
    p->stream = NULL;
    if (receive->owes_ack)
        parcel_ack_if_due(receive, stream);
    if (unlikely(p->call))
        controls_send(stream, (struct wire_control){WIRE_CONTROL_NO_REPLY, .c = p->call});
    p->call = 0;
}

void parcel_cut_off(struct receive *receive)
{
    struct stream *stream = receive->parcel.stream;
    if (!stream)
        return;
    answer_for_good(receive, stream);
    hash_table_remove(&stream->inbox.receives, &receive->by_ordinal);
    parcel_stop_borrowing(receive);
    release_budget(stream, &stream->inbox.quota, &receive->reservation);
    release_budget(stream, &stream->inbox.kept_quota, &receive->kept_reservation);
    credit_let_go(stream, receive->credit_held);
    stream_drop(stream);
}

/* A parcel whose port has closed holds the pool itself. */
static void free_orphan(struct receive *receive)
{
    struct pool *pool = receive->pool;
    pool_give(pool, receive->own_bytes);
    pool_give(pool, receive->payload);
    if (receive->parcel.chunk_count > 1)
        pool_give(pool, receive->parcel.chunks);
    pool_give(pool, receive);
    pool_drop(pool);
}

void parcel_drop(struct receive *receive)
{
    struct parcel *p = &receive->parcel;
    if (likely(!receive->is_lasting)) {
        answer_for_good(receive, p->stream);
    } else if (atomic_fetch_sub(&receive->holds, 1) > 1) {
        return;
    } else if (!p->lane) {
        free_orphan(receive);
        return;
    } else {
        parcel_cut_off(receive);
        cache_give(&p->lane->cache, receive->own_bytes);
        cache_give(&p->lane->cache, receive->payload);
    }
    if (p->chunk_count > 1)
        cache_give(&p->lane->cache, p->chunks);
    receive->state = RECEIVE_RELEASED;
    if (receive->fetches == 0)
        cache_give(&p->lane->cache, receive);
}
