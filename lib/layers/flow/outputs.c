/* The public functions for outputs and the items sent from them. */
#include "base/error.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_MAX_HOPS = 16 };

enum { MOST_CHUNKS = 1 << 28 };
#define MOST_BYTES ((size_t)1 << 48)

/* ---- Opening ---- */

/* It is known by name at once, so that no other thread can open it too, and has routes later. */
static int add_output(const parcel_output *made, parcel_output **output, parcel_error *error)
{
    parcel_flow *flow = made->flow;
    if (routing_find_output(flow, made->name))
        return fail(error, PARCEL_EEXIST, "this member has an output \"%s\" already", made->name);
    if ((*output = malloc(sizeof *made)) == NULL)
        return fail_plainly(error, PARCEL_ENOMEM);
    **output = *made;
    (*output)->ordinal = flow->outputs_by_name.count;
    list_init(&(*output)->routes);
    list_init(&(*output)->in_writable);
    hash_table_add(&flow->outputs_by_name, &(*output)->by_name, name_key(made->name));
    return 0;
}

static int publish(parcel_output *output, uint64_t deadline, parcel_error *error)
{
    parcel_flow *flow = output->flow;
    int status = runs_sweep(flow, output->name, deadline, error);
    if (status == 0 && (status = ending_publish(output, "open", deadline, error)) == 0)
        status = flow_sync(flow, deadline, error);
    if (status < 0)
        ending_publish(output, NULL, deadline_after(CLEANUP_TIMEOUT_MS), NULL);
    flow_lock(flow);
    if (status < 0) {
        hash_table_remove(&flow->outputs_by_name, &output->by_name);
    } else {
        output->state = OUTPUT_OPEN;
        list_append(&flow->outputs, &output->in_flow);
        routing_note_output(output);
        routing_update(flow);
        /* Only the store can wake the watcher, which has its queues' members to connect to. */
        parcel_store_add(flow->store, flow_key(flow, "marks/%s", flow->member).text, 0, NULL, 0,
                         NULL);
    }
    flow_unlock(flow);
    return status;
}

int parcel_flow_output(parcel_flow *flow, const parcel_output_spec *spec, parcel_output **output,
                       int timeout_ms, parcel_error *error)
{
    parcel_output made = {.flow = flow, .spec = *spec};
    *output = NULL;
    if (flow_check_zeroed(spec->reserved, error) < 0 ||
        flow_parse_name("an output", spec->name, made.name, error) < 0)
        return PARCEL_EINVAL;
    if (spec->max_hops > UINT8_MAX)
        return fail(error, PARCEL_EINVAL, "max_hops can be %d at most", UINT8_MAX);
    made.spec.max_hops = spec->max_hops ? spec->max_hops : USUAL_MAX_HOPS;
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    flow_lock(flow);
    status = add_output(&made, output, error);
    flow_unlock(flow);
    if (*output && (status = publish(*output, deadline_after(timeout_ms), error)) < 0) {
        free(*output);
        *output = NULL;
    }
    return status;
}

/* ---- Sending ---- */

static int explain_no_room(const struct route *route, parcel_error *error)
{
    const struct sender *sender = route->chosen;
    if (route->is_paused)
        return fail(error, PARCEL_EAGAIN, "route \"%s\" is paused", route->name);
    if (!sender->is_open)
        return fail(error, PARCEL_EAGAIN, "member \"%s\" has not been reached: %s",
                    sender->connection->name, sender->connection->error.text);
    return fail(error, PARCEL_EAGAIN, "queue \"%s\" is full", sender->queue);
}

/* `last` is the last route that it came to, which after EAGAIN is the one with no room. */
static int choose_senders(const struct send_args *args, struct route **last, parcel_error *error)
{
    parcel_output *output = args->output;
    if (unlikely(output->state != OUTPUT_OPEN))
        return fail(error, PARCEL_ESTATE, "output \"%s\" has been ended", output->name);
    if (unlikely(output->bound_count == 0))
        return fail(error, PARCEL_ENOENT, "output \"%s\" is not bound to any route", output->name);
    list_each (struct route, route, &output->routes, in_output) {
        if (!route->is_bound)
            continue;
        *last = route;
        int status = balancer_choose(route, args->item, &route->chosen, error);
        if (unlikely(status < 0))
            return status;
        if (unlikely(route->is_paused || !sender_has_room(route->chosen)))
            return explain_no_room(route, error);
    }
    return 0;
}

/* A forwarded item keeps its age within a set: the two flows of a gateway see a clear apart. */
static uint16_t epoch_for(const struct route *route, const parcel_item *origin)
{
    const struct receiver *from = origin ? received_of(origin)->receiver : NULL;
    if (from && strcmp(from->set->name, route->set->name) == 0 &&
        strcmp(from->queue->flow->name, route->output->flow->name) == 0)
        return received_of(origin)->epoch;
    return atomic_load_explicit(&route->set->epoch, memory_order_relaxed);
}

