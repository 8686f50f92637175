/* A lane's life, and the pass that moves everything on it along. */
#include "engine/lane.h"

#include "base/clock.h"
#include "base/error.h"
#include "engine/completion.h"
#include "engine/handle.h"
#include "engine/stream.h"
#include "self/self.h"

#include <stdlib.h>

enum {
    EVENTS_PER_POLL = 16,
    STREAMS_PER_PASS = 64,
    PASSES_PER_CLOCK_READING = 64,
    PASSES_TO_FALL_QUIET = 2048,
    PASSES_PER_UNUSED_POLL = 4096,
};
/* A poll of the network can be a system call, which takes as long as several local round trips. So
 * while the local link is busy and the network is not, the network waits this
 * long between polls. */
#define FABRIC_PAUSE (2 * MICROSECOND)

_Thread_local bool inside_callback;

/* Registers the pool's first arena now, so that a low memory-lock limit is reported at start. */
static int prime_pool(struct lane *lane, struct endpoint *endpoint, parcel_error *error)
{
    void *block = pool_take(lane->cache.pool, 1);
    if (!block)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status = endpoint_add_arena(endpoint, block);
    pool_give(lane->cache.pool, block);
    return status < 0 ? fail(error, status, "%s", endpoint->link->trouble.text) : 0;
}

int lane_add_link(struct lane *lane, int transport, struct link *link, parcel_error *error)
{
    endpoint_init(&lane->endpoints[transport], lane, link);
    lane->descriptors[transport] = link->descriptor;
    return prime_pool(lane, &lane->endpoints[transport], error);
}

int lane_open(struct lane *lane, struct engine *engine, parcel_error *error)
{
    const struct options *options = &engine->options;
    struct budget half_for_sends = {options->send_budget / 2 / options->lanes, 0,
                                    &engine->oversize_sending};
    *lane = (struct lane){
        .engine = engine,
        .pass = 1,
        .descriptors = {-1, -1},
        .send_budgets = {half_for_sends, half_for_sends},
        .receive_budget = {options->receive_budget / 2 / options->lanes, 0,
                           &engine->oversize_receiving},
        .window_growth = options->receive_budget / 4 / options->lanes,
    };
    struct list *lists[] = {&lane->to_receive,  &lane->to_transmit, &lane->completions,
                            &lane->eventful,    &lane->to_retry,    &lane->want_room,
                            &lane->want_memory, &lane->unrouted,    &lane->watched,
                            &lane->streams,     &lane->kept};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    biased_lock_allow(&lane->lock);
    cache_init(&lane->cache, engine->pool, (unsigned)options->lanes);
    for (int transport = 0; transport < TRANSPORTS; transport++)
        endpoint_init(&lane->endpoints[transport], lane,
                      transport == TRANSPORT_SELF ? self_link_open() : NULL);
    return lane->endpoints[TRANSPORT_SELF].link ? 0 : fail_plainly(error, PARCEL_ENOMEM);
}

static void announce_peers(struct lane *lane)
{
    lane_leave_for_callback(lane);
    while (peers_announce_one(lane->engine))
        continue;
    lane_return_from_callback(lane);
}

void lane_shut(struct lane *lane)
{
    lane_lock(lane);
    lane->armed = false;
    inbox_forget_unrouted(lane);
    streams_tear_down_lost(lane);
    for (int transport = 0; transport < TRANSPORTS; transport++)
        endpoint_close(&lane->endpoints[transport]);
    while (!list_empty(&lane->completions) || !list_empty(&lane->eventful)) {
        completions_run(lane);
        events_announce(lane);
    }
    announce_peers(lane);
    lane_unlock(lane);
}

void lane_destroy(struct lane *lane)
{
    handles_orphan(lane);
    assert(list_empty(&lane->streams));
    for (int transport = 0; transport < TRANSPORTS; transport++)
        endpoint_destroy(&lane->endpoints[transport]);
    cache_empty(&lane->cache);
    ids_destroy(&lane->sends);
    calls_destroy(&lane->calls);
    free(lane->routes);
}

void lanes_defer(struct engine *engine, enum deferred_work work)
{
    for (unsigned index = 0; index < engine->lane_count; index++)
        atomic_fetch_or(&engine->lanes[index].deferred, work);
    engine->host->wake(engine->host);
}

