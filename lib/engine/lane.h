/* A lane: links, streams, a pool cache and a share of the budgets, under one lock.
 * Unless it says otherwise, every function in the engine that touches a lane needs that lock. */
#pragma once

#include "base/biased_lock.h"
#include "base/ids.h"
#include "engine/backlog.h"
#include "engine/calls.h"
#include "engine/endpoint.h"
#include "engine/engine.h"
#include "memory/budget.h"
#include "memory/cache.h"

/* Work for the next pass, which any thread can ask for without the lane's lock. */
enum deferred_work {
    DEFERRED_REVIEW_PEERS = 1 << 0, /* a peer has come or gone */
    DEFERRED_OFFER_ROOM = 1 << 1,   /* send budget has been freed */
    DEFERRED_OFFER_MEMORY = 1 << 2, /* receive budget has been freed */
    DEFERRED_LOOK_AGAIN =
        1 << 3, /* nothing but a pass, after which waiters test their conditions */
};

struct lane {
    _Alignas(CACHE_LINE) struct biased_lock lock;
    bool armed; /* a thread may be asleep, trusting the lane to wake it */
    bool armed_for_tick, armed_for_retries; /* what it will wake for by itself */
    bool clock_is_stale;
    uint64_t armed_until;
    unsigned own_deferred; /* asked for under the lock */
    atomic_uint deferred;
    uint64_t pass;             /* counts passes; parcels sent within one are batched */
    _Atomic uint64_t progress; /* grows with everything that gets done; readable with no lock */
    atomic_uint transfers;     /* sends and reads under way; readable with no lock */
    struct engine *engine;
    struct route **routes; /* by peer slot; NULL until contacted */
    size_t route_count;

    /* What the next pass has to do. */
    struct list to_receive, to_transmit, completions, eventful;
    /* Streams that are waiting: for a link or the heap, for send budget, and for receive budget. */
    struct list to_retry, want_room, want_memory;
    struct list unrouted; /* packets whose stream there was no memory for */
    struct list watched;  /* streams that watchdog.c looks at every tick */
    uint64_t next_tick;

    struct endpoint endpoints[TRANSPORTS];
    atomic_int descriptors[TRANSPORT_SELF]; /* the links', or -1; readable with no lock */
    uint64_t local_busy_until;              /* a pass */
    uint64_t fabric_due_at;                 /* while the local link is busy */
    struct cache cache;
    struct ids sends;
    struct calls calls;
    struct budget send_budgets[ACCOUNTS], receive_budget;
    size_t window_growth; /* receive budget left for widening windows */
    struct list streams;
    struct list kept; /* receives that the user has handles to */
    /* Held: a peer whose end, with parcels unhandled, no flush has reported. */
    struct peer *unflushed;
    struct counters counters;
};

/* When an armed lane next needs a pass, even if no descriptor says so. */
struct rest {
    uint64_t until;
    bool needs_naps; /* it is waiting for something that raises no signal */
};

/* Needs lane_shut and lane_destroy, even if it fails. These three take no lock. */
int lane_open(struct lane *lane, struct engine *engine, parcel_error *error);
/* Ends all the lane's work, once no peer lives. */
void lane_shut(struct lane *lane);
void lane_destroy(struct lane *lane);

/* Gives the lane its fabric or local link, which it owns even if this fails. */
int lane_add_link(struct lane *lane, int transport, struct link *link, parcel_error *error);

/* One pass: polls the links, runs callbacks, and sends what is due. It leaves the lock while user
 * code runs. Returns whether anything got done. */
bool lane_progress(struct lane *lane);
/* For a caller that will spin on this lane alone if the next pass finds nothing. */
void lane_allow_lingering(struct lane *lane);
/* Takes in what the links have, and runs no callback. */
void lane_poll(struct lane *lane);
/* The sending part of a pass alone. */
void lane_push(struct lane *lane);
/* Returns false if the lane needs a pass first. Otherwise it tightens `rest`, and promises to call
 * the host's `wake` when new work comes that no link's descriptor would show. */
bool lane_arm(struct lane *lane, struct rest *rest);

/* Takes no lock. */
void lanes_defer(struct engine *engine, enum deferred_work work);
void lane_wake_if_needed(struct lane *lane);

/* Whether this thread is inside one of the user's callbacks, for any port. */
extern _Thread_local bool inside_callback __attribute__((tls_model("initial-exec")));

static inline struct lane *lane_of_channel(const struct engine *engine, uint32_t channel)
{
    return engine->lane_count == 1 ? engine->lanes : &engine->lanes[channel % engine->lane_count];
}

static inline void lane_lock(struct lane *lane)
{
    biased_lock_acquire(&lane->lock);
}

static inline void lane_unlock(struct lane *lane)
{
    if (unlikely(lane->armed))
        lane_wake_if_needed(lane);
    biased_lock_release(&lane->lock);
}

static inline uint64_t lane_progress_mark(const struct lane *lane)
{
    return atomic_load_explicit(&lane->progress, memory_order_acquire);
}

static inline void lane_count_progress(struct lane *lane)
{
    atomic_store_explicit(&lane->progress, lane_progress_mark(lane) + 1, memory_order_release);
}

/* For a change that a barrier, drain or parting may be waiting for, and that no
 * packet need follow. */
static inline void lane_nudge_collectives(struct lane *lane)
{
    if (atomic_load_explicit(&lane->engine->gatherings, memory_order_relaxed) > 0)
        lane->own_deferred |= DEFERRED_LOOK_AGAIN;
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
    lane_lock(lane);
    lane_count_progress(lane);
}

static inline void lane_count(struct lane *lane, enum counter counter, uint64_t amount)
{
    lane->counters.of[counter] += amount;
}

static inline void lane_discount(struct lane *lane, enum counter counter, uint64_t amount)
{
    lane->counters.of[counter] -= amount;
}
