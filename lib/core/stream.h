/* A stream is both directions of one channel with one peer, for one kind of traffic. This has its
 * state, its operations and parcels, and what the core's files call in each other. */
#pragma once

#include "base/hash_table.h"
#include "core/lane.h"
#include "core/record.h"

/* ---- Streams ---- */

/* A lane's streams with one peer, and its connections to that peer's lanes. */
struct route {
    parcel_peer id;
    struct peer *peer;
    struct lane *lane;
    struct endpoint *endpoint;
    unsigned holds; /* by the lane until the peer ends, and by each stream and unrouted packet */
    size_t stream_count;
    struct link_connection *connections;
    struct stream *streams[]; /* by their numbers on the wire */
};

/* A window bounds the parcels that the receiver has not finished with. */
struct credit {
    uint32_t left, window; /* that the peer allows us */
    /* What we allow the peer. These four are running totals, which wrap around. */
    uint32_t arrived, consumed, limit, consumed_at_reclaim;
    int32_t until_review;
    uint32_t use_since_growth;
    uint8_t own_window_log2;
    bool is_reclaiming;
    size_t held; /* by parcels that are waiting or kept */
    struct list in_grown;
};

struct outbox {
    /* Parcels are appended to the open packet through these alone; the packet catches up later. */
    unsigned char *cursor;
    size_t room;
    uint64_t parcels;              /* accepted so far */
    uint64_t busy_pass;            /* in which a parcel last left */
    uint32_t credit_due, acks_due; /* for the next header */
    uint32_t last_sent;            /* the connection's count of packets, after our last */
    uint32_t inject_limit;         /* for what follows the header */
    uint32_t packet_limit;         /* the same for any packet */
    size_t control_count;
    struct packet *open;     /* the last in the queue, if it may take more parcels */
    uint64_t parcels_before; /* the open packet's */
    struct list queue;
    size_t batch_size; /* follows the traffic, so that light streams hold little memory */
    struct wire_control *controls;
    size_t first_control, control_capacity;
    size_t controls_promised; /* the end of those that are queued, and room for those reserved */
    size_t sending_controls;  /* packets with acks or control messages that the link still has */
    uint64_t lone_ack_pass;   /* in which acks last left with no parcel */
    uint64_t stalled_at;      /* when it came to lack credit, if it is being traced */
    uint32_t probed;          /* `last_sent`, when outbox_confirm_delivery last asked */
    unsigned refusals;        /* posts in a row that ended in an error */
    bool is_urgent;           /* there is more to tell than acks */
    bool delays_acks;         /* since a parcel has been following them closely */
    bool lacks_credit;
};

enum inbox_state {
    INBOX_IDLE,
    INBOX_WAITING, /* it has parcels left */
    INBOX_RUNNING, /* a thread is in receive.c, perhaps with the lock left */
    INBOX_PAUSED,  /* another rank has begun a collective before this one has a team */
};

/* What a handler sees. */
struct parcel {
    const void *body;
    size_t body_size;
    parcel_action action;
    uint32_t channel;
    parcel_peer source;
    struct stream *stream; /* NULL once it is detached */
    struct lane *lane;     /* NULL once the port has closed */
    parcel_chunk *chunks;
    size_t chunk_count;
    uint64_t call; /* one that is owed an answer, for which a control message is reserved; or 0 */
    bool is_receive;
};

struct inbox {
    enum inbox_state state;
    unsigned borrowed;          /* how many of `packets` are in the link's buffers */
    struct link_packet *packet; /* the one being read, if any */
    struct wire_cursor records;
    const struct actions *plain_actions; /* none, if a bare body needs more than its handler */
    uint64_t max_parcel;
    uint64_t taken;      /* records read so far */
    uint64_t handled;    /* parcels finished with, in any way */
    uint64_t returned;   /* of those, the ones sent back for want of a handler */
    struct parcel plain; /* the present one, if it is a bare body */
    struct list packets;
    struct list queue;           /* receives, in order */
    struct list waiting;         /* those that want something, the most urgent first */
    struct hash_table receives;  /* that their sender could withdraw, by their ordinals */
    struct hash_table withdrawn; /* the ordinals of those whose records have yet to be read */
    struct quota quota, kept_quota;
    size_t read_ahead;        /* budget held by receives not yet delivered */
    uint64_t seen_running_at; /* `handled` + 1, if a report has found that */
    struct list in_lane;      /* while it waits for budget, or is paused */
};

