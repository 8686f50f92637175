/* A context is what all of a port's lanes share. A lane is one lock, and the links, memory, timers
 * and work that it guards. Unless it says otherwise, every function of the core needs that lock. */
#pragma once

#include "base/biased_lock.h"
#include "base/budget.h"
#include "base/cache.h"
#include "base/clock.h"
#include "base/ids.h"
#include "base/options.h"
#include "base/timers.h"
#include "base/trace.h"
#include "endpoint/endpoint.h"
#include "job/peers/peers.h"
#include "wire/packet.h"

/* ---- The context ---- */

struct stream;

/* What the core needs from whoever runs it: a port, or the simulator. These may be called under a
 * lane's lock. */
struct host {
    uint64_t (*now)(struct host *host);
    /* A lane that was armed for sleep has work. */
    void (*wake)(struct host *host);
    /* Threads that sleep until a callback has done something, and how to have them look. */
    atomic_uint sleeping_waiters;
    void (*wake_waiters)(struct host *host);
    /* The rest may be NULL. Sets the time after which a lane gets pass_push_alone, or with 0 clears
     * it. False if that cannot be promised. */
    bool (*push_after)(struct host *host, unsigned lane, uint64_t delay);
    /* A rank has been contacted for the first time, or is in doubt since it does not answer. */
    void (*contacted)(struct host *host, struct peer *rank, bool is_doubted);
    /* A peer has ended, and should be told if it does not know. */
    void (*peers_changed)(struct host *host);
};

enum { ACTION_BUCKETS = 64 };

/* Entries are reused but never freed, so finding one takes no lock. `version` is odd while the
 * entry is in use, and a reader that finds it unchanged has read the rest whole. */
struct action_entry {
    struct action_entry *next;
    atomic_uint_least64_t version;
    _Atomic parcel_action id;
    atomic_bool on_body;
    parcel_handler *_Atomic handler;
    void *_Atomic arg;
};

struct actions {
    struct action_entry *_Atomic buckets[ACTION_BUCKETS];
    struct lock lock; /* among writers */
};

/* Each has a budget of half the send_budget. A callback cannot wait for room, so it alone may use
 * the second. A reply is never refused: its caller's later calls wait while those are full. */
enum account {
    ACCOUNT_ORDINARY,
    ACCOUNT_OVERDRAFT,
    ACCOUNT_REPLIES,
    ACCOUNT_LAYERS_REPLIES,
    ACCOUNTS,
    ACCOUNT_UNLIMITED = ACCOUNTS
};

/* How the one-sided layer asks for keys and gives them, in control messages. */
struct key_service {
    /* False if it breaks the protocol. */
    bool (*take_control)(struct stream *stream, const struct wire_control *control);
    /* For WORK_REGISTER. It may leave the lock, and runs no callback. */
    void (*serve)(struct lane *lane);
};

// NOLINTNEXTLINE(*.Padding): there is one, so its fields go by topic
struct context {
    struct lane *lanes;
    unsigned lane_count;
    struct host *host;
    struct options options;
    struct log log;
    parcel_peer rank;
    size_t ranks;
    struct wire_address address; /* the fixed part of this port's record */
    struct pool *pool;
    size_t mr_cache_size; /* for each lane */
    struct peers *peers;
    struct watchers watchers;
    struct actions actions;
    struct collective *collectives; /* lib/sync's, which also takes their control messages */
    bool (*take_collective_control)(struct stream *stream, const struct wire_control *control);
    atomic_bool takes_collectives;
    const struct key_service *_Atomic key_service; /* once there is a window or a remote */
    atomic_size_t unattended_windows;              /* that peers may use with no progress here */
    /* The rest are written while it runs. */
    struct budget_pool send_budgets[ACCOUNTS], receive_budget;
    struct lease send_lease, receive_lease;
    atomic_size_t window_growth;     /* receive budget left for widening windows */
    _Atomic uint64_t trial_ends_at;  /* of the fabric with a guest; see lanes_serve_trial */
    atomic_uint idle_waiters;        /* threads in a barrier, a drain or a disconnect */
    _Atomic uint64_t last_unhandled; /* the last action that had no handler, + 1; or 0 */
};

/* After a callback, which may have done what a sleeping thread waits for. */
static inline void host_tell_waiters(struct host *host)
{
    if (unlikely(atomic_load_explicit(&host->sleeping_waiters, memory_order_relaxed)))
        host->wake_waiters(host);
}

/* ---- Lanes (lane.c) ---- */

