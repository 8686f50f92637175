/* The steward's loop: take changes, act on them, connect, and wait for more. */
#include "flow/steward.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "flow/consumer.h"
#include "flow/producer.h"

#include <inttypes.h>
#include <string.h>

enum { STORE_PATIENCE_MS = 60000, CONNECT_MS = 1000, MOST_TIME_OUTS = 10 };
#define TIME_TO_RETRY (500 * MILLISECOND)

struct batch {
    parcel_flow *flow;
    bool is_locked, rewires;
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
    if (!facts_put(&flow->facts, key, value))
        flow_end(flow, PARCEL_ENOMEM, "the flow ran out of memory");
    batch->rewires |= strncmp(key, "seen/", 5) != 0 && strncmp(key, "marks/", 6) != 0;
}

static void act_on_facts(parcel_flow *flow)
{
    const char *reason = facts_get(&flow->facts, "abort", "");
    if (reason)
        flow_end(flow, PARCEL_EABORTED, reason);
    list_each (node, &flow->sets) {
        struct set *set = container_of(node, struct set, in_flow);
        set->epoch = (uint16_t)facts_number(&flow->facts, "epochs/", set->name);
    }
    list_each (node, &flow->queues)
        intakes_drop_waiting(container_of(node, parcel_queue, in_flow));
    flow_replan(flow);
}

static int take_changes(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    struct batch batch = {flow, false, false};
    int status = parcel_store_changes(flow->store, take_change, &batch, timeout_ms, error);
    if (batch.rewires)
        act_on_facts(flow);
    if (batch.is_locked) {
        flow_unlock(flow);
        parcel_push(flow->port);
        parcel_wake(flow->port);
    }
    return status == PARCEL_ETIMEDOUT ? 0 : status;
}

static int tell_store(parcel_flow *flow, uint64_t *told, parcel_error *error)
{
    char number[24];
    flow_lock(flow);
    uint64_t revision = facts_number(&flow->facts, "revision", "");
    flow_unlock(flow);
    if (revision == *told)
        return 0;
    size_t size = (size_t)snprintf(number, sizeof number, "%" PRIu64, revision);
    int status = parcel_store_set(flow->store, flow_key(flow, "seen/%s", flow->member).text, number,
                                  size, STORE_PATIENCE_MS, error);
    *told = status == 0 ? revision : *told;
    return status == PARCEL_ETIMEDOUT ? 0 : status;
}

/* The contact that is the next to be connected to, or NULL. */
static struct contact *next_to_connect(parcel_flow *flow)
{
    struct contact *next = NULL;
    list_each (node, &flow->contacts) {
        struct contact *contact = container_of(node, struct contact, in_flow);
        if (contact->peer == PARCEL_NO_PEER && contact->users > 0 &&
            contact->retry_at < (next ? next->retry_at : NEVER))
            next = contact;
    }
    return flow->fate.code == 0 ? next : NULL;
}

/* One that was lost stays out of its groups until it has been reached again. */
static void note_attempt(parcel_flow *flow, struct contact *contact, int status, const char *why)
{
    contact->time_outs = status == PARCEL_ETIMEDOUT ? contact->time_outs + 1 : 0;
    if (status == 0) {
        fail(&contact->trouble, 0, "its port has no room");
    } else if (contact->time_outs == MOST_TIME_OUTS) {
        fail(&contact->trouble, PARCEL_EPEER, "%s", why);
        contact->is_lost = flow->has_lost_a_contact = true;
    } else if (contact->trouble.code != PARCEL_EPEER) {
        fail(&contact->trouble, status == PARCEL_ETIMEDOUT ? PARCEL_EAGAIN : PARCEL_EREFUSED, "%s",
             why);
    }
}

/* Returns when to come back. */
static uint64_t connect_one(parcel_flow *flow)
{
    flow_lock(flow);
    struct contact *contact = next_to_connect(flow);
    /* Nothing would wake us for a contact that is lost while its member stays in the store. */
    uint64_t due = list_empty(&flow->contacts) ? NEVER : clock_now() + SECOND;
    due = contact ? contact->retry_at : due;
    if (contact && due <= clock_now()) {
        parcel_peer peer = PARCEL_NO_PEER;
        parcel_error error;
        contact->users++;
        flow_unlock(flow);
        int status = parcel_connect(flow->port, contact->fact.address, PARCEL_NO_PROGRESS, &peer,
                                    CONNECT_MS, &error);
        flow_lock(flow);
        contact->users--;
        contact->peer = status == 0 ? peer : PARCEL_NO_PEER;
        contact->retry_at = clock_now() + TIME_TO_RETRY;
        note_attempt(flow, contact, status, error.text);
        feeds_review(flow);
        parcel_wake(flow->port);
    }
    flow_unlock(flow);
    return due;
}

static void *follow_the_store(void *arg)
{
    parcel_flow *flow = arg;
    parcel_error error;
    uint64_t told = 0;
    while (tell_store(flow, &told, &error) == 0 &&
           take_changes(flow, milliseconds_until(connect_one(flow)), &error) == 0)
        continue;
    flow_lock(flow);
    flow->store_fate = error;
    flow_unlock(flow);
    parcel_wake(flow->port);
    return NULL;
}

int steward_start(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    int status = parcel_store_watch(flow->store, flow_key(flow, "%s", "").text,
                                    milliseconds_until(deadline), error);
    if (status == 0 && (status = take_changes(flow, 0, error)) == 0)
        status = thread_start(&flow->steward, "parcel-flow", follow_the_store, flow, error);
    flow->has_steward = status == 0;
    return status;
}

void steward_stop(parcel_flow *flow)
{
    if (!flow->has_steward)
        return;
    parcel_store_abort(flow->store);
    pthread_join(flow->steward, NULL);
    flow->has_steward = false;
}