struct backlog {
    struct quota quotas[ACCOUNTS];
    struct list in_lane; /* while a refused sender waits for room */
    size_t wanted;       /* the size last refused */
    uint8_t account;     /* of what it is given next, unless that overdraws */
    bool lacks_mrs;      /* there is no room until one of the stream's sends has ended */
    bool holds_up_calls; /* its replies do */
};

struct lender {
    struct list counted;          /* sends that a header will ack, in order */
    struct list sends;            /* all the others */
    struct hash_table by_ordinal; /* those that a control message may name */
    struct hash_table by_arg;     /* the older ones, if any has been withdrawn */
    /* Made for the first rendezvous, and cleared when the stream is torn down. */
    void *validity_word;
    struct mr *validity_mr;
    bool has_told_validity;
    struct send *unfenced; /* a chain of those that wait for a fence to be posted */
    unsigned fence_refusals;
    uint64_t unhandled; /* parcels that met no handler */
    parcel_action unhandled_action;
    bool has_unreported; /* no completion reported it, so the next flush must */
};

/* Parcels that are holding up their stream go ahead of the chunks that handlers asked for. */
enum fetch_priority { FETCH_BLOCKING, FETCH_BACKGROUND, FETCH_PRIORITIES };

struct reader {
    bool has_work;
    unsigned refusals;
    uint64_t total; /* bytes asked for */
    struct list waiting[FETCH_PRIORITIES];
    struct list posted;  /* fetches with nothing left to post */
    struct list failed;  /* reads to post again */
    size_t reads, bytes; /* in flight */
    uint64_t read_ended_at, pass;
    size_t bytes_in_pass; /* posted in that one */
    size_t piece_size, window;
    struct wire_validity validity;
    uint64_t checks_wanted, checks_posted, checks_passed;
};

/* What this process lacks. A link says in its `trouble` what it is short of. */
enum shortage { SHORT_OF_NOTHING, SHORT_OF_MEMORY, SHORT_IN_LINK };

struct watchdog {
    struct list in_lane;
    uint32_t sent, delivered, answers; /* as of the last tick */
    uint32_t silent_ticks;             /* since the peer last answered */
    uint32_t fruitless_ticks;          /* in which it was polling, and yet nothing got through */
    uint32_t short_ticks;
    enum shortage shortage;     /* met since the last tick */
    bool has_read, was_put_off; /* since the last tick */
};

struct stream {
    struct lane *lane;
    struct peer *peer;
    struct link *link; /* until the port shuts */
    struct link_connection *connection;
    struct endpoint *endpoint;
    uint32_t channel;
    enum stream_kind kind;
    uint32_t number; /* on the wire */
    unsigned holds;  /* by its route until it is torn down, and by whatever points to it */
    unsigned posted; /* operations that its link holds */
    bool is_torn_down, is_self;
    uint64_t work_begun, work_ended; /* that a drain waits for, since its callbacks may send */
    uint64_t bytes_sent, bytes_received;
    struct outbox outbox;
    struct credit credit;
    struct inbox inbox;
    struct {
        uint64_t asked, confirmed; /* of the parcels that we sent */
        uint64_t wanted, reported; /* of those that we receive */
    } flush;
    struct backlog backlog;
    struct lender lender;
    struct reader reader;
    struct watchdog watchdog;
    struct list calls, fetches;
    unsigned events; /* a bit for each parcel_event_kind still to announce */
    struct list in_lane, in_transmit, in_receive, in_announce, in_retry, in_delayed, in_push;
};

#define stream_at(node, member) container_of(node, struct stream, member)

/* route.c */
struct stream *stream_create(struct lane *lane, parcel_peer id, uint32_t channel,
                             enum stream_kind kind, int *status, parcel_error *error);
void stream_destroy(struct stream *stream);
/* The lane's streams with one peer or with PARCEL_ALL_PEERS, in turn. It starts and ends with NULL.
 */
