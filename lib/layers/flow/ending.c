/* The producer's side of end of input: what eof.c reads in the store. Each fact is written before
 * the item that makes it true is accepted or acknowledged, since a loss can come at any time. */
#include "base/error.h"
#include "base/text.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"
#include "layers/flow/upstream.h"

#include <inttypes.h>
#include <string.h>

/* ---- Whose items they are ---- */

static bool has_finished_any(const parcel_flow *flow)
{
    list_each (const parcel_queue, queue, &flow->queues, in_flow)
        if (queue->counters.finished > 0)
            return true;
    return flow->facts & (FACT_FORWARDS | FACT_CONSUMES);
}

void ending_note_send(parcel_flow *flow, const parcel_item *item)
{
    if (flow->taken == 0 && !has_finished_any(flow))
        flow_note(flow, FACT_SOURCE);
    if (!item->completion.done || flow->taken == 0)
        flow_note(flow, FACT_OWNS);
}

void ending_note_finish(parcel_flow *flow)
{
    if (!request_being_reported())
        flow_note(flow, flow->pending_sends > 0 ? FACT_OWNS : FACT_CONSUMES);
}

/* It takes each lock in turn. False if the output's member cannot see the queue's in its flow. */
static bool note_feed(parcel_queue *queue, parcel_output *output)
{
    parcel_flow *flow = output->flow;
    const parcel_flow *from = queue->flow;
    flow_lock(queue->flow);
    memcpy(queue->feeds, output->name, NAME_SIZE);
    flow_unlock(queue->flow);
    flow_lock(flow);
    bool is_seen = strcmp(from->name, flow->name) == 0 &&
                   table_has_prefix(&flow->table, "inputs/%s/%s/", from->id, queue->name);
    if (is_seen && !table_get(&flow->table, "feeds/%s/%s/%s/%s", flow->id, output->name, from->id,
                              queue->name))
        flow_record(flow, "", "feeds/%s/%s/%s/%s", flow->id, output->name, from->id, queue->name);
    flow_unlock(flow);
    return is_seen;
}

void ending_note_forward(parcel_output *output, const parcel_item *item)
{
    parcel_flow *flow = output->flow;
    parcel_queue *queue = received_of(item)->queue;
    uint64_t feed = (uintptr_t)queue + (queue->serial << 48);
    if (output->last_feed == feed)
        return;
    bool is_traced = queue->flow == flow || note_feed(queue, output);
    flow_lock(flow);
    flow_note(flow, is_traced ? FACT_FORWARDS : FACT_OWNS);
    flow_unlock(flow);
    output->last_feed = feed;
}

int parcel_flow_feed(parcel_queue *queue, parcel_output *output, int timeout_ms,
                     parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    int status = flow_check_may_block(output->flow, error);
    if (status < 0 || (status = flow_sync(output->flow, deadline, error)) < 0)
        return status;
    if (!note_feed(queue, output))
        return fail(error, PARCEL_EINVAL, "queue \"%s\" is not in the flow of output \"%s\"",
                    queue->name, output->name);
    return flow_sync(output->flow, deadline, error);
}

/* ---- An output's record ---- */

static struct store_key format_record(const parcel_output *output, const char *state)
{
    struct store_key value;
    snprintf(value.text, sizeof value.text, "%s %zu %.300s", state, output->producers,
             output->failure);
    text_make_printable(value.text);
    return value;
}

int ending_publish(parcel_output *output, const char *state, uint64_t deadline, parcel_error *error)
{
    parcel_flow *flow = output->flow;
    flow_lock(flow);
    struct store_key value = format_record(output, state ? state : "");
    flow_unlock(flow);
    return flow_write(flow, flow_key(flow, "outputs/%s/%s", output->name, flow->id),
                      state ? value.text : NULL, deadline, error);
}

void ending_restore(parcel_flow *flow)
{
    list_each (const parcel_output, output, &flow->outputs, in_flow)
        if (output->state != OUTPUT_ENDED &&
            !table_get(&flow->table, "outputs/%s/%s", output->name, flow->id))
            flow_record(flow, format_record(output, "open").text, "outputs/%s/%s", output->name,
                        flow->id);
}

int parcel_flow_set_producers(parcel_output *output, size_t count, int timeout_ms,
                              parcel_error *error)
{
    int status = flow_check_may_block(output->flow, error);
    if (status < 0)
        return status;
    if (count == 0)
        return fail(error, PARCEL_EINVAL, "output \"%s\" cannot have 0 producers", output->name);
    flow_lock(output->flow);
    bool is_open = output->state == OUTPUT_OPEN;
    if (is_open)
        output->producers = count;
    flow_unlock(output->flow);
    return is_open ? ending_publish(output, "open", deadline_after(timeout_ms), error)
                   : fail(error, PARCEL_ESTATE, "output \"%s\" has been ended", output->name);
}

static int has_none_pending(void *arg, parcel_error *error)
{
    const parcel_output *output = arg;
    list_each (const struct route, route, &output->routes, in_output)
        if (route_pending(route) > 0)
            return fail(error, PARCEL_EAGAIN, "%" PRIu64 " items on route \"%s\" are unfinished",
                        route_pending(route), route->name);
    return output->requests == 0 ? 0 : fail(error, PARCEL_EAGAIN, "a completion has not run");
}

/* The first failure stays. */
static void advance(parcel_output *output, enum output_state state, const char *failure)
{
    if (failure && !output->failure[0])
        snprintf(output->failure, sizeof output->failure, "%.300s",
                 failure[0] ? failure : "no reason was given");
    output->state = output->state < state ? state : output->state;
    routing_note_output(output);
    routing_update(output->flow);
}

/* A stage that ends before its input does may have a successor. A source may have sent nothing. */
static bool is_early(const parcel_output *output)
{
    const parcel_flow *flow = output->flow;
    if (flow->last_input != NO_INPUT_IS_OVER)
        return flow->last_input == AN_INPUT_WAS_LEFT;
    return !(flow->facts & FACT_SOURCE) &&
           (flow->taken > 0 || has_finished_any(flow) ||
            !is_in_loop(&flow->table, flow->id, output->name, true));
}

/* The streams close before the store is told, since that is all the news if it has gone. */
int parcel_flow_end(parcel_output *output, const char *failure, int timeout_ms, parcel_error *error)
{
    parcel_flow *flow = output->flow;
    uint64_t deadline = deadline_after(timeout_ms);
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    flow_lock(flow);
    advance(output, OUTPUT_ENDING, failure);
    flow_unlock(flow);
    if ((status = flow_await_until(flow, has_none_pending, output, deadline, error)) < 0)
        return status;
    flow_lock(flow);
    bool has_feeds = table_has_prefix(&flow->table, "feeds/%s/%s/", flow->id, output->name);
    bool inherits =
        output->unheard.code == 0 && !has_feeds && output->ordinal < flow->failed_outputs;
    const parcel_error *cause = inherits ? &flow->input_failure : &output->unheard;
    advance(output, OUTPUT_ENDED, cause->code != 0 ? cause->text : NULL);
    const char *state = has_feeds || is_early(output) ? "left" : "ended";
    flow_unlock(flow);
    parcel_push(flow->port);
    status = ending_publish(output, state, deadline, error);
    flow_lock(flow);
    status = status < 0 ? status : output_take_unheard(output, error);
    flow_unlock(flow);
    return status;
}
