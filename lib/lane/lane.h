/* A lane: one lock, and the links, memory cache, timers and work queues that it guards.
 * Unless it says otherwise, every function here and in the layers above needs that lock. */
#pragma once

#include "base/biased_lock.h"
#include "base/clock.h"
#include "base/timers.h"
#include "lane/context.h"
#include "lane/endpoint.h"
#include "lane/events.h"

/* Work for the next pass, which any thread can ask for without the lane's lock. */
enum deferred_work {
    DEFERRED_REVIEW_PEERS = 1 << 0,   /* a peer has come or gone */
    DEFERRED_OFFER_ROOM = 1 << 1,     /* send budget has been freed */
    DEFERRED_OFFER_MEMORY = 1 << 2,   /* receive budget has been freed */
    DEFERRED_RECLAIM_CREDIT = 1 << 3, /* a window cannot grow for lack of budget */
    DEFERRED_LOOK_AGAIN = 1 << 4,     /* only a pass, after which waiters test their conditions */
};

/* The layers above put their own nodes in these. The lane knows only when each needs a pass. */
enum lane_queue {
    QUEUE_RECEIVE, /* at once: streams that have parcels to handle, */
    QUEUE_TRANSMIT,
    QUEUE_COMPLETIONS,
    QUEUE_EVENTS,
    QUEUE_BORROWED, /* kept parcels whose chunk is still in its packet, */
    QUEUE_DELAYED,  /* and streams whose acks wait for a parcel to travel with */
    QUEUE_RETRY,    /* after a nap: streams that a link or the heap has put off, */
    QUEUE_UNROUTED, /* and packets that have no stream yet */
    QUEUE_WATCHED,  /* at the next tick */
    QUEUE_PUSHED,   /* streams whose parcels must leave even if no pass comes */
    LANE_QUEUES
};

/* Parcels are counted by the power of two that their size is within. The smallest are not, and so
 * cost nothing: they are what is left of the total. */
enum { LANE_SMALLEST_SIZES = 64, LANE_SIZE_CLASSES = 43 };

struct lane {
    _Alignas(CACHE_LINE) struct context *context;
    /* Each layer above has a part, whose struct only it can see. */
    struct reliable_lane *reliable;
    struct transfer_lane *transfer;
    struct am_lane *am;
    struct sync_lane *sync;

    /* Private to this directory. */
    struct biased_lock lock;
    uint64_t bit; /* for its index */
    bool armed;   /* a thread may be asleep, trusting the lane to wake it */
    bool armed_for_tick, armed_for_retries; /* what it will wake for by itself */
    bool clock_is_stale;
    uint64_t armed_until, next_tick;
    unsigned own_deferred; /* asked for under the lock */
    atomic_uint deferred;
    _Atomic uint64_t pass;

    atomic_bool needs_pusher;
    _Atomic uint64_t progress;
    atomic_uint transfers;
    struct list queues[LANE_QUEUES];
    struct timers timers;
    struct endpoint endpoints[TRANSPORTS];
    atomic_int descriptors[TRANSPORT_SELF];
    uint64_t local_busy_until; /* a pass */
    uint64_t fabric_due_at;    /* while the local link is busy */
    struct cache cache;
    struct counters counters;
    struct trace *trace; /* or NULL */
    size_t counted_from; /* the smallest parcel that is counted by size, or traced */
    uint64_t sizes[LANE_SIZE_CLASSES];
};

/* When an armed lane next needs a pass, even if no descriptor says so. */
struct rest {
    uint64_t until;
    bool needs_naps; /* it is waiting for something that raises no signal */
};

#define LANE_TICK (250 * MILLISECOND)

/* These two take no lock. lane_destroy must follow, even if the lane fails to open. */
bool lane_open(struct lane *lane, struct context *context);
void lane_destroy(struct lane *lane);
/* Memory for a layer's part of a lane, in cache lines that no other lane touches; or NULL. */
void *lane_allocate_part(size_t size);
/* Gives the lane its fabric or local link, which it owns even if this fails. */
int lane_add_link(struct lane *lane, enum transport transport, struct link *link,
                  parcel_error *error);
void lane_close_links(struct lane *lane);

