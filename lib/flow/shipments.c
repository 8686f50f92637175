/* Accepts items, keeps each until it has had its outcome on every route, and reports that. */
#include "base/error.h"
#include "flow/consumer.h"
#include "flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CHUNKS = 1 << 28 };
#define MOST_BYTES ((size_t)1 << 48)

/* ---- Accepting ---- */

struct order {
    parcel_output *output;
    const parcel_item *item;
    const parcel_item *origin; /* the same, if it is being forwarded */
    size_t copied;             /* bytes of chunks */
};

static int explain_no_room(const struct route *route, parcel_error *error)
{
    const struct feed *feed = route->chosen;
    if (route->is_paused)
        return fail(error, PARCEL_EAGAIN, "route \"%s\" is paused", route->name);
    if (!feed->is_open)
        return fail(error, PARCEL_EAGAIN, "member \"%s\" has not been reached: %s",
                    feed->contact->name, feed->contact->trouble.text);
    return fail(error, PARCEL_EAGAIN, "queue \"%s\" is full", feed->queue);
}

static int choose_feeds(const struct order *order, parcel_error *error)
{
    parcel_output *output = order->output;
    if (unlikely(output->bound_count == 0))
        return fail(error, PARCEL_ENOENT, "output \"%s\" is not bound to any route", output->name);
    list_each (node, &output->routes) {
        struct route *route = container_of(node, struct route, in_output);
        if (!route->is_bound)
            continue;
        int status = plan_choose(route, order->item, &route->chosen, error);
        if (unlikely(status < 0))
            return status;
        if (unlikely(route->is_paused || !feed_has_room(route->chosen)))
            return explain_no_room(route, error);
    }
    return 0;
}

static void copy_chunks(struct shipment *shipment, const struct order *order, unsigned char *room)
{
    for (size_t i = 0; i < shipment->chunk_count; i++) {
        parcel_chunk *chunk = &shipment->chunks[i];
        *chunk = order->item->chunks[i];
        if (order->copied > 0 && chunk->size > 0) {
            *chunk =
                (parcel_chunk){.data = memcpy(room, chunk->data, chunk->size), .size = chunk->size};
            room += round_up(chunk->size, PARCEL_ALIGNMENT);
        }
    }
}

static struct shipment *shipment_create(const struct order *order, size_t routes)
{
    parcel_flow *flow = order->output->flow;
    const parcel_item *item = order->item;
    size_t chunks_at = sizeof(struct shipment) + routes * sizeof(struct delivery);
    size_t body_at =
        round_up(chunks_at + item->chunk_count * sizeof(parcel_chunk), PARCEL_ALIGNMENT);
    size_t copies_at =
        body_at + round_up(item->body_size + sizeof(struct trailer), PARCEL_ALIGNMENT);
    struct shipment *shipment = flow_take(flow, copies_at + order->copied);
    if (!shipment)
        return NULL;
    unsigned char *block = (unsigned char *)shipment;
    *shipment = (struct shipment){.output = order->output,
                                  .serial = ++flow->shipped,
                                  .key = item->key,
                                  .size = copies_at + order->copied,
                                  .body_size = item->body_size,
                                  .chunk_count = item->chunk_count,
                                  .body = block + body_at,
                                  .chunks = (void *)(block + chunks_at),
                                  .completion = item->completion,
                                  .origin = order->origin,
                                  .pending = (unsigned)routes,
                                  .hops = (uint8_t)(order->origin ? item->hops + 1 : 0),
                                  .leaves_now = item->flags & PARCEL_NOW};
    list_init(&shipment->in_due);
    list_append(&flow->shipments, &shipment->in_flow);
    if (item->body_size > 0)
        memcpy(shipment->body, item->body, item->body_size);
    copy_chunks(shipment, order, block + copies_at);
    return shipment;
}

struct delivery *shipment_of_one_route(parcel_output *output, const parcel_item *item)
{
    struct shipment *shipment = shipment_create(&(struct order){output, item, NULL, 0}, 1);
    if (!shipment)
        return NULL;
    shipment->deliveries[0] = (struct delivery){.shipment = shipment};
    return shipment->deliveries;
}

