/* The watcher thread. It keeps the member's copy of the wiring, starts connections, and
 * tells the store what it has seen. It runs no callback, so it works while the application
 * computes. */
#include "base/text.h"
#include "base/thread.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <string.h>

/* Only the store can wake this thread, so it must look for lost peers and for drained routes. */
#define LONGEST_WAIT SECOND
#define WAIT_TO_DRAIN (20 * MILLISECOND)
/* Queues that no route leads to may be many, and wait for time alone. */
#define TIME_STEP (250 * MILLISECOND)

struct batch {
    parcel_flow *flow;
    bool is_locked, is_rewired, touches_routes, touches_ends; /* all of them, that is */
};

static void index_route(parcel_flow *flow, const char *name, const char *value, bool is_bound)
{
    struct route_record route;
    if (!parse_route(value, &route))
        return;
    routing_note_route(flow, name, route.output);
    if (!is_bound)
        inputs_wake(flow, name_key(route.output));
    inputs_note_wiring(flow, route.target, true);
    table_each (join, &flow->table, "joins/%s/", route.target)
        inputs_note_wiring(flow, join.name, true);
    table_put(&flow->table, is_bound ? "" : NULL, "from/%s/%s", route.output, name);
    table_put(&flow->table, is_bound ? route.output : NULL, "to/%s/%s", route.target, name);
}

/* Notes what a change bears on, before the table has it. */
static void note_change(struct batch *batch, const char *key, const char *value)
{
    parcel_flow *flow = batch->flow;
    char kind[NAME_SIZE] = "";
    char first[ID_SIZE] = "";
    char second[ID_SIZE] = "";
    sscanf(key, "%63[^/]/%87[^/]/%87[^/]", kind, first, second);
    if (text_is_word(kind, "routes")) {
        index_route(flow, first, table_get(&flow->table, "%s", key), false);
        index_route(flow, first, value, true);
        batch->is_rewired = true;
    } else if (text_is_word(kind, "joins")) {
        table_put(&flow->table, value, "groups/%s/%s", second, first);
        routing_note_target(flow, first);
        inputs_note_wiring(flow, second, value != NULL);
        batch->is_rewired |= !value;
    } else if (text_is_word(kind, "names")) {
        routing_note_target(flow, first);
        table_each (group, &flow->table, "groups/%s/", first)
            routing_note_target(flow, group.name);
    } else if (text_is_word(kind, "outputs")) {
        inputs_wake(flow, name_key(first));
    } else if (text_is_word(kind, "former")) {
        flow->litter++;
        batch->is_rewired = true;
    } else if (text_is_word(kind, "facts") ? parse_number(second) == FACT_SILENT
                                           : !value && strstr("seen members", kind)) {
        flow->litter += flow->table.count;
        batch->touches_routes = batch->touches_ends = true;
    }
    batch->touches_routes |= strstr("paused epochs abort", kind) != NULL;
    batch->touches_ends |= text_is_word(kind, "tick");
}

/* The lock is held from a batch's first change to its last, so no item sees half of a snapshot. */
static void take_change(const char *key, const void *value, size_t size, void *arg)
{
    struct batch *batch = arg;
    parcel_flow *flow = batch->flow;
    (void)size;
    if (!batch->is_locked)
        flow_lock(flow);
    batch->is_locked = true;
    key += strlen("flow//") + strlen(flow->name);
    note_change(batch, key, value);
    table_put(&flow->table, value, "%s", key);
}

static void apply_table(parcel_flow *flow)
{
    const char *reason = table_get(&flow->table, "abort");
    if (reason)
        flow_fail(flow, PARCEL_EABORTED, reason);
    list_each (struct set, set, &flow->sets, in_flow)
        set->epoch = (uint16_t)table_number(&flow->table, "epochs/%s", set->name);
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        items_drop_waiting(queue);
    routing_note_all(flow);
    routing_update(flow);
    senders_collect(flow);
}

