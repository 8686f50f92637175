/* A member's life: open, the port's callbacks, abort and close.
 *
 * The port may run a callback at any time until it closes. So a closed flow stays, to turn late
 * producers away, and is freed with the port. */
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

void flow_fail(parcel_flow *flow, int code, const char *why)
{
    if (flow->error.code == 0)
        fail(&flow->error, code, code == PARCEL_EABORTED ? "the flow was aborted: %s" : "%s", why);
    senders_fail_all(flow);
    queues_stop(flow);
    room_note_change(flow);
    inputs_wake_all(flow);
    parcel_wake(flow->port);
}

/* ---- The port's callbacks ---- */

static void on_control(parcel *p, void *flow)
{
    struct control control = {0};
    memcpy(&control, parcel_body(p), min_u64(parcel_body_size(p), sizeof control - 1));
    flow_lock(flow);
    if (control.kind == CONTROL_OPEN || control.kind == CONTROL_CLOSE)
        receivers_take_control(flow, parcel_source(p), &control);
    else if (control.kind == CONTROL_ACK || control.kind == CONTROL_RESET)
        senders_take_control(flow, parcel_source(p), &control);
    requests_report(flow);
    flow_unlock(flow);
}

static void do_deferred_work(parcel_flow *flow, bool reviews)
{
    flow_retry_backlog(flow);
    batches_send(flow);
    receivers_flush_acks(flow);
    if (reviews || flow->has_lost_a_connection)
        senders_review(flow);
    requests_report(flow);
    room_report(flow);
    inputs_review(flow);
}

static void on_scheduled(parcel *p, void *arg)
{
    parcel_flow *flow = arg;
    (void)p;
    flow_lock(flow);
    flow->is_scheduled = false;
    do_deferred_work(flow, false);
    flow_unlock(flow);
}

/* What a closed flow can do without. */
static void free_caches(parcel_flow *flow)
{
    table_destroy(&flow->table);
    while (flow->free_blocks)
        free(flow_alloc(flow, BLOCK_SIZE));
}

/* It has been shut, or was never open, and so has no sender and no connection. */
static void destroy(parcel_flow *flow)
{
    routing_destroy(flow);
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        queue_destroy(queue);
    while (!list_empty(&flow->backlog))
        free(list_pop(&flow->backlog)); /* it is first in its block */
    free_caches(flow);
    struct hash_table *tables[] = {&flow->outputs_by_name, &flow->senders_by_id, &flow->awaiting,
                                   &flow->queues_by_serial, &flow->receivers};
    for (size_t i = 0; i < count_of(tables); i++)
        hash_table_clear(tables[i], NULL);
    free(flow);
}

static bool runs_callbacks(const parcel_flow *flow)
{
    list_each (const parcel_queue, queue, &flow->queues, in_flow)
        if (queue->callbacks > 0)
            return true;
    return flow->callbacks > 0;
}

static void shut(parcel_flow *flow)
{
    flow_lock(flow);
    flow->is_closed = true;
    flow_fail(flow, PARCEL_ECLOSED, "the flow has closed");
    requests_report(flow);
    while (runs_callbacks(flow)) { /* on other threads, whose arguments the caller will free next */
        flow_unlock(flow);
        sched_yield();
        flow_lock(flow);
    }
    flow_unlock(flow);
    watcher_stop(flow);
    batches_stop(flow);
    flow_lock(flow);
    free_caches(flow);
    senders_collect(flow);
    flow_unlock(flow);
    parcel_store_close(flow->store, 0, NULL);
    flow->store = NULL;
}

static void on_event(const parcel_event *event, void *arg)
{
    parcel_flow *flow = arg;
    if (event->kind == PARCEL_EVENT_CLOSED) {
        shut(flow);
        destroy(flow);
        return;
    }
    if (event->kind == PARCEL_EVENT_CLOSING)
        batches_stop(flow);
    flow_lock(flow);
    if (event->kind == PARCEL_EVENT_PEER_LOST || event->kind == PARCEL_EVENT_PEER_LEFT) {
        senders_lose_peer(flow, event->peer, event->error);
        receivers_lose_peer(flow, event->peer);
    }
    do_deferred_work(flow, true);
    flow_unlock(flow);
}

/* ---- Opening ---- */

/* Once this has succeeded, only the port may free the flow. */
static int attach(parcel_flow *flow, parcel_error *error)
{
    static parcel_handler *const handlers[FLOW_ACTIONS] = {
        items_take, items_take_batch, senders_take_answer, on_control, on_scheduled};
    int status = 0;
    int count = 0;
    for (; status == 0 && count < FLOW_ACTIONS; count += status == 0) {
        char name[sizeof "parcel/" + sizeof flow_key(flow, "%d", count).text];
        snprintf(name, sizeof name, "parcel/%s", flow_key(flow, "%d", count).text);
        flow->actions[count] = parcel_action_named(name);
        status = parcel_on(flow->port, flow->actions[count], handlers[count], flow);
    }
    if (status == 0 && (status = parcel_watch(flow->port, on_event, flow)) == 0)
        return 0;
    while (count > 0)
        parcel_on(flow->port, flow->actions[--count], NULL, NULL);
    return status == PARCEL_EEXIST
               ? fail(error, status, "this port has joined flow \"%s\" before", flow->name)
               : fail_plainly(error, status);
}