static void do_deferred(struct lane *lane)
{
    unsigned deferred = lane->own_deferred |
                        (atomic_load(&lane->deferred) ? atomic_exchange(&lane->deferred, 0) : 0);
    lane->own_deferred = 0;
    if (deferred & DEFERRED_OFFER_ROOM)
        backlog_offer_room(lane);
    if (deferred & DEFERRED_OFFER_MEMORY)
        receiver_offer_memory(lane);
    if (deferred & DEFERRED_REVIEW_PEERS) {
        streams_tear_down_lost(lane);
        announce_peers(lane);
    }
    lane_count_progress(lane);
}

/* A packet that comes alone is in a conversation, where every instruction before its handler adds
 * to the latency. Deferred work comes first, so that a guest is announced before its first parcel.
 */
__attribute__((noinline, flatten)) static void take_lone_packet(struct endpoint *endpoint,
                                                                struct link_packet *packet)
{
    struct lane *lane = endpoint->lane;
    struct stream *stream = inbox_take(endpoint, packet);
    if (likely(stream && list_empty(&lane->to_receive) && receiver_is_idle(stream) &&
               !atomic_load_explicit(&lane->deferred, memory_order_relaxed)))
        receiver_run_with(stream, packet);
    else if (stream)
        inbox_queue(stream, packet);
}

__attribute__((noinline)) static void take_events(struct endpoint *endpoint,
                                                  const struct link_event *events, int count)
{
    for (const struct link_event *event = events; event < events + count; event++) {
        struct stream *stream = event->packet ? inbox_take(endpoint, event->packet) : NULL;
        if (stream)
            inbox_queue(stream, event->packet);
        else if (event->op)
            endpoint_end(endpoint, container_of(event->op, struct posted, op), event->status);
    }
}

/* Returns whether the link had anything. */
__attribute__((always_inline)) static inline bool poll_endpoint(struct endpoint *endpoint,
                                                                bool may_run_handlers)
{
    struct link_event events[EVENTS_PER_POLL];
    int count = endpoint->link->methods->poll(endpoint->link, events, EVENTS_PER_POLL);
    if (count == 0)
        return false;
    lane_count_progress(endpoint->lane);
    if (may_run_handlers && count == 1 && events->packet)
        take_lone_packet(endpoint, events->packet);
    else
        take_events(endpoint, events, count);
    return true;
}

static bool is_fabric_due(const struct lane *lane, bool pauses)
{
    struct engine *engine = lane->engine;
    if (lane->clock_is_stale)
        return true;
    /* Even a fabric that no peer uses must turn strangers away, or it would keep us awake. */
    if (!atomic_load_explicit(&engine->peers.need_fabric, memory_order_relaxed))
        return lane->pass % PASSES_PER_UNUSED_POLL == 0;
    return !pauses || engine->host->now(engine->host) >= lane->fabric_due_at;
}

static void poll_fabric_beside_local(struct lane *lane)
{
    struct engine *engine = lane->engine;
    bool pauses = lane->pass < lane->local_busy_until;
    if (!is_fabric_due(lane, pauses))
        return;
    bool had_any = poll_endpoint(&lane->endpoints[TRANSPORT_FABRIC], false);
    lane->fabric_due_at = pauses && !had_any ? engine->host->now(engine->host) + FABRIC_PAUSE : 0;
}

static inline void poll_endpoints(struct lane *lane, bool may_run_handlers)
{
    if (!lane->endpoints[TRANSPORT_LOCAL].link) {
        poll_endpoint(&lane->endpoints[TRANSPORT_FABRIC], may_run_handlers);
    } else {
        if (lane->endpoints[TRANSPORT_FABRIC].link)
            poll_fabric_beside_local(lane);
        if (poll_endpoint(&lane->endpoints[TRANSPORT_LOCAL], may_run_handlers))
            lane->local_busy_until = lane->pass + PASSES_TO_FALL_QUIET;
    }
    if (unlikely(!lane->endpoints[TRANSPORT_SELF].link->has_nothing))
        poll_endpoint(&lane->endpoints[TRANSPORT_SELF], false);
}

void lane_poll(struct lane *lane)
{
    poll_endpoints(lane, false);
}

static void retry(struct lane *lane)
{
    while (!list_empty(&lane->to_retry)) {
        struct stream *stream = container_of(list_pop(&lane->to_retry), struct stream, in_retry);
        stream_schedule_receive(stream);
        stream_schedule_transmit(stream);
    }
    inbox_route_again(lane);
}