/* All that a pass has to do, besides polling the first link. */
enum lane_work {
    /* Any thread can ask for these, with no lock. */
    WORK_REVIEW_PEERS = 1 << 0,   /* a peer has come or gone */
    WORK_OFFER_ROOM = 1 << 1,     /* send budget has been freed */
    WORK_OFFER_MEMORY = 1 << 2,   /* receive budget has been freed */
    WORK_RECLAIM_CREDIT = 1 << 3, /* a window cannot grow for lack of budget */
    WORK_LOOK_AGAIN = 1 << 4,     /* only a pass, after which waiters test their conditions */
    WORK_DEFERRED = (1 << 5) - 1,
    /* Each of these has a list, or a link. */
    WORK_TRANSMIT = 1 << 5,
    WORK_RECEIVE = 1 << 6,
    WORK_COMPLETE = 1 << 7,
    WORK_ANNOUNCE = 1 << 8,
    WORK_RETURN_PACKETS = 1 << 9,
    WORK_END_DELAYS = 1 << 10,
    WORK_PUSH_NETWORKS = 1 << 11,
    WORK_POLL_SELF = 1 << 12,
    WORK_REGISTER = 1 << 13, /* memory, with the lock left */
    WORK_AT_ONCE = (1 << 14) - 1,
    /* These can wait for a nap, */
    WORK_RETRY = 1 << 14,
    WORK_ROUTE = 1 << 15,
    /* and these keep nobody awake. */
    WORK_READ_CLOCK = 1 << 16,
    WORK_POLL_FABRIC = 1 << 17, /* beside the first link; the other networks follow it */
    WORK_POLL_NETWORKS = ((1 << NETWORK_TRANSPORTS) - 1) * WORK_POLL_FABRIC,
};

/* Parcels are counted by the power of two that their size is within. The smallest are not, and so
 * cost nothing: they are what is left of the total. */
enum { LANE_SMALLEST_SIZES = 64, LANE_SIZE_CLASSES = 43 };

#define LANE_TICK (250 * MILLISECOND)
#define LANE_PUSH_DELAY MILLISECOND
#define LANE_LONGEST_PUSH_DELAY (16 * MILLISECOND)

struct lane {
    _Alignas(CACHE_LINE) struct context *context;
    struct host *host;
    struct link *first_link; /* the local one, or else the first that it was given */
    unsigned work;
    atomic_uint deferred;
    _Atomic uint64_t pass;     /* parcels sent within one are batched */
    _Atomic uint64_t progress; /* grows with everything that gets done */
    uint64_t bit;              /* for its index */
    struct route **routes;     /* by peer slot; NULL until contacted */
    size_t route_count;
    size_t short_limit;          /* a body below this needs no checks; 0 if the lane is traced */
    struct trace *trace;         /* or NULL */
    uint64_t first_link_busy_at; /* a pass */
    uint64_t unused_poll_at;     /* a pass */
    uint64_t fabric_due_at;      /* while the local link is busy */
    uint64_t counted_pass;       /* the last that a send with a callback has followed */
    unsigned sends_since_pass;   /* of that kind */
    atomic_uint transfers;
    int passes_until_clock, passes_per_clock;
    uint64_t clock_read_at;
    uint64_t push_at, push_delay; /* of its timer, whose delay is 0 if it is not set */
    bool has_asked_for_push;      /* since the timer was last set */

    bool armed; /* a thread may be asleep, trusting the lane to wake it */
    bool armed_for_tick, armed_for_retries; /* what it will wake for by itself */
    uint64_t armed_until, next_tick;
    struct biased_lock lock;

    /* Streams. */
    struct list streams, to_transmit, to_receive, to_announce, to_retry, to_register;
    struct list delayed; /* whose acks wait for a parcel to travel with */
    struct list to_push; /* whose parcels must leave even if no pass comes */
    struct list watched, want_room, want_memory, paused;
    struct list grown; /* whose windows are above their first */
    uint64_t asked_for_credit_at, reclaimed_at;
    size_t unresolved; /* connections that wait for their peers' addresses */

    struct op *first_due, **last_due; /* whose callbacks are due */
    struct list unrouted;             /* packets, behind one whose stream could not be made */
    struct list kept;                 /* parcels that the user has handles to */
    struct list borrowing;            /* those of them whose chunks are still in their packets */
    struct list withdrawals;
    struct ids calls;
    size_t call_count;
    struct timers timers; /* their deadlines */
    /* Held: a peer whose end no flush has reported, though it left parcels unhandled, or unfetched.
     */
    struct peer *unflushed, *unfetched;

    struct budget send_budgets[ACCOUNTS], receive_budget;
    struct cache cache;
    struct counters counters;
    uint64_t sizes[LANE_SIZE_CLASSES];
    struct endpoint endpoints[TRANSPORTS];
    atomic_int descriptors[TRANSPORT_SELF]; /* readable when an armed link has work, or -1 */
};