/* It answers ticks before it is seen, or else nobody would find it silent. */
static int claim_name(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    char address[128] = "-";
    char value[256];
    int64_t serial = 0;
    parcel_get(flow->port, "address", address, sizeof address);
    int status = parcel_store_add(flow->store, flow_key(flow, "serial").text, 1, &serial,
                                  milliseconds_until(deadline), error);
    snprintf(flow->id, sizeof flow->id, "%s,%" PRId64, flow->member, serial);
    snprintf(value, sizeof value, "%d %s %" PRIu64 " %s %" PRId64, FLOW_VERSION, flow->job,
             parcel_rank(flow->port), address, serial);
    const char *const claims[][3] = {
        {"members", flow->member, value}, {"seen", flow->id, "0 0"}, {"marks", flow->member, "0"}};
    if (status == 0)
        status = pulse_begin(flow, deadline, error);
    for (size_t i = 0; status == 0 && i < count_of(claims); i++)
        status = parcel_store_claim(
            flow->store, flow_key(flow, "%s/%s", claims[i][0], claims[i][1]).text, claims[i][2],
            strlen(claims[i][2]), milliseconds_until(deadline), error);
    return status == PARCEL_EEXIST ? fail(error, status, "flow \"%s\" has a member \"%s\" already",
                                          flow->name, flow->member)
                                   : status;
}

static parcel_flow *create(parcel_port *port)
{
    parcel_flow *flow = calloc(1, sizeof *flow);
    if (!flow)
        return NULL;
    struct list *lists[] = {&flow->sets,         &flow->backlog,    &flow->outputs,
                            &flow->connections,  &flow->senders,    &flow->requests,
                            &flow->completed,    &flow->queues,     &flow->unacked,
                            &flow->attempts,     &flow->ended,      &flow->writable,
                            &flow->stale_routes, &flow->unreviewed, &flow->batching};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    char membarrier[sizeof "off"];
    if (parcel_get(port, "membarrier", membarrier, sizeof membarrier) == 0 &&
        strcmp(membarrier, "on") == 0)
        biased_lock_allow(&flow->lock);
    flow->port = port;
    flow->litter = SIZE_MAX / 2;
    char timeout[64] = "0";
    parcel_get(port, "peer_timeout", timeout, sizeof timeout);
    text_parse_duration(timeout, &flow->peer_timeout);
    parcel_get(port, "job", flow->job, sizeof flow->job);
    return flow;
}

int parcel_flow_open(parcel_port *port, parcel_store *store, const char *name, const char *member,
                     parcel_flow **flow, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    parcel_flow *made = create(port);
    *flow = NULL;
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status = flow_check_may_block(made, error);
    if (status < 0 || (status = flow_parse_name("a flow", name, made->name, error)) < 0 ||
        (status = flow_parse_name("a member", member, made->member, error)) < 0 ||
        (status = parcel_store_duplicate(store, &made->store, timeout_ms, error)) < 0 ||
        (status = claim_name(made, deadline, error)) < 0 || (status = attach(made, error)) < 0) {
        parcel_store_close(made->store, 0, NULL);
        destroy(made);
        return status;
    }
    if ((status = watcher_start(made, deadline, error)) < 0 ||
        (status = flow_check_may_block(made, error)) < 0)
        shut(made);
    else
        *flow = made;
    return status;
}

/* ---- Ending ---- */

int parcel_flow_abort(parcel_flow *flow, const char *reason, parcel_error *error)
{
    char text[TEXT_SIZE];
    size_t size = (size_t)snprintf(text, sizeof text, "%.300s (from \"%s\")",
                                   reason ? reason : "no reason was given", flow->member);
    flow_lock(flow);
    flow_fail(flow, PARCEL_EABORTED, text);
    flow_unlock(flow);
    int status = parcel_store_compare_set(flow->store, flow_key(flow, "abort").text, NULL, 0, text,
                                          size, CLEANUP_TIMEOUT_MS, error);
    if (status == 0 || status == PARCEL_EDIFFERS)
        return 0;
    /* Its producers would otherwise wait for news that the store cannot bring. */
    flow_lock(flow);
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        receivers_reset(queue, PARCEL_EPEER, flow->error.text);
    flow_unlock(flow);
    parcel_push(flow->port);
    return flow_blame_store(flow, status, error);
}

static int has_no_backlog(void *flow, parcel_error *error)
{
    return list_empty(&((parcel_flow *)flow)->backlog)
               ? 0
               : fail(error, PARCEL_EAGAIN, "outcomes are waiting for room");
}

int parcel_flow_close(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    parcel_error own = {0};
    if (!flow)
        return 0;
    error = error ? error : &own;
    int status = flow_check_may_block(flow, error);
    if (status == PARCEL_ESTATE)
        return status;
    if (status == 0)
        status = queues_retire_all(flow, deadline, error);
    if (status == 0)
        status = flow_await_until(flow, has_no_backlog, flow, deadline, error);
    if (status == 0)
        status = parcel_flow_flush(flow, milliseconds_until(deadline), error);
    flow_lock(flow);
    if (!list_empty(&flow->outputs))
        flow_record(flow, status < 0 ? error->text : "", "facts/%s/%d", flow->id, FACT_CLOSED);
    flow_unlock(flow);
    shut(flow);
    parcel_push(flow->port);
    return status;
}