/* Reads the clock if that is due, and then says whether a tick has come too. */
bool lane_reads_clock(struct lane *lane, uint64_t *now, bool *is_tick);
/* The work that has been deferred, as bits, which are then cleared. */
unsigned lane_take_deferred(struct lane *lane);
/* Whether the next pass has something to do, whatever the links bring. */
bool lane_has_work(struct lane *lane);
/* Returns false if the lane needs a pass first. Otherwise it tightens `rest`, and promises to call
 * the host's `wake` when new work comes that no link's descriptor would show. It takes the lock. */
bool lane_arm(struct lane *lane, struct rest *rest);
void lane_wake_if_needed(struct lane *lane);
void lane_add_counters(struct lane *lane, struct counters *total, uint64_t *cached_bytes);

/* These take no lock, and so work on a lane that is stuck inside its link. */
void lanes_defer(struct context *context, enum deferred_work work);
/* A bit for each lane that has had a pass since the last call. */
uint64_t lanes_take_polled(struct context *context);
bool lane_seems_held(struct lane *lane);
/* Whether an answer is likely soon, so that a waiter should spin for longer. */
bool lane_expects_traffic(struct lane *lane, bool counts_woken_peers);

/* Whether this thread is inside one of the user's callbacks, for any port. */
extern _Thread_local bool inside_callback __attribute__((tls_model("initial-exec")));

/* A bit for each lane, of any port, that this thread has sent on since it last made progress. */
extern _Thread_local uint64_t lanes_used_by_thread __attribute__((tls_model("initial-exec")));

/* ---- The lock ---- */

static inline struct lane *lane_of_channel(const struct context *context, uint32_t channel)
{
    return context->lane_count == 1 ? context->lanes
                                    : &context->lanes[channel % context->lane_count];
}

static inline void lane_lock(struct lane *lane)
{
    biased_lock_acquire(&lane->lock);
}

/* Lets the threads that are waiting for it go first. */
static inline void lane_lock_politely(struct lane *lane)
{
    biased_lock_acquire_politely(&lane->lock);
}

/* For a sender: the lane is then one that this thread's next progress serves. */
static inline void lane_mark_used(const struct lane *lane)
{
    lanes_used_by_thread |= lane->bit;
}

/* Only if no other thread holds it, waits for it or keeps taking it. */
static inline bool lane_try_lock(struct lane *lane)
{
    return biased_lock_try_politely(&lane->lock);
}

static inline void lane_unlock(struct lane *lane)
{
    if (unlikely(lane->armed))
        lane_wake_if_needed(lane);
    biased_lock_release(&lane->lock);
}

static inline void lane_note_idle_pass(struct lane *lane)
{
    biased_lock_discount(&lane->lock);
}

/* The cheapest pair, for a thread that keeps taking the lock and makes no new work. */
static inline bool lane_lock_if_biased(struct lane *lane)
{
    return biased_lock_enter_as_owner(&lane->lock);
}

static inline void lane_unlock_biased(struct lane *lane)
{
    biased_lock_leave_as_owner(&lane->lock);
}

/* ---- Passes ---- */

static inline struct list *lane_queue(struct lane *lane, enum lane_queue queue)
{
    return &lane->queues[queue];
}

static inline bool lane_has(const struct lane *lane, enum lane_queue queue)
{
    return !list_empty(&lane->queues[queue]);
}

static inline bool lane_has_retries(const struct lane *lane)
{
    return lane_has(lane, QUEUE_RETRY) || lane_has(lane, QUEUE_UNROUTED);
}

static inline void lane_defer(struct lane *lane, enum deferred_work work)
{
    lane->own_deferred |= work;
}

/* The first is what other threads have asked for; it needs no lock. */
static inline unsigned lane_deferred_by_others(const struct lane *lane)
{
    return atomic_load_explicit(&lane->deferred, memory_order_relaxed);
}

static inline unsigned lane_deferred_here(const struct lane *lane)
{
    return lane->own_deferred;
}

/* Parcels sent within one pass are batched. It needs no lock. */
static inline uint64_t lane_pass(const struct lane *lane)
{
    return atomic_load_explicit(&lane->pass, memory_order_relaxed);
}

static inline void lane_begin_pass(struct lane *lane)
{
    atomic_store_explicit(&lane->pass, lane_pass(lane) + 1, memory_order_relaxed);
}

/* Grows with everything that gets done. It needs no lock. */
static inline uint64_t lane_progress_mark(const struct lane *lane)
{
    return atomic_load_explicit(&lane->progress, memory_order_acquire);
}