static void tick_if_due(struct lane *lane)
{
    lane->clock_is_stale = false;
    uint64_t now = lane->engine->host->now(lane->engine->host);
    calls_expire(lane, now);
    if (now < lane->next_tick)
        return;
    lane->next_tick = now + WATCHDOG_TICK;
    list_each (node, &lane->watched)
        watchdog_tick(container_of(node, struct stream, watchdog.in_lane));
}

static void transmit(struct lane *lane)
{
    while (!list_empty(&lane->to_transmit)) {
        struct stream *stream =
            container_of(list_pop(&lane->to_transmit), struct stream, in_transmit);
        if (!peer_lives(stream->peer))
            continue;
        reader_pump(stream);
        outbox_pump(stream);
    }
}

void lane_push(struct lane *lane)
{
    list_each (node, &lane->to_retry)
        stream_schedule_transmit(container_of(node, struct stream, in_retry));
    transmit(lane);
}

static bool has_retries(const struct lane *lane)
{
    return !list_empty(&lane->to_retry) || !list_empty(&lane->unrouted);
}

bool lane_progress(struct lane *lane)
{
    uint64_t before = lane_progress_mark(lane);
    lane->pass++;
    /* Batched parcels go first, or they would wait for this pass's handlers. */
    if (!list_empty(&lane->to_transmit))
        transmit(lane);
    poll_endpoints(lane, true);
    if (unlikely(has_retries(lane)))
        retry(lane);
    /* Before the handlers, so that a guest is announced before its first parcel. */
    if (unlikely(atomic_load_explicit(&lane->deferred, memory_order_relaxed)))
        do_deferred(lane);
    for (int i = 0; i < STREAMS_PER_PASS && !list_empty(&lane->to_receive); i++)
        receiver_run(container_of(list_pop(&lane->to_receive), struct stream, in_receive));
    if (unlikely(lane->pass % PASSES_PER_CLOCK_READING == 0 || lane->clock_is_stale ||
                 lane->calls.deadlines.count > 0))
        tick_if_due(lane);
    if (!list_empty(&lane->completions))
        completions_run(lane);
    if (unlikely(lane->own_deferred))
        do_deferred(lane);
    if (unlikely(!list_empty(&lane->eventful)))
        events_announce(lane);
    if (!list_empty(&lane->to_transmit))
        transmit(lane);
    return lane_progress_mark(lane) != before;
}

static bool has_work(struct lane *lane)
{
    return !list_empty(&lane->to_receive) || !list_empty(&lane->to_transmit) ||
           !list_empty(&lane->completions) || !list_empty(&lane->eventful) ||
           !lane->endpoints[TRANSPORT_SELF].link->has_nothing || lane->own_deferred ||
           atomic_load(&lane->deferred);
}

void lane_allow_lingering(struct lane *lane)
{
    struct link *local = lane->endpoints[TRANSPORT_LOCAL].link;
    if (local && lane->pass < lane->local_busy_until)
        local->may_linger =
            !has_work(lane) &&
            (lane->fabric_due_at != 0 ||
             !atomic_load_explicit(&lane->engine->peers.need_fabric, memory_order_relaxed));
}

bool lane_arm(struct lane *lane, struct rest *rest)
{
    assert(biased_lock_seems_held(&lane->lock));
    if (has_work(lane))
        return false;
    lane->clock_is_stale = true;
    for (struct endpoint *endpoint = lane->endpoints; endpoint < lane->endpoints + TRANSPORTS;
         endpoint++) {
        if (endpoint->link && !endpoint->link->methods->arm(endpoint->link))
            return false;
        rest->needs_naps |= endpoint->link && endpoint->link->needs_naps;
    }
    rest->needs_naps |= has_retries(lane);
    lane->armed = true;
    lane->armed_for_retries = has_retries(lane);
    lane->armed_for_tick = !list_empty(&lane->watched);
    if (lane->armed_for_tick)
        rest->until = min_u64(rest->until, lane->next_tick);
    lane->armed_until = timers_next_due(&lane->calls.deadlines);
    rest->until = min_u64(rest->until, lane->armed_until);
    return true;
}

void lane_wake_if_needed(struct lane *lane)
{
    const struct link *local = lane->endpoints[TRANSPORT_LOCAL].link;
    bool unforeseen = (local && local->is_disarmed) ||
                      (has_retries(lane) && !lane->armed_for_retries) ||
                      (!list_empty(&lane->watched) && !lane->armed_for_tick) ||
                      timers_next_due(&lane->calls.deadlines) < lane->armed_until;
    if (!unforeseen && !has_work(lane))
        return;
    lane->armed = false;
    lane->engine->host->wake(lane->engine->host);
}
