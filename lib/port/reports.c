/* parcel_report, and what parcel-info --attach is told. */
#include "base/attach.h"
#include "base/text.h"
#include "port/port.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>

enum { WATCHING_MS = 100 };

static void report_counters(parcel_port *port, FILE *out)
{
    struct counters counters = port_read_counters(port);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        fprintf(out, "  %-24s %12" PRIu64 "  %s\n", counter_names[counter].name,
                counters.of[counter], counter_names[counter].meaning);
}

static uint64_t passes_of(const struct context *context)
{
    uint64_t passes = 0;
    for (unsigned index = 0; index < context->lane_count; index++)
        passes += lane_pass(&context->lanes[index]);
    return passes;
}

/* Looks twice, a moment apart, to see what does not move. */
static void watch_for_progress(parcel_port *port, struct causes *causes)
{
    uint64_t passes = passes_of(&port->context);
    bool has_waiter = port->waiting.sleepers.count > 0;
    inspect_diagnose(&port->context, causes);
    poll(NULL, 0, WATCHING_MS);
    causes->count = 0;
    has_waiter |= port->waiting.sleepers.count > 0 || passes_of(&port->context) != passes;
    if (!has_waiter)
        causes_add(causes, CAUSE_NO_PROGRESS,
                   "is making no progress: no thread is in the library, so it is computing, or is "
                   "blocked in a callback or elsewhere");
}

static void report_causes(parcel_port *port, bool is_from_outside, bool is_ranked, FILE *out)
{
    struct causes *causes = calloc(1, sizeof *causes);
    if (!causes)
        return;
    if (is_from_outside)
        watch_for_progress(port, causes);
    inspect_diagnose(&port->context, causes);
    if (causes->count == 0)
        causes_add(causes, CAUSE_IDLE,
                   "has nothing stuck: if it waits, it is for a parcel that nobody has sent");
    for (const struct cause *cause = causes->of; cause < causes->of + causes->count; cause++)
        fprintf(out, "%c rank %" PRIu64 " %s.\n", is_ranked ? '0' + (int)cause->likelihood : ' ',
                port->context.rank, cause->text);
    free(causes);
}

static void report_trace(parcel_port *port, FILE *out)
{
    parcel_error error;
    if (port->context.options.trace[0] == '\0')
        fputs("  the trace option is not set\n", out);
    else if (timeline_write(&port->context, port->trace_path, port->job.plan.origin, clock_now(),
                            &error) < 0)
        fprintf(out, "  %s\n", error.text);
    else
        fprintf(out, "  the events so far are in %s\n", port->trace_path);
}

/* From STATE on, they need a port that has started. */
enum topic {
    OPTIONS,
    COUNTERS,
    PROVIDERS,
    TOPOLOGY,
    STATE,
    CAUSES,
    RANKED_CAUSES,
    PEERS,
    ADVICE,
    JSON,
    TRACE,
    TOPICS
};

/* It is written to memory first, since it is made under locks that a slow `out` must not hold. */
static void report_live(parcel_port *port, enum topic topic, bool is_from_outside, FILE *out)
{
    char *text = NULL;
    size_t size = 0;
    FILE *memory = port_has_started(port) ? open_memstream(&text, &size) : NULL;
    if (!memory) {
        fprintf(out, topic == JSON ? "{\"error\": \"%s\"}\n" : "  %s\n",
                port_has_started(port) ? "out of memory" : "the port has not started");
        return;
    }
    const char *provider =
        peers_need(port->context.peers, TRANSPORT_FABRIC) ? port->fabric.provider : "";
    if (topic == STATE || topic == CAUSES || topic == RANKED_CAUSES)
        report_causes(port, is_from_outside, topic == RANKED_CAUSES, memory);
    if (topic == STATE || topic == PEERS)
        peers_describe(port->context.peers, provider, memory);
    if (topic == STATE)
        inspect_describe_lanes(&port->context, memory);
    if (topic == ADVICE)
        port_report_advice(port, memory);
    if (topic == JSON)
        inspect_write_json(&port->context, provider, memory);
    if (topic == TRACE)
        report_trace(port, memory);
    fclose(memory);
    fwrite(text, 1, size, out);
    free(text);
}

/* A port that has not started has no topology yet, so the report loads its own. */
static void report_machine(parcel_port *port, const struct options *options, bool providers,
                           FILE *out)
{
    struct topology loaded = {0};
    struct topology *topology = port_has_started(port) ? &port->topology : &loaded;
    parcel_error error;
    if (topology == &loaded && topology_load(&loaded, (unsigned)options->pollers, &error) < 0)
        fprintf(out, "  %s\n", error.text);
    else if (providers)
        port_report_providers(options, topology, out);
    else
        topology_report(topology, out);
    topology_destroy(&loaded);
}

int port_report(parcel_port *port, const char *name, bool is_from_outside, FILE *out)
{
    static const char *const names[] = {
        "options", "counters", "providers", "topology", "state", "causes", ATTACH_RANKED_CAUSES,
        "peers",   "advice",   "json",      "trace"};
    enum topic topic = 0;
    while (topic < TOPICS && !text_is_word(name, names[topic]))
        topic++;
    if (topic == TOPICS || (topic == RANKED_CAUSES && !is_from_outside))
        return PARCEL_EINVAL;
    lock_acquire(&port->lock);
    /* The providers are chosen from what was asked for, which "local+tcp" is not. */
    struct options options =
        topic == PROVIDERS && port_has_started(port) ? port->asked : port->context.options;
    lock_release(&port->lock);
    if (topic == OPTIONS)
        options_report(&options, out);
    else if (topic == COUNTERS)
        report_counters(port, out);
    else if (topic < STATE)
        report_machine(port, &options, topic == PROVIDERS, out);
    else
        report_live(port, topic, is_from_outside, out);
    return 0;
}

int parcel_report(parcel_port *port, const char *topic, FILE *out)
{
    if (!topic || !out)
        return PARCEL_EINVAL;
    return port->state == PORT_INHERITED ? PARCEL_ESTATE : port_report(port, topic, false, out);
}
