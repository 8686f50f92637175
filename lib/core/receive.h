/* What the files that receive call in each other. */
#pragma once

#include "core/send.h"

/* A handler, as it was when it was found. For a reply it is call_deliver, with the call in `arg`.
 */
struct action {
    parcel_handler *handler;
    void *arg;
    bool on_body;
    const struct action_entry *entry;
    uint64_t version;
};

static inline bool action_is_current(const struct action *action)
{
    return atomic_load_explicit(&action->entry->version, memory_order_relaxed) == action->version;
}

static IN_LINE bool actions_find(const struct actions *actions, parcel_action id,
                                 struct action *found)
{
    for (const struct action_entry *entry = actions->buckets[id % ACTION_BUCKETS]; entry;
         entry = entry->next) {
        uint64_t version = entry->version;
        if (entry->id != id || version % 2 == 0)
            continue;
        *found = (struct action){entry->handler, entry->arg, entry->on_body, entry, version};
        if (likely(action_is_current(found)))
            return true;
    }
    return false;
}

/* The life of a received parcel:
 *
 *   WANTS_MEMORY --> WANTS_SPILL --> READING --+
 *        |                                     |      (a spilled body and list are read first)
 *        +---------> WANTS_CHUNKS <------------+
 *                         |
 *                         +--> READING --> READY --> DELIVERED --> RELEASED
 *
 * One that left nothing at the sender, or only chunks for its handler to fetch, starts at READY. */
enum receive_state {
    RECEIVE_DELIVERED,
    RECEIVE_WANTS_MEMORY,
    RECEIVE_WANTS_SPILL,
    RECEIVE_WANTS_CHUNKS,
    RECEIVE_READING,
    RECEIVE_READY,
    RECEIVE_RELEASED, /* and left only for its fetches */
};

struct parcel {
    struct wire_record record;
    parcel_peer source;
    uint32_t channel;
    struct stream *stream; /* NULL once it is detached */
    struct lane *lane;     /* NULL once the port has closed */
    /* From here to `ordinal` starts as zeroes. */
    parcel_chunk *chunks;
    unsigned fetches; /* under way */
    uint8_t state;
    bool on_body, is_fetched, is_withdrawn;
    bool owes_ack, owes_reply; /* a control message is reserved for each */
    bool is_lasting;
    bool has_completion; /* of a fetch that was only a copy, to run after its stream's turn */
    uint64_t ordinal;
    const unsigned char *list_base; /* its body, or that in the packet which still has its list */
    parcel_completion completion;
    struct list in_fetched;
    parcel_chunk only_chunk;
    /* The rest is set up only once it has to wait, or is kept. */
    atomic_uint holds; /* by its stream until its handler returns, by a read, and by each handle */
    unsigned handles;
    struct list in_order;   /* in its stream until delivered, and then in its lane while kept */
    struct list in_waiting; /* while it wants something, or in its lane while it borrows */
    struct hash_node by_ordinal;
    struct pool *pool;
    struct link_packet *borrowed; /* that still has its list, or NULL */
    void *own_bytes;              /* its body and list */
    void *payload;                /* the chunks that were read */
    size_t credit_held;
    struct reservation reservation, kept_reservation;
};

/* inbox.c */
void inbox_take_answers(struct stream *stream, struct wire_header header,
                        const unsigned char *controls);
void inbox_queue_packet(struct stream *stream, struct link_packet *packet);
void inbox_route_again(struct lane *lane);
void inbox_return_buffers(struct stream *stream);
/* Tells the peer how far its parcels have got, if a flush has asked. */
void inbox_report_handled(struct stream *stream);

/* Returns whether the packet has parcels. If so, its size then leaves out the control messages. */
static IN_LINE bool inbox_take_header(struct stream *stream, struct link_packet *packet,
                                      struct wire_header header)
{
    size_t size = packet->size - sizeof header - header.control_count * sizeof(struct wire_control);
    uint32_t charge = wire_charge(size, header.record_count);
    stream->bytes_received += packet->size;
    if (unlikely(size > packet->size) || (header.record_count == 0 ? size > 0 : size == 0))
        return stream_reject(stream, "a packet whose header contradicts its size");
    if (unlikely(charge > stream->credit.limit - stream->credit.arrived))
        return stream_reject(stream, "more than its credit allows");
    stream->credit.arrived += charge;
    packet->size = sizeof header + size;
    packet->charge = charge;
    packet->record_count = header.record_count;
    if (wire_get((const void *)&header) & WIRE_HEADER_ANSWERS)
        inbox_take_answers(stream, header, packet->data + packet->size);
    return size > 0;
}

static inline void packet_discard(struct lane *lane, struct link_packet *packet)
{
    if (likely(packet->lender))
        packet->lender->methods->recycle(packet->lender, packet);
    else
        cache_give(&lane->cache, packet);
}

/* A packet is held by its reader, and by each kept parcel that borrows from it. */
static inline void packet_drop(struct lane *lane, struct link_packet *packet)
{
    if (likely(--packet->holds == 0))
        packet_discard(lane, packet);
}

/* receive.c. Takes the event that a poll has given, and those that follow it. With `may_handle` it
 * leaves the lane's lock while handlers run. */
void receive_events(struct lane *lane, struct link *link, struct link_event *event,
                    bool may_handle);
/* Handles what can be handled of a stream's waiting parcels. */
void receive_run(struct stream *stream);
/* Receive budget has been freed, or collectives may now be handled. */
void receive_resume(struct lane *lane);
void receive_abandon(struct stream *stream);