struct stream *stream_after(struct lane *lane, parcel_peer peer, const struct stream *stream);
void route_drop(struct route *route);
int route_greet(struct link *link, uint32_t slot, unsigned lane, uint64_t token);
/* Lets the streams go whose peers have been looked up, and ends the work of those whose peers no
 * longer live. Operations that a link still holds, and kept parcels, hold their stream for longer.
 */
void routes_review(struct lane *lane);

/* stream.c. A refusal is tried again on later passes. `refusals` counts the errors in a row, and
 * too many fail the peer. */
void stream_put_off(struct stream *stream, int status, unsigned *refusals);
void stream_count_link_error(struct stream *stream, unsigned *errors);
/* Memory or a registration was refused: it is tried again until the watchdog gives up. False. */
bool stream_lacks(struct stream *stream, enum shortage shortage);
/* The peer has broken the protocol; `offence` is a phrase from the parser. False. */
bool stream_reject(struct stream *stream, const char *offence);
/* Whether the link may be given one more operation; and that it has taken one. */
bool stream_has_link_room(const struct stream *stream);
void stream_track(struct stream *stream, struct posted *posted);
/* It needs no memory, so none is ever dropped. Repeats are merged until it has been announced. */
void stream_raise(struct stream *stream, parcel_event_kind kind);
/* Tells the subscribers. It leaves the lane's lock meanwhile. */
void streams_announce(struct lane *lane);
/* The value of a validity word. */
uint64_t stream_validity(const struct stream *stream);

static inline size_t stream_number(uint32_t channel, enum stream_kind kind)
{
    return (size_t)channel * STREAM_KINDS + kind;
}

/* NULL if there is none yet. */
static inline struct stream *stream_find(const struct lane *lane, parcel_peer id, uint32_t channel,
                                         enum stream_kind kind)
{
    size_t number = stream_number(channel, kind);
    if (unlikely((uint32_t)id >= lane->route_count))
        return NULL;
    const struct route *route = lane->routes[(uint32_t)id];
    return likely(route && route->id == id && (channel == 0 || number < route->stream_count))
               ? route->streams[number]
               : NULL;
}

/* Makes the stream if it is new. Fails with EINVAL, ENOMEM, EFABRIC, or the peer's status. */
static inline int stream_open(struct lane *lane, parcel_peer id, uint32_t channel,
                              enum stream_kind kind, struct stream **stream, parcel_error *error)
{
    int status = 0;
    if (unlikely((*stream = stream_find(lane, id, channel, kind)) == NULL))
        *stream = stream_create(lane, id, channel, kind, &status, error);
    else if (unlikely(!peer_lives((*stream)->peer)))
        status = peer_explain_status((*stream)->peer, error);
    return status;
}

/* A team has only one operation under way, which bounds what it sends and keeps. Any limit that
 * teams shared would let one that is ahead starve the others. */
static inline bool stream_is_of_teams(const struct stream *stream)
{
    return stream->kind == STREAM_COLLECTIVES && !peer_is_guest(stream->peer);
}

static inline void stream_drop(struct stream *stream)
{
    if (unlikely(--stream->holds == 0))
        stream_destroy(stream);
}

static inline void stream_begin_work(struct stream *stream)
{
    stream->work_begun++;
    stream->holds++;
}

static inline void stream_end_work(struct stream *stream)
{
    stream->work_ended++;
    stream_drop(stream);
}

static inline void stream_schedule_transmit(struct stream *stream)
{
    list_append_once(&stream->lane->to_transmit, &stream->in_transmit);
    stream->lane->work |= WORK_TRANSMIT;
}

static inline void stream_schedule_receive(struct stream *stream)
{
    list_append_once(&stream->lane->to_receive, &stream->in_receive);
    stream->lane->work |= WORK_RECEIVE;
}

static inline void stream_retry_later(struct stream *stream)
{
    list_append_once(&stream->lane->to_retry, &stream->in_retry);
    stream->lane->work |= WORK_RETRY;
}

/* Has the watchdog look at it every tick, for as long as it waits for something. */
static inline void stream_watch(struct stream *stream)
{
    list_append_once(&stream->lane->watched, &stream->watchdog.in_lane);
}

