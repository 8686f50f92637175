/* Resolves each route to its queues, and each queue to its member. */
#include "base/error.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* An output keeps the counters of this many routes that have been unbound. */
enum { MOST_UNBOUND_ROUTES = 64 };

static struct connection *connection_for(parcel_flow *flow, const char *name,
                                         const struct member_record *record)
{
    list_each (struct connection, connection, &flow->connections, in_flow)
        if (connection->record.serial == record->serial)
            return connection;
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    bool is_of_our_job = strcmp(record->job, flow->job) == 0;
    list_init(&connection->in_attempts);
    connection->flow = flow;
    connection->record = *record;
    connection->peer = is_of_our_job ? record->rank : PARCEL_NO_PEER;
    snprintf(connection->name, sizeof connection->name, "%s", name);
    fail(&connection->error, PARCEL_EAGAIN, "it is being connected to");
    if (record->version != FLOW_VERSION) {
        connection->peer = PARCEL_NO_PEER;
        fail(&connection->error, PARCEL_EREFUSED,
             "it speaks flow version %" PRIu64 ", and not version %d", record->version,
             FLOW_VERSION);
    } else if (!is_of_our_job && strcmp(record->address, "-") == 0) {
        fail(&connection->error, PARCEL_EREFUSED,
             "it is of another job, and its port has no listen option");
    }
    connection->retry_at = is_of_our_job || connection->error.code == PARCEL_EREFUSED ? NEVER : 0;
    list_append(&flow->connections, &connection->in_flow);
    return connection;
}

static struct sender *sender_for(struct route *route, struct connection *connection,
                                 const char *queue, uint64_t serial)
{
    parcel_flow *flow = route->output->flow;
    list_each (struct sender, sender, &route->streams, in_route) {
        if (sender->serial == serial && sender->set == route->set) {
            list_remove(&sender->in_route); /* so that the next queue's is at the front */
            list_append(&route->streams, &sender->in_route);
            return sender;
        }
    }
    struct sender *sender = malloc(sizeof *sender);
    if (!sender)
        return NULL;
    *sender = (struct sender){.flow = flow,
                              .connection = connection,
                              .route = route,
                              .set = route->set,
                              .serial = serial,
                              .name_hash = name_key(queue)};
    snprintf(sender->queue, sizeof sender->queue, "%s", queue);
    list_init(&sender->unsent);
    list_init(&sender->sent);
    list_init(&sender->in_batching);
    list_append(&flow->senders, &sender->in_flow);
    list_append(&route->streams, &sender->in_route);
    connection->users++;
    sender->set->references++;
    return sender;
}

/* A queue that is not declared, or whose member is silent, is left out. False if memory is short.
 */
static bool resolve_queue(struct route *route, const char *name)
{
    parcel_flow *flow = route->output->flow;
    struct queue_record queue;
    struct member_record member;
    if (!parse_queue(table_get(&flow->table, "names/%s", name), &queue) ||
        !parse_member(table_get(&flow->table, "members/%s", queue.member), &member) ||
        table_get(&flow->table, "facts/%s,%" PRIu64 "/%d", queue.member, member.serial,
                  FACT_SILENT))
        return true;
    struct connection *connection = connection_for(flow, queue.member, &member);
    struct sender *sender = connection ? sender_for(route, connection, name, queue.serial) : NULL;
    struct sender **senders =
        sender ? realloc(route->senders, (route->sender_count + 1) * sizeof(struct sender *))
               : NULL;
    if (!senders)
        return false;
    route->senders = senders;
    senders[route->sender_count++] = sender;
    sender->is_routed = true;
    return true;
}

static bool resolve_route(struct route *route)
{
    parcel_flow *flow = route->output->flow;
    const struct table *table = &flow->table;
    struct route_record bound;
    bool was_bound = route->is_bound;
    route->is_bound = route->output->state != OUTPUT_ENDED &&
                      parse_route(table_get(table, "routes/%s", route->name), &bound) &&
                      strcmp(bound.output, route->output->name) == 0;
    if (route->is_bound) {
        route->record = bound;
    } else if (was_bound) { /* so that the last in the list are the ones to forget */
        list_remove(&route->in_output);
        list_prepend(&route->output->routes, &route->in_output);
    }
    list_each (struct sender, sender, &route->streams, in_route)
        sender->is_routed = false;
    route->sender_count = 0;
    /* One that is unbound is resolved only for as long as its items may need another queue. */
    if (route_is_unused(route))
        return true;
    struct set *old_set = route->set;
    route->set = set_acquire(flow, route->record.set);
    set_release(old_set);
    route->is_paused = table_get(table, "paused/%s", route->record.set) != NULL;
    route->policy = parse_group(table_get(table, "names/%s", route->record.target));
    if (!route->set || route->policy == 0)
        return route->set && resolve_queue(route, route->record.target);
    table_each (join, table, "joins/%s/", route->record.target)
        if (!resolve_queue(route, join.name))
            return false;
    free(route->candidates);
    route->candidates = calloc(route->sender_count + 1, sizeof *route->candidates);
    return route->candidates != NULL;
}

