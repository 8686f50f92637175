/* A lane's life, its trace, and how it sleeps and wakes. */
#include "base/error.h"
#include "core/receive.h"
#include "self/self.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

_Thread_local bool inside_callback;
_Thread_local uint64_t lanes_used_by_thread;

static void attach(struct lane *lane, enum transport transport, struct link *link)
{
    assert(link->traits.read_ahead > 0);
    if (link->traits.largest_batched == 0)
        link->traits.largest_batched = link->traits.batch_size / 2;
    lane->endpoints[transport].link = link;
    link->counters = &lane->counters;
    link->cache = &lane->cache;
    link->lane = lane;
    link->greet = route_greet;
}

static bool open_trace(struct lane *lane)
{
    const struct options *options = &lane->context->options;
    size_t capacity = options->trace_size / options->lanes / sizeof(struct trace_event);
    lane->short_limit = options->trace[0] ? 0 : WIRE_MIN_MAX_PARCEL;
    if (options->trace[0] == '\0')
        return true;
    if ((lane->trace = malloc(sizeof *lane->trace + capacity * sizeof(struct trace_event))) != NULL)
        *lane->trace = (struct trace){.capacity = capacity};
    return lane->trace != NULL;
}

static void leave_lock(struct lane *lane)
{
    lane_unlock(lane);
}

static void take_lock(struct lane *lane)
{
    lane_lock(lane);
}

bool lane_open(struct lane *lane, struct context *context)
{
    *lane = (struct lane){.context = context,
                          .host = context->host,
                          .pass = 1,
                          .bit = UINT64_C(1) << (lane - context->lanes),
                          .last_due = &lane->first_due,
                          .receive_budget.pool = &context->receive_budget};
    struct list *lists[] = {&lane->streams,     &lane->to_transmit, &lane->to_receive,
                            &lane->to_announce, &lane->to_retry,    &lane->delayed,
                            &lane->to_push,     &lane->watched,     &lane->want_room,
                            &lane->want_memory, &lane->paused,      &lane->grown,
                            &lane->unrouted,    &lane->kept,        &lane->borrowing,
                            &lane->withdrawals, &lane->to_register};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    for (enum account account = 0; account < ACCOUNTS; account++)
        lane->send_budgets[account].pool = &context->send_budgets[account];
    for (enum transport transport = 0; transport < TRANSPORT_SELF; transport++)
        lane->descriptors[transport] = -1;
    if (context->options.membarrier)
        biased_lock_allow(&lane->lock);
    cache_init(&lane->cache, context->pool, (unsigned)context->options.lanes);
    for (enum transport transport = 0; transport < TRANSPORTS; transport++) {
        struct endpoint *endpoint = &lane->endpoints[transport];
        endpoint->cache = &lane->cache;
        endpoint->log = &context->log;
        bool has_only_guests =
            transport == TRANSPORT_FABRIC ? context->ranks == 1 : transport < NETWORK_TRANSPORTS;
        endpoint->lasting_access = has_only_guests ? 0 : LINK_FOR_RANKS;
        endpoint->leave_lock = leave_lock;
        endpoint->take_lock = take_lock;
        list_init(&endpoint->posted);
        list_init(&endpoint->mr_cache.by_use);
    }
    if ((lane->first_link = self_link_open()) != NULL)
        attach(lane, TRANSPORT_SELF, lane->first_link);
    return lane->first_link && open_trace(lane);
}

/* The pool's first arena is registered now, so that a low memory-lock limit shows at start. */
int lane_add_link(struct lane *lane, enum transport transport, struct link *link,
                  parcel_error *error)
{
    attach(lane, transport, link);
    if (transport == TRANSPORT_LOCAL || lane->first_link == lane->endpoints[TRANSPORT_SELF].link)
        lane->first_link = link;
    if (link->traits.mrs_lock_pages)
        lane->endpoints[transport].mr_cache.most_bytes = lane->context->mr_cache_size;
    lane->work |= WORK_POLL_NETWORKS;
    lane->descriptors[transport] = link->descriptor;
    void *block = pool_take(lane->cache.pool, 1);
    if (!block)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status = endpoint_add_arena(&lane->endpoints[transport], block);
    pool_give(lane->cache.pool, block);
    return status < 0 ? fail(error, status, "%s", link->trouble.text) : 0;
}