/* Has the pusher see to it, if its thread goes away. What should have left at once is overdue. */
static inline void stream_push_soon(struct stream *stream, bool is_overdue)
{
    const struct context *context = stream->lane->context;
    if (!is_overdue && !context->options.auto_push && context->lane_count == 1)
        return;
    list_append_once(&stream->lane->to_push, &stream->in_push);
    lane_ask_for_pusher(stream->lane);
}

/* Records an event that ends now, if the lane is traced. */
static inline void stream_trace(struct stream *stream, struct trace_event event)
{
    if (unlikely(stream->lane->trace)) {
        event.stream = (uint16_t)stream->number;
        lane_trace(stream->lane, stream->peer, &event);
    }
}

/* ---- Operations (op.c) ---- */

enum op_kind { OP_SEND, OP_CALL, OP_FETCH };

/* What borrows the user's buffers, or awaits a reply: it has one outcome, and one release.
 *
 * It waits to be settled and for its buffers, in either order. A failure's `done` runs as soon as
 * it is settled if there is a `release`. Otherwise `done` waits for both, and `release` follows it.
 * It must come first in a block of the lane's cache, which it then frees. */
struct op {
    struct list in_stream;
    struct op *next_due;
    struct stream *stream;
    parcel_completion callbacks;
    uint64_t begun; /* roughly, unless it is timed */
    parcel_action action;
    int status;
    uint8_t kind;
    bool is_timed, is_settled, has_buffers_back;
    bool is_due, is_last_run; /* for a run of its callbacks, and whether that run frees it */
    bool is_reported;
};

static inline bool completion_is_wanted(const parcel_completion *callbacks)
{
    return callbacks->done || callbacks->release;
}

/* Its callbacks are added on acceptance, so that a refusal runs none. */
static inline void op_begin(struct op *op, struct stream *stream, enum op_kind kind,
                            parcel_action action)
{
    *op = (struct op){.stream = stream, .action = action, .kind = (uint8_t)kind};
    stream_begin_work(stream);
}

/* Lists one that has to wait for the peer. */
static inline void op_list(struct op *op, struct list *list)
{
    struct lane *lane = op->stream->lane;
    list_append(list, &op->in_stream);
    op->is_timed = lane->trace || lane->context->options.timing;
    op->begun = unlikely(op->is_timed) ? lane_now(lane) : clock_roughly_now();
}

/* Only the first outcome counts. The status is 0, ENOACTION, a call's, or the peer's. */
void op_settle(struct op *op, int status);
/* The same, and nothing will touch the buffers again. */
void op_end(struct op *op, int status);
/* Frees one that is to have no callback. */
void op_retire(struct op *op);
/* Runs the callbacks that are due. It leaves the lane's lock meanwhile. */
void ops_complete(struct lane *lane);

/* ---- Sending ---- */

/* send.c. `action` replaces the message's. `call` is the id of a request, or of the call that a
 * reply answers. */
int send_on_stream(struct stream *stream, const parcel_message *message, parcel_action action,
                   uint64_t call, parcel_error *error);

/* A piece that ends a packet, and is sent from where it lies. */
struct tail {
    struct link_piece piece;
    struct packet *packet;
};

/* outbox.c */
void outbox_init(struct stream *stream);
void outbox_abandon(struct stream *stream);
/* Room in the open packet or a new one. `written` leaves out any tail. A parcel with an `admitted`
 * reservation is not refused. Fails with EAGAIN or ENOMEM; or else outbox_commit must follow. */
int outbox_reserve(struct stream *stream, size_t record_size, size_t written,
                   const struct reservation *admitted, unsigned char **record);
void outbox_commit(struct stream *stream, size_t written, struct tail *tail, bool leaves_at_once);
/* For a record that the peer will ignore: returns its tail now, unless the link has had it. */
void outbox_return_tail(struct tail *tail);
/* Posts all that can go now; or the packets of parcels, as far as `stop`, which may be NULL. */
void outbox_pump(struct stream *stream);
bool outbox_post_queue(struct stream *stream, const struct packet *stop);
/* What follows a packet that has more than parcels, or that stays in this lane. */
void outbox_after_post(struct stream *stream, size_t controls);
/* Whether the peer has so many of the connection's packets. If not, the second asks it, once, to
 * say so soon. */
bool outbox_is_delivered(const struct stream *stream, uint32_t packets);
bool outbox_confirm_delivery(struct stream *stream, uint32_t packets);
/* A control message cannot be allowed to fail, so room for it is reserved beforehand. The room is
 * then used by controls_send, or released. */