static void route_destroy(struct route *route)
{
    list_remove(&route->in_output);
    list_remove(&route->in_stale);
    set_release(route->set);
    free(route->senders);
    free(route->candidates);
    free(route);
}

static void sum_up(parcel_output *output)
{
    const struct route *only = NULL;
    size_t unused = 0;
    output->bound_count = 0;
    output->is_paused = false;
    list_each (struct route, route, &output->routes, in_output) {
        only = route->is_bound ? route : only;
        output->bound_count += route->is_bound;
        output->is_paused |= route->is_bound && route->is_paused;
        if (!route->is_bound && list_empty(&route->streams) && !list_linked(&route->in_stale) &&
            ++unused > MOST_UNBOUND_ROUTES)
            route_destroy(route);
    }
    bool is_direct = only && output->bound_count == 1 && only->policy == 0 &&
                     only->sender_count == 1 && !only->is_paused && output->state == OUTPUT_OPEN;
    output->only_sender = is_direct ? only->senders[0] : NULL;
    room_note_output(output);
}

/* An unbound route is in no index, so it stays stale until its items have had their outcomes. */
void routing_update(parcel_flow *flow)
{
    struct list due;
    list_move(&due, &flow->stale_routes);
    while (!list_empty(&due)) {
        struct route *route = container_of(list_pop(&due), struct route, in_stale);
        if (flow->error.code != 0)
            continue;
        if (!resolve_route(route)) {
            flow_fail(flow, PARCEL_ENOMEM, "the flow ran out of memory");
            continue;
        }
        senders_review_route(route);
        if (!route->is_bound && !route_is_unused(route))
            list_append(&flow->stale_routes, &route->in_stale);
        if (list_empty(&due) ||
            container_of(due.next, struct route, in_stale)->output != route->output)
            sum_up(route->output);
    }
}

parcel_output *routing_find_output(const parcel_flow *flow, const char *name)
{
    struct hash_node *node = hash_table_find(&flow->outputs_by_name, name_key(name));
    while (node && strcmp(container_of(node, parcel_output, by_name)->name, name) != 0)
        node = hash_table_find_next(node);
    return node ? container_of(node, parcel_output, by_name) : NULL;
}

void routing_note_route(parcel_flow *flow, const char *route_name, const char *output_name)
{
    parcel_output *output = routing_find_output(flow, output_name);
    if (!output || output->state == OUTPUT_OPENING)
        return;
    list_each (struct route, route, &output->routes, in_output) {
        if (strcmp(route->name, route_name) == 0) {
            list_append_once(&flow->stale_routes, &route->in_stale);
            return;
        }
    }
    struct route *route = calloc(1, sizeof *route);
    if (!route) {
        flow_fail(flow, PARCEL_ENOMEM, "the flow ran out of memory");
        return;
    }
    route->output = output;
    snprintf(route->name, sizeof route->name, "%s", route_name);
    list_init(&route->streams);
    list_append(&output->routes, &route->in_output);
    list_append(&flow->stale_routes, &route->in_stale);
}

void routing_note_target(parcel_flow *flow, const char *target)
{
    table_each (route, &flow->table, "to/%s/", target)
        routing_note_route(flow, route.name, route.value);
}

void routing_note_output(parcel_output *output)
{
    table_each (route, &output->flow->table, "from/%s/", output->name)
        routing_note_route(output->flow, route.name, output->name);
}

void routing_note_all(parcel_flow *flow)
{
    list_each (parcel_output, output, &flow->outputs, in_flow)
        list_each (struct route, route, &output->routes, in_output)
            list_append_once(&flow->stale_routes, &route->in_stale);
}

void routing_destroy(parcel_flow *flow)
{
    list_each (parcel_output, output, &flow->outputs, in_flow) {
        list_each (struct route, route, &output->routes, in_output)
            route_destroy(route);
        hash_table_remove(&flow->outputs_by_name, &output->by_name);
        free(output);
    }
}