/* parcel.c. Gives it bytes of its own; false if memory is short. Chunks that have yet to be fetched
 * may stay in the present packet until the next pass, since most are fetched before that. */
bool parcel_make_lasting(parcel *p, bool may_borrow);
void parcel_spare_credit(parcel *p);
void parcel_stop_borrowing(parcel *p);
void parcels_return_packets(struct lane *lane);
/* Takes one that wants something as far as it can go. False if it has to go on waiting. */
bool parcel_advance(parcel *p);
/* Sends the ack that it owes, if it has no more use for its sender's buffers. */
void parcel_ack_if_due(parcel *p, struct stream *stream);
/* Returns its credit and budget, and cuts it off from its stream. Harmless if done before. */
void parcel_cut_off(parcel *p);
void parcel_drop(parcel *p);
/* Cuts the lane's kept parcels loose, so that they can be released after the port. */
void parcels_orphan(struct lane *lane);

static inline struct wire_list parcel_list(const parcel *p)
{
    return p->record.chunk_count > 0 ? wire_list_of(&p->record, p->list_base)
                                     : (struct wire_list){p->record.body, p->record.body};
}

/* Frees one that holds nothing else. */
static inline void parcel_recycle(parcel *p)
{
    cache_push(&p->lane->cache, p, pool_order_for(sizeof *p));
}

/* Makes sure of its array of chunks. False if memory is short. */
static inline bool parcel_make_chunks(parcel *p)
{
    size_t count = p->record.chunk_count;
    if (!p->chunks && count > 0)
        p->chunks =
            count == 1 ? &p->only_chunk : cache_take(&p->lane->cache, count * sizeof *p->chunks);
    return p->chunks || count == 0;
}

/* fetch.c. The places must have been checked. False if memory is short. */
bool fetch_chunks(parcel *p, const parcel_chunk *into, const parcel_completion *completion);
bool fetch_range(parcel *p, size_t offset, const parcel_chunk *into, size_t count,
                 const parcel_completion *completion);

/* call.c */
struct call {
    struct op op; /* runs the handler if the call fails */
    struct timer deadline;
    uint64_t id;
    bool fetches_reply;
    parcel_reply_handler *handler;
    void *arg;
};
/* NULL if it is no longer awaited, or was not to this stream's peer. */
struct call *call_find(const struct stream *stream, uint64_t id);
/* For one whose reply has come: the first under the lane's lock, the second outside it, and then
 * op_retire. */
void call_strike_off(struct call *call);
void call_deliver(parcel *reply, void *arg);
/* The peer says that no reply will come. */
void call_refuse(struct stream *stream, uint64_t id, int status);
void calls_expire(struct lane *lane, uint64_t now);
void calls_abandon(struct stream *stream);

/* reader.c */
struct range {
    unsigned char *into;
    struct wire_iov from; /* never empty */
};

struct fetch {
    struct range *ranges; /* used up as they are posted */
    size_t range_count;
    /* Nothing more will be written. The status is 0, the peer's, or for a put or get EFABRIC. */
    void (*ended)(struct fetch *fetch, int status);
    struct list in_reader;
    size_t reads; /* in flight */
    uint64_t check_needed;
    bool was_retried; /* so its reads are out of order */
    bool has_failed;  /* and so waits for its stream to be torn down, unless it is one-sided */
    uint8_t kind;     /* of its link_ops. A put's bytes go from `into` */
    uint32_t epoch;
    struct mr *mr; /* on a link that pins: of its next range, and perhaps of others */
    enum { PINS_SPANS, PINS_RANGES, PINS_NOTHING } pins; /* for as long as that works */
};

void reader_init(struct stream *stream);
/* `ranges` must have room for one more. It joins the last if both ends follow on from it. */
void fetch_add_range(struct fetch *fetch, struct range range);
/* The peer must be alive. The reads go out when the stream next transmits. */
void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority);
/* The same for a put or a get, whose `kind` and `epoch` are set. It may first be held, so that it
 * ends with its peer. If the link's puts end early, a put's last range is a get. */
void reader_hold(struct stream *stream, struct fetch *fetch);
void reader_start_held(struct stream *stream, struct fetch *fetch);
void reader_fail_held(struct stream *stream, struct fetch *fetch);
/* Pins what a stream in the lane's `to_register` needs. It leaves the lock meanwhile. */
void reader_register(struct stream *stream);
/* Posts the reads that can go now. A fetch may end within this call. */
void reader_pump(struct stream *stream);
void reader_abandon(struct stream *stream);

static inline size_t fetch_ranges_to_move(const struct stream *stream, const struct fetch *fetch)
{
    return fetch->range_count - (fetch->kind == LINK_PUT && stream->link->traits.puts_end_early);
}

/* pinning.c, for a fetch's next range. The first is false if that must wait for the second, which
 * leaves the lock. */
bool pinning_find(struct stream *stream, struct fetch *fetch);
void pinning_register(struct stream *stream, struct fetch *fetch);
bool pinning_is_done(const struct fetch *fetch);
bool pinning_must_stage(const struct stream *stream, const struct fetch *fetch);

static inline bool pinning_is_needed(const struct stream *stream)
{
    return stream->link->traits.needs_local_mr && stream->link->traits.mrs_lock_pages;
}

/* withdraw.c */
void withdraw_take_request(struct stream *stream, uint64_t ordinal);
/* For a parcel that has just been queued, whose withdrawal may have overtaken it. */
void withdraw_if_asked(parcel *p);
void withdraw_close_stream(struct stream *stream);