bool controls_make_room(struct stream *stream, size_t count);
void controls_send(struct stream *stream, struct wire_control control);
/* Whether any ack or control message is queued, or is still with the link. The second counts only
 * the kinds from `first` on, of those that are queued. */
bool controls_are_unsent(const struct stream *stream);
bool controls_of_kinds_are_unsent(const struct stream *stream, unsigned first);
/* Schedules the acks that have been waiting for a parcel to travel with. */
void controls_end_delays(struct lane *lane);

static inline bool controls_reserve(struct stream *stream, size_t count)
{
    struct outbox *outbox = &stream->outbox;
    if (unlikely(outbox->controls_promised + count > outbox->control_capacity) &&
        !controls_make_room(stream, count))
        return false;
    outbox->controls_promised += count;
    return true;
}

static inline void controls_release(struct stream *stream, size_t count)
{
    stream->outbox.controls_promised -= count;
}

static inline size_t outbox_controls_that_fit(const struct stream *stream, size_t room)
{
    size_t waiting = stream->outbox.control_count;
    return likely(waiting == 0)
               ? 0
               : min_u64(min_u64(waiting, WIRE_MAX_CONTROLS), room / sizeof(struct wire_control));
}

/* Writes the header of a packet with `size` bytes of records, and the control messages behind
 * them. outbox_count_posted must follow if it leaves. */
static inline void outbox_stamp(const struct stream *stream, unsigned char *packet, size_t size,
                                uint32_t record_count, size_t controls)
{
    const struct outbox *outbox = &stream->outbox;
    uint64_t header = stream->number | record_count << 16;
    uint64_t due = (uint64_t)outbox->credit_due << 32 | (uint64_t)outbox->acks_due << 48;
    if (unlikely(outbox->control_count > 0)) {
        memcpy(packet + sizeof header + size, outbox->controls + outbox->first_control,
               controls * sizeof(struct wire_control));
        header |= controls << 9;
        due = controls < outbox->control_count ? 0 : due;
    }
    wire_put(packet, header | due);
}

static inline void outbox_count_posted(struct stream *stream, uint32_t charge, size_t size,
                                       size_t controls)
{
    struct outbox *outbox = &stream->outbox;
    stream->credit.left -= charge;
    stream->bytes_sent += size;
    outbox->last_sent = stream->connection->sent;
    lane_count_progress(stream->lane);
    stream_watch(stream);
    if (unlikely(stream->is_self || outbox->control_count > 0 || outbox->acks_due > 0 ||
                 outbox->credit_due > 0))
        outbox_after_post(stream, controls);
}

/* credit.c */
enum {
    /* Memory per byte of window: one for the provider, and two since blocks are powers of two. */
    CREDIT_MEMORY_FACTOR = 3,
    /* A packet may use a quarter of the window, and no more than a quarter is ever held back. */
    CREDIT_PARTS = 4,
};
/* The first window that we allow a peer. */
unsigned credit_first_window(const struct context *context, const struct peer *peer,
                             enum stream_kind kind);
void credit_init(struct stream *stream);
void credit_destroy(struct stream *stream);
bool credit_take_control(struct stream *stream, const struct wire_control *control);
/* Asks the lane's idle peers for their credit. */
void credit_reclaim(struct lane *lane);
/* Gives the peer what has been freed, and widens a busy window. */
void credit_review(struct stream *stream);
/* Memory for a waiting or kept parcel counts against its sender's window. */
void credit_hold(struct stream *stream, size_t bytes);
void credit_let_go(struct stream *stream, size_t bytes);

/* backlog.c. False means "try again", and a PARCEL_EVENT_ROOM will follow. */
bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation);
/* Whether that much would be admitted as an ordinary reservation. */
bool backlog_can_spare(const struct stream *stream, size_t size);
/* For more memory that belongs to a parcel already admitted, with the reservation `first`. */
struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size);
void backlog_release(struct stream *stream, const struct reservation *reservation);
/* Whether the stream's next call must wait until its caller has taken some replies. */
bool backlog_holds_up_calls(const struct stream *stream);
void backlog_await_room(struct stream *stream, size_t size);
void backlog_offer_room(struct lane *lane);
void backlog_abandon(struct stream *stream);