static inline void lane_count_progress(struct lane *lane)
{
    atomic_store_explicit(&lane->progress, lane_progress_mark(lane) + 1, memory_order_release);
}

/* For a change that a barrier, drain or disconnect may be waiting for, and that no
 * packet need follow. */
static inline void lane_tell_idle_waiters(struct lane *lane)
{
    if (atomic_load_explicit(&lane->context->idle_waiters, memory_order_relaxed) > 0)
        lane_defer(lane, DEFERRED_LOOK_AGAIN);
}

static inline void lane_leave_for_callback(struct lane *lane)
{
    lane_unlock(lane);
    inside_callback = true;
}

static inline void lane_return_from_callback(struct lane *lane)
{
    inside_callback = false;
    host_tell_waiters(lane->context->host);
    lane_lock(lane);
    lane_count_progress(lane);
}

/* Has the host push the lane soon, if no pass comes. False if it cannot. */
static inline bool lane_ask_for_pusher(struct lane *lane)
{
    struct host *host = lane->context->host;
    if (atomic_load_explicit(&lane->needs_pusher, memory_order_relaxed))
        return true;
    lane->needs_pusher = true;
    if (!host->push_soon || !host->push_soon(host))
        lane->needs_pusher = false;
    return lane->needs_pusher;
}

/* The first needs no lock. */
static inline bool lane_needs_pusher(const struct lane *lane)
{
    return lane->needs_pusher;
}

static inline void lane_dismiss_pusher(struct lane *lane)
{
    lane->needs_pusher = false;
}

/* ---- Sleep ---- */

static inline bool lane_is_armed(const struct lane *lane)
{
    return lane->armed;
}

/* For a caller who knows that nobody is asleep. */
static inline void lane_disarm(struct lane *lane)
{
    lane->armed = false;
}

/* Readable when an armed link has work, or -1. It needs no lock. */
static inline int lane_descriptor(const struct lane *lane, enum transport transport)
{
    return lane->descriptors[transport];
}

/* ---- What the lock guards ---- */

static inline struct endpoint *lane_endpoint(struct lane *lane, enum transport transport)
{
    return &lane->endpoints[transport];
}

static inline struct cache *lane_cache(struct lane *lane)
{
    return &lane->cache;
}

static inline struct timers *lane_timers(struct lane *lane)
{
    return &lane->timers;
}

/* Has the next pass read the clock, which most passes do not. */
static inline void lane_want_clock(struct lane *lane)
{
    lane->clock_is_stale = true;
}

static inline uint64_t lane_now(const struct lane *lane)
{
    return lane->context->host->now(lane->context->host);
}

static inline void lane_count(struct lane *lane, enum counter counter, uint64_t amount)
{
    lane->counters.of[counter] += amount;
}

static inline void lane_count_peak(struct lane *lane, enum counter counter, uint64_t level)
{
    lane->counters.of[counter] = max_u64(lane->counters.of[counter], level);
}

static inline void lane_discount(struct lane *lane, enum counter counter, uint64_t amount)
{
    lane->counters.of[counter] -= amount;
}

static inline void lane_count_transfer(struct lane *lane, bool begins)
{
    unsigned count = atomic_load_explicit(&lane->transfers, memory_order_relaxed);
    atomic_store_explicit(&lane->transfers, begins ? count + 1 : count - 1, memory_order_relaxed);
}

/* ---- Sizes and the trace ---- */

/* False if memory is short. */
bool lane_open_trace(struct lane *lane);
/* Only for a lane that is traced. `peer` may be NULL. */
void lane_trace(struct lane *lane, const struct peer *peer, struct trace_event *event);
void lane_count_size(struct lane *lane, uint64_t size);

/* It needs no lock. */
static inline bool lane_is_traced(const struct lane *lane)
{
    return lane->trace != NULL;
}

static inline struct trace *lane_events(struct lane *lane)
{
    return lane->trace;
}

/* The beginning of an event, or 0 if there is no trace. */
static inline uint64_t lane_trace_time(const struct lane *lane)
{
    return unlikely(lane->trace) ? lane_now(lane) : 0;
}

/* One test for both, so that the trace adds none to a send. */
static inline bool lane_counts_or_traces(const struct lane *lane, size_t size)
{
    return size >= lane->counted_from;
}

static inline uint64_t lane_parcels_of_class(const struct lane *lane, unsigned size_class)
{
    return lane->sizes[size_class];
}
