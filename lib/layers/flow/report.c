/* Counters, and the wiring for people. */
#include "base/text.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Prints every counter to `out`, or else adds up those that have the name `wanted`. */
struct reading {
    FILE *out;
    const char *wanted;
    uint64_t sum; /* over the queues or outputs that have had the name */
    bool is_found;
};

static void visit(const char *kind, const char *subject, const char *counter, uint64_t value,
                  struct reading *reading)
{
    char name[2 * NAME_SIZE];
    snprintf(name, sizeof name, "%s/%s/%s", kind, subject, counter);
    if (reading->out) {
        fprintf(reading->out, "%s %" PRIu64 "\n", name, value);
    } else if (strcmp(name, reading->wanted) == 0) {
        reading->sum += value;
        reading->is_found = true;
    }
}

static void visit_counters(parcel_flow *flow, struct reading *reading)
{
    list_each (const parcel_queue, queue, &flow->queues, in_flow) {
        visit("queue", queue->name, "received", queue->counters.received, reading);
        visit("queue", queue->name, "finished", queue->counters.finished, reading);
        visit("queue", queue->name, "cleared", queue->counters.cleared, reading);
        visit("queue", queue->name, "held", queue->counters.held, reading);
    }
    list_each (parcel_output, output, &flow->outputs, in_flow)
        list_each (const struct route, route, &output->routes, in_output) {
            const struct route_counters *counts = &route->counters;
            visit("route", route->name, "sent", counts->sent, reading);
            visit("route", route->name, "finished", counts->finished, reading);
            visit("route", route->name, "failed", counts->failed, reading);
            visit("route", route->name, "redelivered", counts->redelivered, reading);
            visit("route", route->name, "pending", route_pending(route), reading);
        }
}

int parcel_flow_counter(parcel_flow *flow, const char *name, uint64_t *value)
{
    struct reading reading = {.wanted = name};
    if (!name || !value)
        return PARCEL_EINVAL;
    flow_lock(flow);
    visit_counters(flow, &reading);
    flow_unlock(flow);
    *value = reading.sum;
    return reading.is_found ? 0 : PARCEL_EINVAL;
}

static void print_queue(const struct table *table, const char *name, FILE *out)
{
    struct queue_record queue;
    if (parse_queue(table_get(table, "names/%s", name), &queue))
        fprintf(out, "    queue %s: depth %" PRIu64 ", of member %s\n", name, queue.depth,
                queue.member);
    else
        fprintf(out, "    %s is not declared\n", name);
}

static void print_target(const struct table *table, const char *name, FILE *out)
{
    int policy = parse_group(table_get(table, "names/%s", name));
    if (policy == 0) {
        print_queue(table, name, out);
        return;
    }
    fprintf(out, "    %s%s\n", format_group(policy),
            table_has_prefix(table, "joins/%s/", name) ? ":" : ", with no members");
    table_each (join, table, "joins/%s/", name)
        print_queue(table, join.name, out);
}

static void print_producers(const struct table *table, const char *output, FILE *out)
{
    table_each (at, table, "outputs/%s/", output) {
        struct producer_record producer = parse_producer(at.name, at.value);
        const char *gone = member_has(table, at.name, FACT_CLOSED) ? "closed" : "lost";
        const char *open = member_is_live(table, at.name) ? "open" : gone;
        fprintf(out, "    producer %s: %s%s%s\n", producer.member,
                producer.is_open ? open : "ended", producer.failure[0] ? " with a failure: " : "",
                producer.failure);
    }
}

static void print_routes(const struct table *table, FILE *out)
{
    if (!table_has_prefix(table, "routes/"))
        fputs("no routes are bound\n", out);
    table_each (at, table, "routes/") {
        struct route_record route;
        if (!parse_route(at.value, &route))
            continue;
        fprintf(out, "route %s: %s -> %s; on a loss, %s%s%s%s\n", at.name, route.output,
                route.target, route.redelivers ? "redeliver" : "fail",
                route.set[0] ? "; in set " : "", route.set,
                table_get(table, "paused/%s", route.set) ? ", paused" : "");
        print_target(table, route.target, out);
        print_producers(table, route.output, out);
    }
}

int parcel_flow_report(parcel_flow *flow, const char *topic, FILE *out)
{
    char *text = NULL;
    size_t size = 0;
    bool is_routes = topic && text_is_word(topic, "routes");
    if (!out || !topic || (!is_routes && !text_is_word(topic, "counters")))
        return PARCEL_EINVAL;
    FILE *memory = open_memstream(&text, &size); /* a slow `out` must not hold the lock */
    if (!memory)
        return PARCEL_ENOMEM;
    flow_lock(flow);
    if (is_routes)
        print_routes(&flow->table, memory);
    else
        visit_counters(flow, &(struct reading){.out = memory});
    flow_unlock(flow);
    fclose(memory);
    fwrite(text, 1, size, out);
    free(text);
    return 0;
}