static int admit(void *arg, parcel_error *error)
{
    const struct send_args *args = arg;
    if (args->origin && received_was_cleared(args->origin))
        return fail(error, PARCEL_ECANCELED, "the item's route was cleared");
    struct route *last = NULL;
    if (!args->origin && !(args->output->flow->facts & FACT_OWNS))
        ending_note_send(args->output->flow, args->item);
    int status = choose_senders(args, &last, error);
    if (unlikely(status == PARCEL_EAGAIN || status == PARCEL_ENOENT) && !args->waits)
        room_note_refusal(args->output, status == PARCEL_EAGAIN ? last : NULL);
    if (status < 0)
        return status;
    if (last && args->output->bound_count == 1 && !args->origin && ring_fits(args->item) &&
        ring_send(last->chosen, args->item))
        return 0;
    struct request *request = request_create(args, args->output->bound_count);
    if (!request)
        return fail_plainly(error, PARCEL_ENOMEM);
    struct delivery *delivery = request->deliveries;
    list_each (struct route, route, &args->output->routes, in_output) {
        if (!route->is_bound)
            continue;
        *delivery = (struct delivery){.request = request,
                                      .epoch = epoch_for(route, args->origin),
                                      .is_redelivered = args->item->flags & PARCEL_REDELIVERED};
        route->counters.sent++;
        sender_add(route->chosen, delivery++);
        sender_push(route->chosen);
    }
    return 0;
}

static int measure(const parcel_item *item, size_t *chunk_bytes, parcel_error *error)
{
    bool is_sound = (item->body || item->body_size == 0) &&
                    (item->chunks || item->chunk_count == 0) && item->body_size < MOST_BYTES &&
                    item->chunk_count <= MOST_CHUNKS &&
                    !(item->flags & ~(PARCEL_NOW | PARCEL_REDELIVERED));
    for (size_t i = 0; is_sound && i < item->chunk_count; i++) {
        const parcel_chunk *chunk = &item->chunks[i];
        is_sound = (chunk->data || chunk->size == 0) && chunk->size < MOST_BYTES &&
                   *chunk_bytes < MOST_BYTES && !(chunk->reserved[0] | chunk->reserved[1]);
        *chunk_bytes += round_up(chunk->size, PARCEL_ALIGNMENT);
    }
    return is_sound
               ? flow_check_zeroed(item->reserved, error)
               : fail(error, PARCEL_EINVAL,
                      "the item has a size with no data, an impossible size, or unknown flags");
}

/* The fast path, for an output that leads to one queue with room. */
static bool send_fast(parcel_output *output, const parcel_item *item)
{
    parcel_flow *flow = output->flow;
    flow_lock(flow);
    struct sender *sender = flow->facts & FACT_OWNS ? output->only_sender : NULL;
    bool is_sent = sender && sender_has_room(sender) && ring_send(sender, item);
    flow_unlock(flow);
    return is_sent;
}

__attribute__((noinline)) static int send_slowly(parcel_output *output, const parcel_item *item,
                                                 int timeout_ms, parcel_error *error)
{
    size_t chunk_bytes = 0;
    if (measure(item, &chunk_bytes, error) < 0)
        return PARCEL_EINVAL;
    struct send_args args = {output, item, NULL,
                             has_completion(&item->completion) ? 0 : chunk_bytes, timeout_ms != 0};
    return flow_await(output->flow, admit, &args, timeout_ms, error);
}

__attribute__((flatten)) int parcel_flow_send(parcel_output *output, const parcel_item *item,
                                              int timeout_ms, parcel_error *error)
{
    bool is_usual = ring_fits(item) && item->body && !(item->flags & ~PARCEL_REDELIVERED) &&
                    flow_is_zeroed(item->reserved);
    return likely(is_usual && send_fast(output, item))
               ? 0
               : send_slowly(output, item, timeout_ms, error);
}

int parcel_flow_forward(parcel_output *output, parcel_item *item, int timeout_ms,
                        parcel_error *error)
{
    if (item->hops >= output->spec.max_hops)
        return fail(error, PARCEL_ELOOP,
                    "the item has been forwarded %" PRIu64
                    " times, the limit of output \"%s\": do the routes form a loop?",
                    item->hops, output->name);
    ending_note_forward(output, item);
    return flow_await(output->flow, admit,
                      &(struct send_args){output, item, item, 0, timeout_ms != 0}, timeout_ms,
                      error);
}

/* ---- Flushing ---- */

struct flush {
    parcel_flow *flow;
    uint64_t last_request;
};

static int is_flushed(void *arg, parcel_error *error)
{
    const struct flush *flush = arg;
    parcel_flow *flow = flush->flow;
    if (list_empty(&flow->requests) ||
        container_of(flow->requests.next, struct request, in_flow)->serial > flush->last_request)
        return 0;
    fail(error, PARCEL_EAGAIN, "items are unfinished");
    list_each (const struct sender, sender, &flow->senders, in_flow)
        if (sender->load > 0)
            error_append(error, ", %zu in queue \"%s\"", sender->load, sender->queue);
    return PARCEL_EAGAIN;
}

int output_take_unheard(parcel_output *output, parcel_error *error)
{
    int status = output->unheard.code;
    if (status < 0 && error)
        *error = output->unheard;
    output->unheard.code = 0;
    return status;
}

int parcel_flow_flush(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    flow_lock(flow);
    batches_send(flow);
    list_each (struct sender, sender, &flow->senders, in_flow)
        ring_unpack(sender);
    struct flush flush = {flow, flow->last_request};
    flow_unlock(flow);
    if ((status = flow_await(flow, is_flushed, &flush, timeout_ms ? timeout_ms : 1, error)) < 0)
        return status;
    flow_lock(flow);
    list_each (parcel_output, output, &flow->outputs, in_flow)
        if (status == 0)
            status = output_take_unheard(output, error);
    flow_unlock(flow);
    return status;
}