/* Returns 1 if there were any. */
static int take_changes(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    struct batch batch = {.flow = flow};
    uint64_t due = deadline_after(timeout_ms);
    int status = parcel_store_changes(flow->store, take_change, &batch, timeout_ms, error);
    if (batch.is_locked)
        flow->unanswered = 0;
    else
        flow_lock(flow);
    /* Not the time now, since the process may have been stopped. */
    bool has_aged = status == PARCEL_ETIMEDOUT && due / TIME_STEP != flow->table_time / TIME_STEP;
    if (status == PARCEL_ETIMEDOUT)
        flow->table_time = due;
    if (flow->table.is_short_of_memory)
        flow_fail(flow, PARCEL_ENOMEM, "the flow ran out of memory");
    if (batch.is_rewired)
        flow->rewired_at = table_number(&flow->table, "revision");
    (batch.touches_routes ? apply_table : routing_update)(flow);
    if (batch.touches_ends)
        inputs_wake_all(flow);
    inputs_wake(flow, AWAITS_ANYTHING);
    if (has_aged)
        inputs_wake(flow, AWAITS_ROUTE);
    bool has_news = batch.is_locked || flow->is_scheduled;
    flow_unlock(flow);
    if (has_news)
        flow_wake(flow);
    return status == PARCEL_ETIMEDOUT ? 0 : status < 0 ? status : 1;
}

/* Whether every item that went along the wiring of the past has arrived, or been reported. */
static bool is_drained(const parcel_flow *flow)
{
    list_each (const struct sender, sender, &flow->senders, in_flow)
        if (sender->load > 0 && (!sender->is_routed || !sender->route->is_bound))
            return false;
    list_each (const struct request, request, &flow->requests, in_flow)
        if (request->status != 0)
            return false;
    list_each (const parcel_output, output, &flow->outputs, in_flow)
        if (output->unheard.code != 0)
            return false;
    return true;
}

struct revisions {
    uint64_t seen, drained;
};

static int publish_revisions(parcel_flow *flow, struct revisions *told, parcel_error *error)
{
    char value[48];
    flow_lock(flow);
    struct revisions now = {table_number(&flow->table, "revision"), told->drained};
    now.drained = now.drained != now.seen && is_drained(flow) ? now.seen : now.drained;
    flow_unlock(flow);
    if (now.seen == told->seen && now.drained == told->drained)
        return 0;
    snprintf(value, sizeof value, "%" PRIu64 " %" PRIu64, now.seen, now.drained);
    int status = flow_write(flow, flow_key(flow, "seen/%s", flow->id), value,
                            deadline_after(pulse_timeout(flow)), error);
    *told = status == 0 ? now : *told;
    return pulse_note_answer(flow, status, error);
}

static void *follow_the_store(void *arg)
{
    parcel_flow *flow = arg;
    parcel_error error;
    struct revisions told = {0};
    struct pulse pulse = {0};
    int found = 0;
    while (publish_revisions(flow, &told, &error) == 0 && pulse_poll(flow, &pulse, &error) == 0) {
        uint64_t due = clock_now() + (told.drained == told.seen ? LONGEST_WAIT : WAIT_TO_DRAIN);
        due = min_u64(min_u64(due, pulse.next_tick_at), connector_poll(flow));
        /* Only a look that finds nothing shows that the table is up to date. */
        if ((found = take_changes(flow, found ? 0 : milliseconds_until(due), &error)) < 0)
            break;
    }
    flow_lock(flow);
    flow->store_error = error;
    inputs_wake_all(flow);
    flow_unlock(flow);
    parcel_store_abort(flow->store);
    flow_wake(flow);
    connector_stop(flow);
    return NULL;
}

int watcher_start(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    int status = parcel_store_watch(flow->store, flow_key(flow, "%s", "").text,
                                    milliseconds_until(deadline), error);
    if (status == 0 && (status = take_changes(flow, 0, error)) >= 0)
        status = thread_start(&flow->watcher, "parcel-flow", follow_the_store, flow, error);
    flow->has_watcher = status == 0;
    return status;
}

void watcher_stop(parcel_flow *flow)
{
    if (!flow->has_watcher)
        return;
    parcel_store_abort(flow->store);
    pthread_join(flow->watcher, NULL);
    flow->has_watcher = false;
}
