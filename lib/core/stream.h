/* A stream is both directions of one channel with one peer, for one kind of traffic. */
#pragma once

#include "base/hash_table.h"
#include "core/lane.h"
#include "wire/record.h"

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
    unsigned char *cursor, *end;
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
    bool is_to_self;
    bool delays_acks;        /* since a parcel has been following them closely */
    bool has_outgrown_batch; /* since an open packet last left */
    bool is_in_burst;        /* and has asked the peer to hold its acks */
    bool holds_acks;         /* for the peer's burst */
    bool lacks_credit;
};

enum inbox_state {
    INBOX_IDLE,
    INBOX_WAITING, /* it has parcels left */
    INBOX_RUNNING, /* a thread is in receive.c, perhaps with the lock left */
    INBOX_PAUSED,  /* another rank has begun a collective before this one has a team */
};

struct inbox {
    enum inbox_state state;
    unsigned borrowed;          /* how many of `packets` are in the link's buffers */
    struct link_packet *packet; /* the one being read, if any */
    struct wire_cursor records;
    const struct actions *plain_actions; /* none, if a bare body needs more than its handler */
    uint64_t max_parcel;
    uint64_t taken;    /* records read so far */
    uint64_t handled;  /* parcels finished with, in any way */
    uint64_t returned; /* of those, the ones sent back for want of a handler */
    struct list packets;
    struct list queue;           /* parcels that wait for their handlers, in order */
    struct list fetched;         /* parcels of this turn that have a completion to run */
    struct list waiting;         /* those that want something, the most urgent first */
    struct hash_table parcels;   /* that their sender could withdraw, by their ordinals */
    struct hash_table withdrawn; /* the ordinals of those whose records have yet to be read */
    struct quota quota, kept_quota;
    size_t read_ahead;        /* budget held by parcels not yet delivered */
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
    struct send *unfenced; /* a chain of those that wait for the next packet to be their fence */
    uint64_t unhandled;    /* parcels that met no handler */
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
    size_t reads, bytes; /* in flight */
    uint64_t read_ended_at, pass;
    size_t bytes_in_pass; /* posted in that one */
    size_t piece_size, window;
    struct wire_validity validity;
    uint64_t checks_wanted, checks_posted, checks_passed;
    size_t one_sided;                /* puts and gets among its fetches */
    const struct fetch *registering; /* whose memory is being pinned; or NULL */
    /* For the watchdog: how many reads are still in flight from before it last moved the mark. */
    unsigned mark;
    size_t reads_before_mark;
};

/* What this process lacks. A link says in its `trouble` what it is short of. */
enum shortage { SHORT_OF_NOTHING, SHORT_OF_MEMORY, SHORT_IN_LINK };

struct watchdog {
    struct list in_lane;
    uint32_t sent, delivered, answers; /* as of the last tick */
    uint32_t silent_ticks;             /* since the peer last answered */
    uint32_t fruitless_ticks;          /* in which it was polling, and yet nothing got through */
    uint32_t short_ticks;
    uint32_t stuck_ticks;       /* in which it was polling, and yet the oldest read did not end */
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
    bool is_torn_down;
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
    struct list in_lane, in_transmit, in_receive, in_announce, in_retry, in_delayed, in_push,
        in_register;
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
/* Memory or a registration was refused: it is tried again until the watchdog gives up. False. */
bool stream_lacks(struct stream *stream, enum shortage shortage);
/* The peer has broken the protocol; `offence` is a phrase from the parser. False. */
bool stream_reject(struct stream *stream, const char *offence);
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

static inline bool stream_is_flushed(const struct stream *stream)
{
    return stream->flush.confirmed == stream->outbox.parcels && !stream->lender.has_unreported;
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

/* As endpoint_register_local. */
static inline int stream_register_local(struct stream *stream, const void *data, size_t size,
                                        unsigned access, struct mr **mr)
{
    int status = endpoint_register_local(stream->endpoint, data, size, access, mr);
    if (unlikely(status == PARCEL_EAGAIN))
        stream->lane->work |= WORK_REGISTER;
    return status;
}

/* Has the watchdog look at it every tick, for as long as it waits for something. */
static inline void stream_watch(struct stream *stream)
{
    list_append_once(&stream->lane->watched, &stream->watchdog.in_lane);
}

/* A program with one lane and no auto_push has promised to push for itself. */
static inline bool stream_has_pusher(const struct stream *stream)
{
    return stream->lane->context->options.auto_push || stream->lane->context->lane_count > 1;
}

/* Has the pusher see to it, if its thread goes away. What should have left at once is overdue. */
static inline void stream_push_soon(struct stream *stream, bool is_overdue)
{
    if (!is_overdue && !stream_has_pusher(stream))
        return;
    list_append_once(&stream->lane->to_push, &stream->in_push);
    lane_ask_for_pusher(stream->lane);
}

/* The peer's reads may need this end's progress. Putting a short timer off all the time costs a
 * large transfer a few percent, so a peer that should manage alone gets a long one. */
static inline uint64_t stream_delay_for_reads(const struct stream *stream)
{
    return stream->connection->reads_unaided ? LANE_LONGEST_PUSH_DELAY : LANE_PUSH_DELAY;
}

static inline void stream_expect_reads(struct stream *stream)
{
    struct lane *lane = stream->lane;
    if (!stream_has_pusher(stream))
        return;
    list_append_once(&lane->to_push, &stream->in_push);
    if (!stream->connection->reads_unaided)
        lane_ask_for_pusher(lane);
    else if (lane->push_delay == 0)
        lane_set_push_timer(lane, LANE_LONGEST_PUSH_DELAY);
}

/* Records an event that ends now, if the lane is traced. */
static inline void stream_trace(struct stream *stream, struct trace_event event)
{
    if (unlikely(stream->lane->trace)) {
        event.stream = (uint16_t)stream->number;
        lane_trace(stream->lane, stream->peer, &event);
    }
}

/* watchdog.c. Looks at each of the lane's watched streams. */
void watchdog_tick(struct lane *lane);

/* pass.c. Takes in what the links have, and runs no callback. */
void pass_poll(struct lane *lane);
/* Ends all the lane's work, once no peer lives. It takes the lock itself. */
void pass_run_last(struct lane *lane);