/* The program's untaken replies must not hold up the library's layers. */
static inline enum account backlog_account_for_replies_to(const struct stream *stream)
{
    return stream->kind == STREAM_PARCELS ? ACCOUNT_REPLIES : ACCOUNT_LAYERS_REPLIES;
}

/* A send that lends its buffers, or leaves bytes to be read. It waits for up to three things. The
 * outcome is known once the first is over, and the buffers are free once all are. */
enum {
    AWAITS_ACK = 1 << 0,   /* the receiver has the parcel, and has read what it wants */
    AWAITS_TAIL = 1 << 1,  /* the link has finished with a piece that it takes from where it lies */
    AWAITS_FENCE = 1 << 2, /* after a guest's ack, any read that it has begun is over (fence.c) */
};

struct send {
    struct op op;
    uint64_t ordinal;
    struct reservation reservation;
    unsigned awaits;
    uint32_t mr_count;
    struct hash_node by_ordinal;
    struct withdrawal *withdrawal; /* once parcel_withdraw has indexed it */
    unsigned char *staging; /* a spilled iov list, then copies of pieces that were not lent */
    void **given;           /* pool blocks to free at the end */
    size_t given_count;
    struct tail tail;
    struct send *next_at_fence;
    struct mr *mrs[];
};

static inline struct send *send_at(struct list *node)
{
    return container_of(node, struct send, op.in_stream);
}

static inline bool lends_buffers(const parcel_message *message)
{
    return completion_is_wanted(&message->completion) || message->flags & PARCEL_GIVE;
}

/* lend.c. The first may leave the lock, and either of the next two must follow its success. */
int lend_prepare(struct stream *stream, struct wire_draft *draft, struct send **send,
                 parcel_error *error);
/* Comes before a record with a tail is committed, and after any other. */
void lend_accept(struct send *send, const struct wire_draft *draft, uint64_t ordinal);
void lend_refuse(struct send *send);
/* Has the link take the draft's largest piece from where it lies, if that is worth it. */
void lend_gather(struct send *send, struct wire_draft *draft);
/* Every wait ends here. */
void lend_stop_awaiting(struct send *send, unsigned what, int status);
/* These two are false if the peer has answered what was never sent. */
bool lend_take_acks(struct stream *stream, unsigned count);
bool lend_take_control(struct stream *stream, const struct wire_control *control);
void lend_abandon(struct stream *stream);

/* fence.c. The first is for a guest's send whose ack has just come. */
void fence_hold(struct send *send);
void fence_pump(struct stream *stream);
void fence_abandon(struct stream *stream);

/* ---- Receiving ---- */

/* A handler, as it was when it was found. For a reply it has only the call, in `arg`. */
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

/* A parcel that is more than a bare body, or that outlasts its packet.
 *
 *   WANTS_MEMORY --> WANTS_IOV_LIST --> READING --+
 *        |                                        |      (a spilled iov list is read first)
 *        +---------> WANTS_PAYLOAD <--------------+
 *                         |
 *                         +--> READING --> READY --> DELIVERED --> RELEASED
 *
 * One that left nothing at the sender, or only chunks for its handler to fetch, starts at READY. */
enum receive_state {
    RECEIVE_WANTS_MEMORY,
    RECEIVE_WANTS_IOV_LIST,
    RECEIVE_WANTS_PAYLOAD,
    RECEIVE_READING,
    RECEIVE_READY,
    RECEIVE_DELIVERED,
    RECEIVE_RELEASED, /* and left only for its fetches */
};

struct receive {
    struct parcel parcel;
    struct wire_record record;
    const unsigned char *eager; /* what the addresses of eager chunks count from */
    uint64_t ordinal;
    unsigned fetches; /* under way */
    uint8_t state;
    bool on_body, is_fetched, is_withdrawn;
    bool owes_ack; /* in a control message, which is reserved */
    bool is_lasting;
    parcel_chunk only_chunk;
    /* The rest is set up only once it has to wait, or is kept. */
    atomic_uint holds; /* by its stream until its handler returns, by a read, and by each handle */
    unsigned handles;
    struct list in_order;   /* in its stream until delivered, and then in its lane while kept */
    struct list in_waiting; /* while it wants something, or in its lane while it borrows */
    struct hash_node by_ordinal;
    struct pool *pool;
    struct link_packet *borrowed; /* that still has its eager chunks, or NULL */
    void *own_bytes;              /* the record's, unless those are still in their packet */
    void *payload;                /* what was read */
    size_t credit_held;
    struct reservation reservation, kept_reservation;
};

