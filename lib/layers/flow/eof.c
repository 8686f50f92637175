/* Works out from the table whether a queue's input has ended. ending.c writes what it reads.
 *
 * Each check returns EAGAIN while more may come, 0 for a complete input, or how it has failed. */
#include "base/error.h"
#include "layers/flow/consumer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool is_lost(const parcel_flow *flow, const char *member, const char *serial)
{
    const struct lost_producers *lost = &flow->lost;
    const char *lost_serial = table_get(&lost->serials, "", member);
    return lost_serial && strcmp(lost_serial, serial) == 0 && lost->synced_count == lost->count &&
           table_number(&flow->table, "marks/", flow->member) >= lost->mark;
}

static int check_open_producers(const parcel_flow *flow, const char *output, parcel_error *error)
{
    char prefix[2 * NAME_SIZE];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "outputs/%s/", output);
    for (const struct record *open = NULL;
         (open = table_next(&flow->table, prefix, open)) != NULL;) {
        if (!is_lost(flow, open->key + length, open->value))
            return fail(error, PARCEL_EAGAIN, "member \"%s\" has not ended output \"%s\"",
                        open->key + length, output);
    }
    return 0;
}

/* None of the producers is open. */
static int check_count(const parcel_flow *flow, const char *output, parcel_error *error)
{
    char prefix[2 * NAME_SIZE];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "producers/%s/", output);
    uint64_t expected = 0;
    uint64_t come = 0;
    uint64_t ended = 0;
    const char *gone = "";
    for (const struct record *record = NULL;
         (record = table_next(&flow->table, prefix, record)) != NULL; come++) {
        char *state = NULL;
        expected = max_u64(expected, strtoull(record->value, &state, 10));
        if (strcmp(state, " ended") == 0)
            ended++;
        else
            gone = record->key + length;
    }
    if (come == 0 && !table_get(&flow->table, "ends/", output))
        return fail(error, PARCEL_EAGAIN, "no member has ended output \"%s\"", output);
    if (come < expected)
        return fail(error, PARCEL_EAGAIN,
                    "only %" PRIu64 " of the %" PRIu64 " producers of output \"%s\" have come",
                    come, expected, output);
    if (ended < expected)
        return fail(error, PARCEL_EPEER,
                    "member \"%s\" was lost, or closed, before it ended output \"%s\"", gone,
                    output);
    return 0;
}

/* Adds an output to a queue's result, in which EAGAIN outweighs a failure. */
static void check_output(const parcel_flow *flow, const char *output, parcel_error *result)
{
    parcel_error error;
    if (result->code == PARCEL_EAGAIN)
        return;
    const char *failure = table_get(&flow->table, "ends/", output);
    int status = check_open_producers(flow, output, &error);
    if (status == 0)
        status = check_count(flow, output, &error);
    if (status != PARCEL_EAGAIN && failure && failure[0])
        status =
            fail(&error, PARCEL_EREMOTE, "output \"%s\" ended with a failure: %s", output, failure);
    if (status == PARCEL_EAGAIN || (status < 0 && result->code == 0))
        *result = error;
}

static bool leads_to(const struct table *table, const char *target, const parcel_queue *queue)
{
    char joins[2 * NAME_SIZE];
    snprintf(joins, sizeof joins, "joins/%s/", target);
    return strcmp(target, queue->name) == 0 || table_get(table, joins, queue->name);
}

static int check_outputs(const parcel_queue *queue, parcel_error *result)
{
    const parcel_flow *flow = queue->flow;
    bool has_route = false;
    result->code = 0;
    for (const struct record *record = NULL;
         (record = table_next(&flow->table, "routes/", record)) != NULL;) {
        struct route_record route;
        if (parse_route(record->value, &route) && leads_to(&flow->table, route.target, queue)) {
            has_route = true;
            check_output(flow, route.output, result);
        }
    }
    if (!has_route)
        return fail(result, PARCEL_EAGAIN, "no route leads to it");
    /* A route that has been bound elsewhere may still have items on their way here. */
    list_each (const struct receiver, receiver, &queue->receivers, in_queue)
        if (list_linked(&receiver->in_bucket))
            check_output(flow, receiver->output, result);
    return result->code;
}

static void review(parcel_queue *queue)
{
    parcel_flow *flow = queue->flow;
    if (flow->error.code != 0) {
        queue->end = flow->error;
    } else if (queue->is_retired || check_outputs(queue, &queue->end) == PARCEL_EAGAIN) {
        queue->input = INPUT_OPEN;
        return;
    } else if (queue->counters.held > 0) {
        queue->input = INPUT_DRAINING;
        fail(&queue->end, PARCEL_EAGAIN, "its input ends once its items have been finished");
        return;
    } else {
        receivers_reset(queue, PARCEL_ECLOSED, "has reached the end of its input");
    }
    queue->input = INPUT_ENDED;
    list_append(&flow->ended, &queue->in_ended);
}

void eof_review(parcel_flow *flow)
{
    if (likely(!flow->must_review_ends))
        return;
    flow->must_review_ends = false;
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        if (queue_awaits_end(queue))
            review(queue);
    while (!list_empty(&flow->ended)) {
        parcel_queue *queue = container_of(list_pop(&flow->ended), parcel_queue, in_ended);
        parcel_end_handler *handler = queue->end_handler;
        if (!handler || flow->is_closed)
            continue;
        queue_enter_callback(queue);
        handler(queue->end.code != 0 ? &queue->end : NULL, queue->end_arg);
        queue_leave_callback(queue);
    }
}

void eof_note_change(parcel_flow *flow)
{
    struct table *lost = &flow->lost.serials;
    for (size_t i = lost->count; i-- > 0;)
        if (!table_get(&flow->table, "members/", lost->all[i].key))
            table_put(lost, lost->all[i].key, NULL);
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        if (queue_awaits_end(queue))
            flow_review_ends_soon(flow);
}

int parcel_flow_expect_end(parcel_queue *queue, parcel_end_handler *handler, void *arg,
                           int timeout_ms, parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    flow_lock(flow);
    flow->expects_ends = true;
    flow_unlock(flow);
    /* Routes that were bound before this call must count. It also wakes the watcher. */
    if ((status = flow_sync(flow, deadline_after(timeout_ms), error)) < 0)
        return status;
    flow_lock(flow);
    if (queue->is_retired || queue->input != INPUT_ENDLESS) {
        status = fail(error, PARCEL_ESTATE, "queue \"%s\" %s", queue->name,
                      queue->is_retired ? "has been retired" : "expects an end already");
    } else {
        queue->input = INPUT_OPEN;
        queue->end_handler = handler;
        queue->end_arg = arg;
        fail(&queue->end, PARCEL_EAGAIN, "the port has made no progress");
        flow_review_ends_soon(flow);
    }
    flow_unlock(flow);
    return status;
}