/* A kept parcel holds its stream until now. */
void lane_destroy(struct lane *lane)
{
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        endpoint_close(&lane->endpoints[transport]);
    parcels_orphan(lane);
    assert(list_empty(&lane->streams));
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        endpoint_destroy(&lane->endpoints[transport]);
    cache_empty(&lane->cache);
    ids_destroy(&lane->calls);
    timers_destroy(&lane->timers);
    free(lane->routes);
    free(lane->trace);
}

void lane_trace(struct lane *lane, const struct peer *peer, struct trace_event *event)
{
    static _Thread_local int32_t thread;
    if (thread == 0)
        thread = (int32_t)syscall(SYS_gettid);
    event->ended = lane_now(lane);
    event->thread = thread;
    event->peer = peer ? peer->id : PARCEL_NO_PEER;
    event->our_slot = peer ? peer->our_slot : 0;
    lane->trace->events[lane->trace->count++ % lane->trace->capacity] = *event;
}

bool lane_set_push_timer(struct lane *lane, uint64_t delay)
{
    struct host *host = lane->host;
    uint64_t now = lane_now(lane);
    bool is_set =
        host->push_after && host->push_after(host, (unsigned)(lane - lane->context->lanes), delay);
    lane->push_delay = is_set ? delay : 0;
    lane->push_at = now + delay;
    return is_set;
}

bool lanes_write_names(const struct context *context, enum transport transport,
                       enum wire_field field, struct bytes *record)
{
    struct wire_name names[MAX_LANES];
    for (unsigned index = 0; index < context->lane_count; index++) {
        const struct link *link = context->lanes[index].endpoints[transport].link;
        if (!link)
            return true;
        names[index] = (struct wire_name){link->name, link->name_size};
    }
    return wire_append_names(record, field, names, context->lane_count);
}

bool lanes_write_address(const struct context *context, struct bytes *record)
{
    return bytes_append(record, &context->address, sizeof context->address) &&
           lanes_write_names(context, TRANSPORT_FABRIC, WIRE_FIELD_FABRIC_NAMES, record) &&
           lanes_write_names(context, TRANSPORT_LOCAL, WIRE_FIELD_LOCAL_NAMES, record);
}

void lanes_serve_trial(struct context *context, uint64_t end)
{
    context->trial_ends_at = end;
    if (context->host->push_after)
        context->host->push_after(context->host, 0, LANE_PUSH_DELAY);
}

void lanes_defer(struct context *context, enum lane_work work)
{
    for (unsigned index = 0; index < context->lane_count; index++)
        atomic_fetch_or(&context->lanes[index].deferred, work);
    context->host->wake(context->host);
}

uint64_t lanes_take_polled(struct context *context)
{
    uint64_t polled = 0;
    for (unsigned index = 0; index < context->lane_count; index++)
        polled |= (uint64_t) !(context->lanes[index].deferred & WORK_LOOK_AGAIN) << index;
    lanes_defer(context, WORK_LOOK_AGAIN);
    return polled;
}

/* ---- Sleep ---- */

static bool has_work(struct lane *lane)
{
    return lane->work & WORK_AT_ONCE || atomic_load(&lane->deferred);
}

static bool has_retries(const struct lane *lane)
{
    return lane->work & (WORK_RETRY | WORK_ROUTE);
}

static bool arm(struct lane *lane, struct rest *rest)
{
    if (has_work(lane))
        return false;
    lane->work |= WORK_READ_CLOCK | WORK_POLL_NETWORKS;
    lane->fabric_due_at = 0;
    for (enum transport transport = 0; transport < TRANSPORTS; transport++) {
        struct link *link = lane->endpoints[transport].link;
        if (link && !link->methods->arm(link))
            return false;
        rest->needs_naps |= link && link->needs_naps;
    }
    lane->armed = true;
    lane->armed_for_retries = has_retries(lane);
    rest->needs_naps |= lane->armed_for_retries;
    lane->armed_for_tick = !list_empty(&lane->watched);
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
    bool unforeseen = (has_retries(lane) && !lane->armed_for_retries) ||
                      (!list_empty(&lane->watched) && !lane->armed_for_tick) ||
                      timers_next_due(&lane->timers) < lane->armed_until;
    for (enum transport transport = 0; transport < TRANSPORT_SELF; transport++)
        unforeseen |=
            lane->endpoints[transport].link && lane->endpoints[transport].link->is_disarmed;
    if (!unforeseen && !has_work(lane))
        return;
    lane->armed = false;
    lane->host->wake(lane->host);
}
