/* A lane's life, its deferred work and its clock, and how it sleeps and wakes. */
#include "lane/lane.h"

#include "base/error.h"
#include "self/self.h"

#include <stdlib.h>

enum { PASSES_PER_CLOCK_READING = 64 };

_Thread_local bool inside_callback;
_Thread_local uint64_t lanes_used_by_thread;

static void attach(struct lane *lane, enum transport transport, struct link *link)
{
    assert(link->traits.read_ahead > 0);
    lane->endpoints[transport].link = link;
    link->counters = &lane->counters;
}

bool lane_open(struct lane *lane, struct context *context)
{
    *lane = (struct lane){.context = context,
                          .bit = UINT64_C(1) << (lane - context->lanes),
                          .pass = 1,
                          .descriptors = {-1, -1}};
    for (int queue = 0; queue < LANE_QUEUES; queue++)
        list_init(&lane->queues[queue]);
    biased_lock_allow(&lane->lock);
    cache_init(&lane->cache, context->pool, (unsigned)context->options.lanes);
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        endpoint_init(&lane->endpoints[transport], &lane->cache, &context->log,
                      transport != TRANSPORT_FABRIC || context->ranks > 1);
    struct link *self = self_link_open();
    if (self)
        attach(lane, TRANSPORT_SELF, self);
    return self != NULL && lane_open_trace(lane);
}

void *lane_allocate_part(size_t size)
{
    return aligned_alloc(CACHE_LINE, round_up(size, CACHE_LINE));
}

/* The pool's first arena is registered now, so that a low memory-lock limit shows at start. */
int lane_add_link(struct lane *lane, enum transport transport, struct link *link,
                  parcel_error *error)
{
    attach(lane, transport, link);
    lane->descriptors[transport] = link->descriptor;
    void *block = pool_take(lane->cache.pool, 1);
    if (!block)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status = endpoint_add_arena(&lane->endpoints[transport], block);
    pool_give(lane->cache.pool, block);
    return status < 0 ? fail(error, status, "%s", link->trouble.text) : 0;
}

void lane_close_links(struct lane *lane)
{
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        endpoint_close(&lane->endpoints[transport]);
}

void lane_destroy(struct lane *lane)
{
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        endpoint_destroy(&lane->endpoints[transport]);
    cache_empty(&lane->cache);
    timers_destroy(&lane->timers);
    free(lane->trace);
}

void lane_add_counters(struct lane *lane, struct counters *total, uint64_t *cached_bytes)
{
    uint64_t peak =
        max_u64(total->of[READS_IN_FLIGHT_PEAK], lane->counters.of[READS_IN_FLIGHT_PEAK]);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        total->of[counter] += lane->counters.of[counter];
    total->of[READS_IN_FLIGHT_PEAK] = peak;
    total->of[POOL_MISSES] += lane->cache.misses;
    *cached_bytes += lane->cache.bytes;
}

/* ---- Deferred work and the clock ---- */

void lanes_defer(struct context *context, enum deferred_work work)
{
    for (unsigned index = 0; index < context->lane_count; index++)
        atomic_fetch_or(&context->lanes[index].deferred, work);
    context->host->wake(context->host);
}

unsigned lane_take_deferred(struct lane *lane)
{
    unsigned work = lane->own_deferred |
                    (atomic_load(&lane->deferred) ? atomic_exchange(&lane->deferred, 0) : 0);
    lane->own_deferred = 0;
    return work;
}

uint64_t lanes_take_polled(struct context *context)
{
    uint64_t polled = 0;
    for (unsigned index = 0; index < context->lane_count; index++)
        polled |= (uint64_t) !(context->lanes[index].deferred & DEFERRED_LOOK_AGAIN) << index;
    lanes_defer(context, DEFERRED_LOOK_AGAIN);
    return polled;
}

bool lane_seems_held(struct lane *lane)
{
    return biased_lock_seems_held(&lane->lock);
}

bool lane_reads_clock(struct lane *lane, uint64_t *now, bool *is_tick)
{
    if (likely(lane_pass(lane) % PASSES_PER_CLOCK_READING != 0 && !lane->clock_is_stale &&
               lane->timers.count == 0))
        return false;
    lane->clock_is_stale = false;
    *now = lane_now(lane);
    *is_tick = *now >= lane->next_tick;
    if (*is_tick)
        lane->next_tick = *now + LANE_TICK;
    return true;
}

/* ---- Sleep ---- */

bool lane_has_work(struct lane *lane)
{
    return lane_has(lane, QUEUE_RECEIVE) || lane_has(lane, QUEUE_TRANSMIT) ||
           lane_has(lane, QUEUE_COMPLETIONS) || lane_has(lane, QUEUE_EVENTS) ||
           lane_has(lane, QUEUE_BORROWED) || lane_has(lane, QUEUE_DELAYED) ||
           !lane->endpoints[TRANSPORT_SELF].link->has_nothing || lane->own_deferred ||
           atomic_load(&lane->deferred);
}

/* A large transfer raises no event until it ends, and waking for each part would slow its sender.
 * A peer may take longer to wake than we spin, and two such would then sleep at every parcel. */
bool lane_expects_traffic(struct lane *lane, bool counts_woken_peers)
{
    struct link *local = lane->endpoints[TRANSPORT_LOCAL].link;
    return atomic_load_explicit(&lane->transfers, memory_order_relaxed) > 0 ||
           (local && counts_woken_peers &&
            atomic_load_explicit(&local->has_woken_a_peer, memory_order_relaxed));
}

static bool arm(struct lane *lane, struct rest *rest)
{
    if (lane_has_work(lane))
        return false;
    lane->clock_is_stale = true;
    for (enum transport transport = 0; transport < TRANSPORTS; transport++) {
        struct link *link = lane->endpoints[transport].link;
        if (link && !link->methods->arm(link))
            return false;
        rest->needs_naps |= link && link->needs_naps;
    }
    lane->armed = true;
    lane->armed_for_retries = lane_has_retries(lane);
    rest->needs_naps |= lane->armed_for_retries;
    lane->armed_for_tick = lane_has(lane, QUEUE_WATCHED);
    if (lane->armed_for_tick)
        rest->until = min_u64(rest->until, lane->next_tick);
    lane->armed_until = timers_next_due(&lane->timers);
    rest->until = min_u64(rest->until, lane->armed_until);
    return true;
}

bool lane_arm(struct lane *lane, struct rest *rest)
{
    lane_lock(lane);
    bool is_armed = arm(lane, rest);
    biased_lock_release(&lane->lock);
    return is_armed;
}

void lane_wake_if_needed(struct lane *lane)
{
    const struct link *local = lane->endpoints[TRANSPORT_LOCAL].link;
    const struct link *fabric = lane->endpoints[TRANSPORT_FABRIC].link;
    bool unforeseen = (local && local->is_disarmed) || (fabric && fabric->is_disarmed) ||
                      (lane_has_retries(lane) && !lane->armed_for_retries) ||
                      (lane_has(lane, QUEUE_WATCHED) && !lane->armed_for_tick) ||
                      timers_next_due(&lane->timers) < lane->armed_until;
    if (!unforeseen && !lane_has_work(lane))
        return;
    lane->armed = false;
    lane->context->host->wake(lane->context->host);
}