/* A forwarded item keeps its age within a set: the two flows of a gateway see a clear apart. */
static uint16_t epoch_for(const struct route *route, const parcel_item *origin)
{
    const struct intake *from = origin ? received_of(origin)->intake : NULL;
    if (from && strcmp(from->set->name, route->set->name) == 0 &&
        strcmp(from->queue->flow->name, route->output->flow->name) == 0)
        return received_of(origin)->epoch;
    return atomic_load_explicit(&route->set->epoch, memory_order_relaxed);
}

static int admit(void *arg, parcel_error *error)
{
    const struct order *order = arg;
    if (order->origin && received_was_cleared(order->origin))
        return fail(error, PARCEL_ECANCELED, "the item's route was cleared");
    int status = choose_feeds(order, error);
    if (status < 0)
        return status;
    struct route *only_route = order->output->only_route;
    if (only_route && !order->origin && journal_takes(order->item) &&
        journal_send(only_route->chosen, order->item))
        return 0;
    struct shipment *shipment = shipment_create(order, order->output->bound_count);
    if (!shipment)
        return fail_plainly(error, PARCEL_ENOMEM);
    struct delivery *delivery = shipment->deliveries;
    list_each (node, &order->output->routes) {
        struct route *route = container_of(node, struct route, in_output);
        if (!route->is_bound)
            continue;
        *delivery = (struct delivery){.shipment = shipment,
                                      .epoch = epoch_for(route, order->origin),
                                      .is_redelivered = order->item->flags & PARCEL_REDELIVERED};
        route->counters.sent++;
        feed_add(route->chosen, delivery++);
        feed_pump(route->chosen);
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
static bool send_straight(parcel_output *output, const parcel_item *item)
{
    parcel_flow *flow = output->flow;
    flow_lock(flow);
    struct feed *feed = flow->fate.code == 0 ? output->only_feed : NULL;
    bool is_sent = feed && feed_has_room(feed) && journal_send(feed, item);
    flow_unlock(flow);
    return is_sent;
}

__attribute__((noinline)) static int send_slowly(parcel_output *output, const parcel_item *item,
                                                 int timeout_ms, parcel_error *error)
{
    size_t chunk_bytes = 0;
    if (measure(item, &chunk_bytes, error) < 0)
        return PARCEL_EINVAL;
    struct order order = {output, item, NULL, has_completion(&item->completion) ? 0 : chunk_bytes};
    return flow_await(output->flow, admit, &order, timeout_ms, error);
}

__attribute__((flatten)) int parcel_flow_send(parcel_output *output, const parcel_item *item,
                                              int timeout_ms, parcel_error *error)
{
    bool is_usual = journal_takes(item) && item->body && !(item->flags & ~PARCEL_REDELIVERED) &&
                    flow_is_zeroed(item->reserved);
    return likely(is_usual && send_straight(output, item))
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
    return flow_await(output->flow, admit, &(struct order){output, item, item, 0}, timeout_ms,
                      error);
}

/* ---- Reporting ---- */

parcel_item shipment_item(const struct shipment *shipment)
{
    return (parcel_item){.key = shipment->key,
                         .body = shipment->body,
                         .body_size = shipment->body_size,
                         .chunks = shipment->chunks,
                         .chunk_count = shipment->chunk_count,
                         .completion = shipment->completion,
                         .producer = shipment->output->flow->member,
                         .hops = shipment->hops};
}

static void shipment_destroy(struct shipment *shipment)
{
    list_remove(&shipment->in_flow);
    if (shipment->failure)
        free(shipment->failure);
    flow_give(shipment->output->flow, shipment, shipment->size);
}

/* A failure is told while the port still has the chunks only if a `release` can follow. */
static void review(struct shipment *shipment)
{
    parcel_flow *flow = shipment->output->flow;
    bool has_callback =
        has_completion(&shipment->completion) || shipment->origin || shipment->status != 0;
    bool has_early_news = shipment->status != 0 && !shipment->is_reported && !shipment->origin &&
                          (shipment->completion.release || !shipment->completion.done);
    if (shipment->pending > 0 || (shipment->holds > 0 && !has_early_news))
        return;
    if (likely(!has_callback)) {
        shipment_destroy(shipment);
        return;
    }
    list_append_once(&flow->due, &shipment->in_due);
    flow_tick_soon(flow);
}

void shipment_note_outcome(struct shipment *shipment, const parcel_error *failure)
{
    if (unlikely(failure) && shipment->status == 0) {
        shipment->status = failure->code;
        if ((shipment->failure = malloc(sizeof *failure)) != NULL)
            *shipment->failure = *failure;
    }
    shipment->pending--;
    review(shipment);
}

void shipment_let_go(struct shipment *shipment)
{
    shipment->holds--;
    review(shipment);
}

static void tell_outcome(const struct shipment *shipment, const parcel_error *failure)
{
    const parcel_output_spec *spec = &shipment->output->spec;
    parcel_item item = shipment_item(shipment);
    if (failure && spec->listener)
        spec->listener(&item, NULL, failure, spec->arg);
    if (shipment->completion.done)
        shipment->completion.done(failure, shipment->completion.arg);
    if (shipment->origin)
        received_end(shipment->origin, shipment->status, failure ? failure->text : NULL);
}

static void report(parcel_flow *flow, struct shipment *shipment)
{
    parcel_error plain;
    const parcel_error *failure = shipment->failure;
    if (shipment->status != 0 && !failure) {
        fail_plainly(&plain, shipment->status);
        failure = &plain;
    }
    bool is_news = !shipment->is_reported;
    bool is_last = shipment->holds == 0;
    bool is_heard =
        shipment->output->spec.listener || shipment->completion.done || shipment->origin;
    if (is_news && failure && !is_heard && failure->code != PARCEL_ECANCELED &&
        flow->unheard.code == 0)
        flow->unheard = *failure;
    shipment->is_reported = true;
    shipment->holds++;
    flow_enter_callback(flow);
    if (is_news)
        tell_outcome(shipment, failure);
    if (is_last && shipment->completion.release)
        shipment->completion.release(shipment->completion.arg);
    flow_leave_callback(flow);
    list_remove(&shipment->in_flow);
    if (is_last)
        shipment_destroy(shipment);
    else
        shipment_let_go(shipment);
}

void shipments_report(parcel_flow *flow)
{
    while (!list_empty(&flow->due))
        report(flow, container_of(list_pop(&flow->due), struct shipment, in_due));
}

void shipments_take_answer(parcel_flow *flow, parcel *p)
{
    struct trailer trailer;
    parcel_item answer;
    struct delivery *delivery = item_unwrap(p, &answer, &trailer)
                                    ? feeds_find_answered(flow, parcel_source(p), &trailer)
                                    : NULL;
    if (!delivery)
        return;
    struct shipment *shipment = delivery->shipment;
    const parcel_output_spec *spec = &shipment->output->spec;
    parcel_item item = shipment_item(shipment);
    parcel_error error;
    answer.key = item.key;
    answer.hops = 0;
    answer.flags |= delivery->is_redelivered ? PARCEL_REDELIVERED : 0;
    shipment->pending++; /* so that its outcome cannot overtake the answer */
    flow_enter_callback(flow);
    bool is_lost = shipment->origin && parcel_flow_answer(shipment->origin, &answer, 0, &error) < 0;
    if (!shipment->origin && spec->listener)
        spec->listener(&item, &answer, NULL, spec->arg);
    flow_leave_callback(flow);
    shipment_note_outcome(shipment, is_lost ? &error : NULL);
}

/* ---- Flushing ---- */

struct flush {
    parcel_flow *flow;
    uint64_t shipped;
};

static int is_flushed(void *arg, parcel_error *error)
{
    const struct flush *flush = arg;
    parcel_flow *flow = flush->flow;
    if (list_empty(&flow->shipments) ||
        container_of(flow->shipments.next, struct shipment, in_flow)->serial > flush->shipped)
        return 0;
    fail(error, PARCEL_EAGAIN, "items are unfinished");
    list_each (node, &flow->feeds) {
        const struct feed *feed = container_of(node, struct feed, in_flow);
        if (feed->load > 0)
            error_append(error, ", %zu in queue \"%s\"", feed->load, feed->queue);
    }
    return PARCEL_EAGAIN;
}

int parcel_flow_flush(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    flow_lock(flow);
    list_each (node, &flow->feeds)
        journal_unpack(container_of(node, struct feed, in_flow));
    struct flush flush = {flow, flow->shipped};
    flow_unlock(flow);
    if ((status = flow_await(flow, is_flushed, &flush, timeout_ms ? timeout_ms : 1, error)) < 0)
        return status;
    flow_lock(flow);
    status = flow->unheard.code;
    if (status < 0 && error)
        *error = flow->unheard;
    flow->unheard.code = 0;
    flow_unlock(flow);
    return status;
}