static inline struct receive *receive_of(parcel *p)
{
    return container_of(p, struct receive, parcel);
}

/* receive.c. Takes in a packet. With `may_handle` it leaves the lane's lock while handlers run. */
void receive_packet(struct lane *lane, struct link_packet *packet, bool may_handle);
void receive_route_again(struct lane *lane);
/* Handles what can be handled of a stream's waiting parcels. */
void receive_run(struct stream *stream);
/* Receive budget has been freed, or collectives may now be handled. */
void receive_resume(struct lane *lane);
void receive_abandon(struct stream *stream);
/* Lets go of a packet, which its reader and each kept parcel that borrows from it hold. */
void packet_drop(struct lane *lane, struct link_packet *packet);

/* parcel.c. The first two are false if memory is short. */
bool parcel_locate(struct receive *receive);
/* Gives it bytes of its own. Chunks that have yet to be fetched may stay in the present packet
 * until the next pass, since most are fetched before that. */
bool parcel_make_lasting(struct receive *receive, bool may_borrow);
void parcel_spare_credit(struct receive *receive);
void parcel_stop_borrowing(struct receive *receive);
void parcels_return_packets(struct lane *lane);
/* Takes one that wants something as far as it can go. False if it has to go on waiting. */
bool parcel_advance(struct receive *receive);
/* Sends the ack that it owes, if it has no more use for its sender's buffers. */
void parcel_ack_if_due(struct receive *receive, struct stream *stream);
/* Returns its credit and budget, and cuts it off from its stream. Harmless if done before. */
void parcel_cut_off(struct receive *receive);
void parcel_drop(struct receive *receive);

/* handle.c. Cuts the lane's kept parcels loose, so that they can be released after the port. */
void handles_orphan(struct lane *lane);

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
/* Hands over its reply. It leaves the lane's lock meanwhile. */
void call_deliver(struct call *call, parcel *reply);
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
    struct op *op; /* settled if the peer is lost, perhaps long before `ended`; or NULL */
    /* Nothing more will be written. The status is 0 or the peer's. */
    void (*ended)(struct fetch *fetch, int status);
    struct list in_reader;
    size_t reads; /* in flight */
    uint64_t check_needed;
};

void reader_init(struct stream *stream);
/* `ranges` must have room for one more. It joins the last if both ends follow on from it. */
void fetch_add_range(struct fetch *fetch, struct range range);
/* The peer must be alive. The reads go out when the stream next transmits. */
void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority);
/* Posts the reads that can go now. A fetch may end within this call. */
void reader_pump(struct stream *stream);
void reader_abandon(struct stream *stream);

/* ---- The rest. One that takes a control message is false if that breaks the protocol ---- */

/* withdraw.c */
void withdraw_take_request(struct stream *stream, uint64_t ordinal);
/* For a receive that has just been queued, whose withdrawal may have overtaken it. */
void withdraw_if_asked(struct receive *receive);
void withdraw_forget(struct send *send);
void withdraw_close_stream(struct stream *stream);
/* Asks again, and evicts the peers whose time is up. */
void withdraw_tick(struct lane *lane, uint64_t now);

/* flush.c */
bool flush_take_control(struct stream *stream, const struct wire_control *control);
/* Tells the peer how far its parcels have got, if it has asked. */
void flush_report(struct stream *stream);
void flush_abandon(struct stream *stream);

/* barrier.c */
bool collectives_open(struct context *context);
bool collective_take_control(struct stream *stream, const struct wire_control *control);

/* watchdog.c. Looks at each of the lane's watched streams. */
void watchdog_tick(struct lane *lane);

/* pass.c. Takes in what the links have, and runs no callback. */
void pass_poll(struct lane *lane);
/* Ends all the lane's work, once no peer lives. It takes the lock itself. */
void pass_run_last(struct lane *lane);
