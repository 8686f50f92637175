/* A queue's input, from parcel_flow_expect_end to its end. A queue is looked at again only when
 * what it waits for has changed, or at a tick. */
#include "base/error.h"
#include "layers/flow/consumer.h"

enum { REVIEWS_AT_ONCE = 64 }; /* so that the watcher gets the lock, and answers its ticks */

void inputs_wake_queue(parcel_queue *queue)
{
    if (queue->input != INPUT_OPEN && queue->input != INPUT_DRAINING)
        return;
    hash_table_remove(&queue->flow->awaiting, &queue->in_awaiting);
    list_append_once(&queue->flow->unreviewed, &queue->in_review);
    flow_schedule(queue->flow);
}

void inputs_wake(parcel_flow *flow, uint64_t awaited)
{
    for (struct hash_node *node; (node = hash_table_find(&flow->awaiting, awaited)) != NULL;)
        inputs_wake_queue(container_of(node, parcel_queue, in_awaiting));
}

void inputs_wake_all(parcel_flow *flow)
{
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        inputs_wake_queue(queue);
}

void inputs_note_wiring(parcel_flow *flow, const char *queue, bool is_added)
{
    struct queue_record record;
    parcel_queue *found = parse_queue(table_get(&flow->table, "names/%s", queue), &record)
                              ? queue_with(flow, record.serial)
                              : NULL;
    if (found && (!is_added || found->in_awaiting.key == AWAITS_ROUTE))
        inputs_wake_queue(found);
}

static void review(parcel_queue *queue)
{
    parcel_flow *flow = queue->flow;
    if (flow->error.code != 0) {
        queue->end = flow->error;
    } else if (queue->is_retired) {
        return;
    } else {
        uint64_t awaited = eof_check(queue);
        queue->input = queue->end.code == PARCEL_EAGAIN ? INPUT_OPEN : INPUT_DRAINING;
        if (queue->input == INPUT_OPEN)
            hash_table_add(&flow->awaiting, &queue->in_awaiting, awaited);
        else if (queue->counters.held > 0)
            fail(&queue->end, PARCEL_EAGAIN, "its input ends once its items have been finished");
        if (queue->end.code == PARCEL_EAGAIN)
            return;
        receivers_reset(queue, PARCEL_ECLOSED, "has reached the end of its input");
        runs_note_heard(queue);
    }
    queue->input = INPUT_ENDED;
    if (queue->end.code != 0) {
        flow->input_failure = queue->end;
        flow->failed_outputs = flow->outputs_by_name.count;
    }
    flow->last_input = AN_INPUT_HAS_ENDED;
    list_remove(&queue->in_review);
    list_append(&flow->ended, &queue->in_review);
}

void inputs_review(parcel_flow *flow)
{
    for (int count = 0; count < REVIEWS_AT_ONCE && !list_empty(&flow->unreviewed); count++)
        review(container_of(list_pop(&flow->unreviewed), parcel_queue, in_review));
    if (!list_empty(&flow->unreviewed))
        flow_schedule(flow);
    while (!list_empty(&flow->ended)) {
        parcel_queue *queue = container_of(list_pop(&flow->ended), parcel_queue, in_review);
        parcel_end_handler *handler = queue->end_handler;
        if (!handler || flow->is_closed)
            continue;
        queue->callbacks++;
        flow_unlock(flow);
        handler(queue->end.code != 0 ? &queue->end : NULL, queue->end_arg);
        flow_lock(flow);
        queue->callbacks--;
    }
}

/* ---- What the store keeps of a queue's input ---- */

int inputs_publish(parcel_queue *queue, const char *target, uint64_t deadline, parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    flow_lock(flow);
    const char *known = table_get(&flow->table, "inputs/%s/%s/%s", flow->id, queue->name, target);
    bool expects_end = queue->input != INPUT_ENDLESS || (known && known[0]);
    flow_unlock(flow);
    int status = flow_write(flow, flow_key(flow, "inputs/%s/%s/%s", flow->id, queue->name, target),
                            expects_end ? "ends" : "", deadline, error);
    flow_lock(flow);
    if (status == 0)
        flow_note(flow, FACT_QUEUE);
    flow_unlock(flow);
    return status;
}

/* A stage's inputs are kept for its consumers, unless that would be one for each queue that it has
 * ever served to the end. */
void inputs_note_leaving(parcel_queue *queue)
{
    parcel_flow *flow = queue->flow;
    bool is_stage =
        queue->input != INPUT_ENDLESS && (queue->feeds[0] || !list_empty(&flow->outputs));
    bool is_complete = queue->input == INPUT_ENDED && queue->end.code == 0;
    if (queue->input == INPUT_OPEN || queue->input == INPUT_DRAINING)
        flow->last_input = AN_INPUT_WAS_LEFT;
    flow->expected_ends -= queue->is_retired && queue->input != INPUT_ENDLESS;
    flow->litter += queue->input == INPUT_ENDED ? flow->table.count : 1;
    table_each (input, &flow->table, "inputs/%s/%s/", flow->id, queue->name)
        if (queue->is_retired && !queue->is_closing &&
            (!is_stage || (is_complete && strcmp(input.name, queue->name) == 0)))
            flow_record(flow, NULL, "%s", input.key);
}

int parcel_flow_expect_end(parcel_queue *queue, parcel_end_handler *handler, void *arg,
                           int timeout_ms, parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    int status = flow_check_may_block(flow, error);
    /* Routes that were bound before this call must count. */
    if (status < 0 || (status = flow_sync(flow, deadline_after(timeout_ms), error)) < 0)
        return status;
    flow_lock(flow);
    if (queue->is_retired || queue->input != INPUT_ENDLESS) {
        status = fail(error, PARCEL_ESTATE, "queue \"%s\" %s", queue->name,
                      queue->is_retired ? "has been retired" : "expects an end already");
    } else {
        table_each (input, &flow->table, "inputs/%s/%s/", flow->id, queue->name)
            flow_record(flow, "ends", "%s", input.key);
        flow->expected_ends++;
        queue->input = INPUT_OPEN;
        queue->end_handler = handler;
        queue->end_arg = arg;
        queue->expected_at = clock_now();
        queue->first_tick = table_number(&flow->table, "tick");
        queue->undecided_since = NEVER;
        fail(&queue->end, PARCEL_EAGAIN, "the port has made no progress");
        inputs_wake_queue(queue);
    }
    flow_unlock(flow);
    return status;
}
