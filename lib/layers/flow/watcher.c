/* The watcher thread. It keeps the member's copy of the wiring, starts connections, and
 * tells the store what it has seen. It runs no callback, so it works while the application
 * computes. */
#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <string.h>

enum { STORE_TIMEOUT_MS = 60000 };

struct batch {
    parcel_flow *flow;
    bool is_locked, rewires, may_end;
};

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
    if (!table_put(&flow->table, key, value))
        flow_fail(flow, PARCEL_ENOMEM, "the flow ran out of memory");
    if (text_after(key, "seen/") || text_after(key, "marks/"))
        return;
    batch->may_end = true;
    batch->rewires |=
        !text_after(key, "outputs/") && !text_after(key, "producers/") && !text_after(key, "ends/");
}

static void apply_table(parcel_flow *flow)
{
    const char *reason = table_get(&flow->table, "abort", "");
    if (reason)
        flow_fail(flow, PARCEL_EABORTED, reason);
    list_each (struct set, set, &flow->sets, in_flow)
        set->epoch = (uint16_t)table_number(&flow->table, "epochs/", set->name);
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        receivers_drop_waiting(queue);
    routing_update(flow);
}

static int take_changes(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    struct batch batch = {.flow = flow};
    int status = parcel_store_changes(flow->store, take_change, &batch, timeout_ms, error);
    if (batch.rewires)
        apply_table(flow);
    if (batch.may_end || (batch.is_locked && flow->lost.serials.count > 0))
        eof_note_change(flow);
    if (batch.is_locked) {
        flow_unlock(flow);
        parcel_push(flow->port);
        parcel_wake(flow->port);
    }
    return status == PARCEL_ETIMEDOUT ? 0 : status;
}

static int publish_revision(parcel_flow *flow, uint64_t *told, parcel_error *error)
{
    char number[24];
    flow_lock(flow);
    uint64_t revision = table_number(&flow->table, "revision", "");
    flow_unlock(flow);
    if (revision == *told)
        return 0;
    size_t size = (size_t)snprintf(number, sizeof number, "%" PRIu64, revision);
    int status = parcel_store_set(flow->store, flow_key(flow, "seen/%s", flow->member).text, number,
                                  size, STORE_TIMEOUT_MS, error);
    *told = status == 0 ? revision : *told;
    return status == PARCEL_ETIMEDOUT ? 0 : status;
}

/* Raises this member's mark, which comes back behind all that the lost producers wrote. */
static int sync_losses(parcel_flow *flow, parcel_error *error)
{
    int64_t mark = 0;
    flow_lock(flow);
    uint64_t count = flow->lost.count;
    bool is_due = flow->expects_ends && count != flow->lost.synced_count;
    flow_unlock(flow);
    if (!is_due)
        return 0;
    int status = parcel_store_add(flow->store, flow_key(flow, "marks/%s", flow->member).text, 1,
                                  &mark, STORE_TIMEOUT_MS, error);
    if (status < 0)
        return status == PARCEL_ETIMEDOUT ? 0 : status;
    flow_lock(flow);
    flow->lost.synced_count = count;
    flow->lost.mark = (uint64_t)mark;
    flow_unlock(flow);
    return 0;
}

/* Only the store can wake this thread, so it must look for what the port has lost. */
static int time_to_wait(parcel_flow *flow)
{
    uint64_t due = connector_poll(flow);
    flow_lock(flow);
    bool polls = flow->expects_ends || !list_empty(&flow->connections);
    flow_unlock(flow);
    return milliseconds_until(polls ? min_u64(due, clock_now() + SECOND) : due);
}

static void *follow_the_store(void *arg)
{
    parcel_flow *flow = arg;
    parcel_error error;
    uint64_t told = 0;
    while (publish_revision(flow, &told, &error) == 0 && sync_losses(flow, &error) == 0 &&
           take_changes(flow, time_to_wait(flow), &error) == 0)
        continue;
    flow_lock(flow);
    flow->store_error = error;
    flow_unlock(flow);
    parcel_wake(flow->port);
    connector_join(flow, true);
    return NULL;
}

int watcher_start(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    int status = parcel_store_watch(flow->store, flow_key(flow, "%s", "").text,
                                    milliseconds_until(deadline), error);
    if (status == 0 && (status = take_changes(flow, 0, error)) == 0)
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