/* When an armed lane next needs a pass, even if no descriptor says so. */
struct rest {
    uint64_t until;
    bool needs_naps; /* it is waiting for something that raises no signal */
};

/* These two take no lock. lane_destroy must follow, even if the lane fails to open. */
bool lane_open(struct lane *lane, struct context *context);
void lane_destroy(struct lane *lane);
/* Gives the lane a link, which it owns even if this fails. */
int lane_add_link(struct lane *lane, enum transport transport, struct link *link,
                  parcel_error *error);
/* Returns false if the lane needs a pass first. Otherwise it tightens `rest`, and promises to call
 * the host's `wake` when new work comes that no link's descriptor would show. It takes the lock. */
bool lane_arm(struct lane *lane, struct rest *rest);
void lane_wake_if_needed(struct lane *lane);
/* As the host's `push_after`. */
bool lane_set_push_timer(struct lane *lane, uint64_t delay);
/* Only for a lane that is traced. `peer` may be NULL. */
void lane_trace(struct lane *lane, const struct peer *peer, struct trace_event *event);

/* These take no lock, and so work on a lane that is stuck inside its link. The first two append the
 * port's address record or a field of one, and are false if memory is short. */
bool lanes_write_address(const struct context *context, struct bytes *record);
bool lanes_write_names(const struct context *context, enum transport transport,
                       enum wire_field field, struct bytes *record);
/* A new guest's way through the fabric is tried by a probe on channel 0. The pusher sees to that
 * until `end`, if no pass does. */
void lanes_serve_trial(struct context *context, uint64_t end);
void lanes_defer(struct context *context, enum lane_work work);
/* A bit for each lane that has had a pass since the last call. */
uint64_t lanes_take_polled(struct context *context);

/* Whether this thread is inside one of the user's callbacks, for any port. */
extern _Thread_local bool inside_callback __attribute__((tls_model("initial-exec")));
/* A bit for each lane, of any port, that this thread has sent on since it last made progress. */
extern _Thread_local uint64_t lanes_used_by_thread __attribute__((tls_model("initial-exec")));

static inline struct lane *lane_of_channel(const struct context *context, uint32_t channel)
{
    unsigned count = context->lane_count;
    return &context->lanes[likely(channel < count) ? channel : channel % count];
}

static IN_LINE void lane_lock(struct lane *lane)
{
    biased_lock_acquire(&lane->lock);
}

static IN_LINE void lane_unlock(struct lane *lane)
{
    if (unlikely(lane->armed))
        lane_wake_if_needed(lane);
    biased_lock_release(&lane->lock);
}

/* The next three need no lock. */
static inline unsigned lane_deferred(const struct lane *lane)
{
    return atomic_load_explicit(&lane->deferred, memory_order_relaxed);
}

static inline uint64_t lane_pass(const struct lane *lane)
{
    return atomic_load_explicit(&lane->pass, memory_order_relaxed);
}

static inline uint64_t lane_progress(const struct lane *lane)
{
    return atomic_load_explicit(&lane->progress, memory_order_acquire);
}

static inline void lane_count_progress(struct lane *lane)
{
    atomic_store_explicit(&lane->progress, lane_progress(lane) + 1, memory_order_release);
}

static inline void lane_count_transfer(struct lane *lane, bool begins)
{
    unsigned count = atomic_load_explicit(&lane->transfers, memory_order_relaxed);
    atomic_store_explicit(&lane->transfers, begins ? count + 1 : count - 1, memory_order_relaxed);
}

static inline void lane_leave_for_callback(struct lane *lane)
{
    lane_unlock(lane);
    inside_callback = true;
}

static inline void lane_return_from_callback(struct lane *lane)
{
    inside_callback = false;
    host_tell_waiters(lane->host);
    lane_lock(lane);
    lane_count_progress(lane);
}

/* For a change that a barrier, drain or disconnect may be waiting for, and that no packet need
 * follow. */
static inline void lane_tell_idle_waiters(struct lane *lane)
{
    if (atomic_load_explicit(&lane->context->idle_waiters, memory_order_relaxed) > 0)
        lane->work |= WORK_LOOK_AGAIN;
}

/* Has the host push the lane soon, if no pass comes. False if it cannot. */
static inline bool lane_ask_for_pusher(struct lane *lane)
{
    lane->has_asked_for_push = true;
    return likely(lane->push_delay > 0 && lane->push_delay <= LANE_PUSH_DELAY) ||
           lane_set_push_timer(lane, LANE_PUSH_DELAY);
}

static inline uint64_t lane_now(const struct lane *lane)
{
    return lane->host->now(lane->host);
}

/* The beginning of an event, or 0 if there is no trace. */
static inline uint64_t lane_trace_time(const struct lane *lane)
{
    return unlikely(lane->trace) ? lane_now(lane) : 0;
}
