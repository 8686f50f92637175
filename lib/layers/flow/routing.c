/* Resolves each route to its queues, and each queue to its member. */
#include "base/error.h"
#include "base/hash.h"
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
    list_each (struct sender, sender, &flow->senders, in_flow)
        if (sender->route == route && sender->serial == serial && sender->set == route->set)
            return sender;
    struct sender *sender = malloc(sizeof *sender);
    if (!sender)
        return NULL;
    *sender = (struct sender){.flow = flow,
                              .connection = connection,
                              .route = route,
                              .set = route->set,
                              .serial = serial,
                              .name_hash = hash_bytes(queue, strlen(queue))};
    snprintf(sender->queue, sizeof sender->queue, "%s", queue);
    list_init(&sender->unsent);
    list_init(&sender->sent);
    list_append(&flow->senders, &sender->in_flow);
    connection->users++;
    sender->set->references++;
    return sender;
}

/* A queue that is not declared is left out. False if memory is short. */
static bool resolve_queue(struct route *route, const char *name)
{
    parcel_flow *flow = route->output->flow;
    struct queue_record queue;
    struct member_record member;
    if (!parse_queue(table_get(&flow->table, "names/", name), &queue) ||
        !parse_member(table_get(&flow->table, "members/", queue.member), &member))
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
    char joins[2 * NAME_SIZE];
    route->sender_count = 0;
    /* One that is unbound is resolved only for as long as its items may need another queue. */
    if (route_is_unused(route))
        return true;
    struct set *old_set = route->set;
    route->set = set_acquire(flow, route->record.set);
    set_release(old_set);
    route->is_paused = table_get(&flow->table, "paused/", route->record.set) != NULL;
    route->policy = parse_group(table_get(&flow->table, "names/", route->record.target));
    if (!route->set || route->policy == 0)
        return route->set && resolve_queue(route, route->record.target);
    snprintf(joins, sizeof joins, "joins/%s/", route->record.target);
    for (const struct record *join = NULL; (join = table_next(&flow->table, joins, join)) != NULL;)
        if (!resolve_queue(route, join->key + strlen(joins)))
            return false;
    free(route->candidates);
    route->candidates = calloc(route->sender_count + 1, sizeof *route->candidates);
    return route->candidates != NULL;
}

/* False if memory is short. */
static bool add_route(parcel_output *output, const char *name)
{
    list_each (struct route, route, &output->routes, in_output)
        if (strcmp(route->name, name) == 0)
            return true;
    struct route *route = calloc(1, sizeof *route);
    if (route) {
        route->output = output;
        snprintf(route->name, sizeof route->name, "%s", name);
        list_append(&output->routes, &route->in_output);
    }
    return route != NULL;
}

static bool leads_from(const parcel_output *output, const char *value, struct route_record *route)
{
    return output->state != OUTPUT_ENDED && parse_route(value, route) &&
           strcmp(route->output, output->name) == 0;
}

static bool resolve_output(parcel_output *output)
{
    const struct table *table = &output->flow->table;
    struct route_record bound;
    for (const struct record *record = NULL;
         (record = table_next(table, "routes/", record)) != NULL;)
        if (leads_from(output, record->value, &bound) &&
            !add_route(output, record->key + strlen("routes/")))
            return false;
    const struct route *only = NULL;
    output->bound_count = 0;
    output->is_paused = false;
    list_each (struct route, route, &output->routes, in_output) {
        bool was_bound = route->is_bound;
        route->is_bound = leads_from(output, table_get(table, "routes/", route->name), &bound);
        if (route->is_bound) {
            route->record = bound;
            only = output->bound_count++ == 0 ? route : NULL;
        } else if (was_bound) { /* so that the last in the list are the ones to forget */
            list_remove(&route->in_output);
            list_prepend(&output->routes, &route->in_output);
        }
        if (!resolve_route(route))
            return false;
        output->is_paused |= route->is_bound && route->is_paused;
    }
    bool is_direct = only && only->policy == 0 && only->sender_count == 1 && !only->is_paused &&
                     output->state == OUTPUT_OPEN;
    output->only_sender = is_direct ? only->senders[0] : NULL;
    return true;
}

static void route_destroy(struct route *route)
{
    list_remove(&route->in_output);
    set_release(route->set);
    free(route->senders);
    free(route->candidates);
    free(route);
}

/* The senders of unused routes must have been collected. */
static void forget_old_routes(parcel_output *output)
{
    size_t unused = 0;
    list_each (struct route, route, &output->routes, in_output)
        if (route_is_unused(route) && ++unused > MOST_UNBOUND_ROUTES)
            route_destroy(route);
}

static bool update_outputs(parcel_flow *flow)
{
    list_each (struct sender, sender, &flow->senders, in_flow)
        sender->is_routed = false;
    list_each (parcel_output, output, &flow->outputs, in_flow)
        if (!resolve_output(output))
            return false;
    senders_review(flow);
    list_each (parcel_output, output, &flow->outputs, in_flow)
        forget_old_routes(output);
    room_note_change(flow);
    return true;
}

void routing_update(parcel_flow *flow)
{
    if (flow->error.code == 0 && !update_outputs(flow))
        flow_fail(flow, PARCEL_ENOMEM, "the flow ran out of memory");
}

void routing_destroy(parcel_flow *flow)
{
    list_each (parcel_output, output, &flow->outputs, in_flow) {
        list_each (struct route, route, &output->routes, in_output)
            route_destroy(route);
        free(output);
    }
}
