/* The life of a received parcel that has to wait or is kept: its memory, its reads and its ack. */
#include "core/receive.h"

/* A fetch made for a parcel whose handler is waiting for it; its ranges follow. */
struct blocking_fetch {
    struct fetch fetch;
    parcel *parcel;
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
void parcel_spare_credit(parcel *p)
{
    struct stream *stream = p->stream;
    struct budget *budget = &stream->lane->receive_budget;
    struct quota *quota = &stream->inbox.kept_quota;
    size_t size = p->credit_held;
    if (stream->credit.held <= ((size_t)1 << stream->credit.own_window_log2) / CREDIT_PARTS ||
        size == 0 || !needs_budget(stream) ||
        !budget_fits(budget, quota, size + quota->held, SIZE_MAX))
        return;
    p->kept_reservation = budget_reserve(budget, quota, size);
    p->credit_held = 0;
    stream->lane->counters.of[HELD_BYTES] += size;
    credit_let_go(stream, size);
}

/* ---- Outlasting the packet ---- */

static void hold_credit(parcel *p, size_t size)
{
    p->credit_held += pool_block_size(size);
    credit_hold(p->stream, pool_block_size(size));
}

static void copy_record(parcel *p, size_t size, bool may_borrow)
{
    struct wire_record *record = &p->record;
    const unsigned char *from = record->body;
    bool borrows = may_borrow && p->on_body && size > record->body_size + KIB;
    record->body = memcpy(p->own_bytes, from, borrows ? record->body_size : size);
    for (size_t i = 0; i < record->chunk_count; i++)
        if (p->chunks[i].data)
            p->chunks[i].data =
                (unsigned char *)p->own_bytes + ((unsigned char *)p->chunks[i].data - from);
    p->list_base = borrows ? from : record->body;
    if (!borrows)
        return;
    p->borrowed = p->stream->inbox.packet;
    p->borrowed->holds++;
    list_append(&p->lane->borrowing, &p->in_waiting);
    p->lane->work |= WORK_RETURN_PACKETS;
}

bool parcel_make_lasting(parcel *p, bool may_borrow)
{
    const struct wire_record *record = &p->record;
    struct cache *cache = &p->lane->cache;
    bool is_here = !(record->flags & WIRE_SPILLED);
    size_t size = p->chunks && !p->is_fetched ? record->size : record->body_size;
    void *bytes = is_here ? cache_take(cache, size) : NULL;
    if (is_here && !bytes)
        return false;
    memset(&p->holds, 0, sizeof *p - offsetof(parcel, holds));
    atomic_init(&p->holds, 1);
    list_init(&p->in_order);
    list_init(&p->in_waiting);
    p->is_lasting = true;
    p->pool = cache->pool;
    p->own_bytes = bytes;
    p->stream->holds++;
    hold_credit(p, sizeof *p);
    if (is_here) {
        hold_credit(p, size);
        if (record->chunk_count > 1)
            hold_credit(p, record->chunk_count * sizeof *p->chunks);
        copy_record(p, size, may_borrow);
    }
    if (p->owes_ack || (record->flags & WIRE_COUNTED && p->state != RECEIVE_DELIVERED))
        hash_table_add(&p->stream->inbox.parcels, &p->by_ordinal, p->ordinal);
    return true;
}

void parcel_stop_borrowing(parcel *p)
{
    if (!p->borrowed)
        return;
    list_remove(&p->in_waiting);
    packet_drop(p->lane, p->borrowed);
    p->borrowed = NULL;
}

void parcels_return_packets(struct lane *lane)
{
    lane->work &= ~(unsigned)WORK_RETURN_PACKETS;
    list_each (parcel, p, &lane->borrowing, in_waiting) {
        size_t start = p->record.body_size;
        copy_chunk((unsigned char *)p->own_bytes + start, p->list_base + start,
                   p->record.size - start);
        p->list_base = p->own_bytes;
        parcel_stop_borrowing(p);
    }
}

/* ---- Reading what its handler needs ---- */

static size_t payload_size(const parcel *p)
{
    return p->on_body ? 0 : p->record.spill.remainder;
}

static void fetch_ended(struct fetch *fetch, int status)
{
    struct blocking_fetch *mine = container_of(fetch, struct blocking_fetch, fetch);
    parcel *p = mine->parcel;
    struct stream *stream = p->stream;
    if (status == 0) {
        if (p->reservation.oversize && (mine->then == RECEIVE_READY || payload_size(p) == 0))
            budget_keep_lease(&stream->lane->receive_budget, &stream->inbox.quota);
        p->state = (uint8_t)mine->then;
        if (p->state != RECEIVE_READY)
            list_prepend(&stream->inbox.waiting, &p->in_waiting);
        stream_schedule_receive(stream);
    }
    cache_give(&stream->lane->cache, mine);
    parcel_drop(p);
}

/* Makes sure of the block at `into` too. NULL if memory is short. */
static struct fetch *begin_fetch(parcel *p, void **into, size_t size, size_t most_ranges,
                                 enum receive_state then)
{
    struct stream *stream = p->stream;
    struct cache *cache = &stream->lane->cache;
    if (!*into)
        *into = cache_take(cache, size);
    struct blocking_fetch *mine =
        *into ? cache_take(cache, sizeof *mine + most_ranges * sizeof(struct range)) : NULL;
    if (!mine)
        return NULL;
    *mine = (struct blocking_fetch){{.ranges = (void *)(mine + 1), .ended = fetch_ended}, p, then};
    p->state = RECEIVE_READING;
    p->holds++;
    reader_fetch(stream, &mine->fetch, FETCH_BLOCKING);
    return &mine->fetch;
}

static bool read_spill(parcel *p)
{
    const struct wire_spill *spill = &p->record.spill;
    struct fetch *fetch = begin_fetch(p, &p->own_bytes, p->record.size, 2, RECEIVE_WANTS_CHUNKS);
    unsigned char *into = p->own_bytes;
    if (!fetch)
        return false;
    p->list_base = p->record.body = into;
    if (spill->body.size > 0)
        fetch_add_range(fetch, (struct range){into, spill->body});
    if (spill->list.size > 0)
        fetch_add_range(fetch, (struct range){into + wire_padded(spill->body.size), spill->list});
    return true;
}

/* Those that stayed behind go one after another in the payload. */
static bool read_chunks(parcel *p)
{
    if (payload_size(p) == 0) {
        p->state = RECEIVE_READY;
        return true;
    }
    struct fetch *fetch =
        begin_fetch(p, &p->payload, payload_size(p), p->record.chunk_count, RECEIVE_READY);
    unsigned char *into = p->payload;
    struct wire_list list = parcel_list(p);
    for (size_t i = 0; fetch && i < p->record.chunk_count; i++) {
        struct wire_chunk chunk = wire_next_chunk(&list);
        if (chunk.bytes)
            continue;
        p->chunks[i].data = into;
        fetch_add_range(fetch, (struct range){into, {chunk.size, chunk.address, chunk.key}});
        into += wire_padded(chunk.size);
    }
    return fetch != NULL;
}

bool parcel_advance(parcel *p)
{
    struct stream *stream = p->stream;
    struct wire_record *record = &p->record;
    bool is_spilled = record->flags & WIRE_SPILLED;
    if (p->state == RECEIVE_WANTS_MEMORY) {
        size_t array = record->chunk_count > 1 ? record->chunk_count * sizeof *p->chunks : 0;
        size_t cost =
            (is_spilled ? pool_cost(record->size) + (array > 0 ? pool_cost(array) : 0) : 0) +
            (payload_size(p) ? pool_cost(payload_size(p)) : 0);
        if (!reserve_budget(stream, cost, &p->reservation))
            return false;
        p->state = is_spilled ? RECEIVE_WANTS_SPILL : RECEIVE_WANTS_CHUNKS;
    }
    if (p->state == RECEIVE_WANTS_SPILL)
        return read_spill(p) || stream_lacks(stream, SHORT_OF_MEMORY);
    if (!parcel_make_chunks(p))
        return stream_lacks(stream, SHORT_OF_MEMORY);
    const char *flaw = wire_parse_list(record, stream->inbox.max_parcel, p->chunks, !p->on_body);
    return flaw ? stream_reject(stream, flaw)
                : read_chunks(p) || stream_lacks(stream, SHORT_OF_MEMORY);
}

/* ---- The end ---- */

void parcel_ack_if_due(parcel *p, struct stream *stream)
{
    bool may_yet_fetch = p->on_body && p->record.spill.remainder > 0 && !p->is_fetched &&
                         !p->is_withdrawn && p->stream;
    if (!p->owes_ack || may_yet_fetch || p->fetches > 0)
        return;
    p->owes_ack = false;
    controls_send(stream,
                  (struct wire_control){p->is_withdrawn ? WIRE_CONTROL_WITHDRAWN : WIRE_CONTROL_ACK,
                                        .a = p->ordinal});
}

static inline void answer_for_good(parcel *p, struct stream *stream)
{
    p->stream = NULL;
    if (p->owes_ack)
        parcel_ack_if_due(p, stream);
    if (unlikely(p->owes_reply))
        controls_send(stream, (struct wire_control){WIRE_CONTROL_NO_REPLY, .c = p->record.call});
    p->owes_reply = false;
}

void parcel_cut_off(parcel *p)
{
    struct stream *stream = p->stream;
    if (!stream)
        return;
    answer_for_good(p, stream);
    hash_table_remove(&stream->inbox.parcels, &p->by_ordinal);
    parcel_stop_borrowing(p);
    release_budget(stream, &stream->inbox.quota, &p->reservation);
    release_budget(stream, &stream->inbox.kept_quota, &p->kept_reservation);
    credit_let_go(stream, p->credit_held);
    stream_drop(stream);
}

void parcels_orphan(struct lane *lane)
{
    while (!list_empty(&lane->kept)) {
        parcel *p = container_of(list_pop(&lane->kept), parcel, in_order);
        if (p->stream)
            stream_end_work(p->stream);
        parcel_cut_off(p);
        p->lane = NULL;
        pool_hold(p->pool);
    }
}

/* A parcel whose port has closed holds the pool itself. */
static void free_orphan(parcel *p)
{
    struct pool *pool = p->pool;
    pool_give(pool, p->own_bytes);
    pool_give(pool, p->payload);
    if (p->record.chunk_count > 1)
        pool_give(pool, p->chunks);
    pool_give(pool, p);
    pool_drop(pool);
}

void parcel_drop(parcel *p)
{
    if (likely(!p->is_lasting)) {
        answer_for_good(p, p->stream);
    } else if (atomic_fetch_sub(&p->holds, 1) > 1) {
        return;
    } else if (!p->lane) {
        free_orphan(p);
        return;
    } else {
        parcel_cut_off(p);
        cache_give(&p->lane->cache, p->own_bytes);
        cache_give(&p->lane->cache, p->payload);
    }
    if (p->record.chunk_count > 1)
        cache_give(&p->lane->cache, p->chunks);
    p->state = RECEIVE_RELEASED;
    if (p->fetches == 0)
        parcel_recycle(p);
}
