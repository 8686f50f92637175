/* The public functions for options, counters and reports. */
#include "base/error.h"
#include "base/text.h"
#include "engine/dump.h"
#include "port/port.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

int parcel_version(void)
{
    return PARCEL_VERSION;
}

int parcel_set(parcel_port *port, const char *name, const char *value, parcel_error *error)
{
    if (!name || !value)
        return fail(error, PARCEL_EINVAL, "an option needs a name and a value");
    lock_acquire(&port->lock);
    int status = port->state == PORT_NEW ? options_set(&port->context.options, name, value, error)
                                         : fail(error, PARCEL_ESTATE,
                                                "options cannot change once the port has started");
    lock_release(&port->lock);
    return status;
}

/* Returns the length of what is not an option, as snprintf does; or -1 if it is not
 * one of those. */
static int describe(const parcel_port *port, const char *name, char *value, size_t size)
{
    if (text_is_word(name, "fabric"))
        return snprintf(value, size, "%s", port->fabric.summary[0] ? port->fabric.summary : "none");
    if (text_is_word(name, "nic"))
        return snprintf(value, size, "%s", port->fabric.home[0] ? port->fabric.home : "none");
    if (text_is_word(name, "fallback"))
        return snprintf(value, size, "%s", port->fallback.code ? port->fallback.text : "none");
    if (text_is_word(name, "launcher"))
        return snprintf(value, size, "%s", port->job.info.issuer);
    if (text_is_word(name, "address") && port->guest_address[0])
        return snprintf(value, size, "%s", port->guest_address);
    return text_is_word(name, "job") ? snprintf(value, size, "%016" PRIx64, port->job_id) : -1;
}

int parcel_get(parcel_port *port, const char *name, char *value, size_t size)
{
    if (!name || !value)
        return PARCEL_EINVAL;
    lock_acquire(&port->lock);
    int length = port_has_started(port) ? describe(port, name, value, size) : -1;
    int status = length < 0 ? options_get(&port->context.options, name, value, size) : 0;
    lock_release(&port->lock);
    return length >= 0 && (size_t)length >= size ? PARCEL_ETOOBIG : status;
}

static struct counters read_counters(parcel_port *port)
{
    struct counters counters = {0};
    if (port_has_started(port) && port->state != PORT_INHERITED)
        engine_read_counters(&port->context, &counters);
    return counters;
}

int parcel_counter(parcel_port *port, const char *name, uint64_t *value)
{
    char trimmed[64];
    if (!name || !value || !text_trim(name, trimmed, sizeof trimmed))
        return PARCEL_EINVAL;
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        if (text_is_word(trimmed, counter_names[counter].name)) {
            *value = read_counters(port).of[counter];
            return 0;
        }
    return PARCEL_EINVAL;
}

static void report_counters(parcel_port *port, FILE *out)
{
    struct counters counters = read_counters(port);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        fprintf(out, "  %-24s %12" PRIu64 "  %s\n", counter_names[counter].name,
                counters.of[counter], counter_names[counter].meaning);
}

/* It is written to memory first, since it is made under locks that a slow `out` must not hold. */
static void report_state(parcel_port *port, bool has_lanes, FILE *out)
{
    char *text = NULL;
    size_t size = 0;
    FILE *memory = port_has_started(port) ? open_memstream(&text, &size) : NULL;
    if (!memory) {
        fputs(port_has_started(port) ? "  out of memory\n" : "  the port has not started\n", out);
        return;
    }
    peers_describe(port->context.peers,
                   peers_need_fabric(port->context.peers) ? port->fabric.provider : "", memory);
    if (has_lanes) {
        dump_lanes(&port->context, memory);
        port_report_advice(port, memory);
    }
    fclose(memory);
    fwrite(text, 1, size, out);
    free(text);
}

static void report_advice(parcel_port *port, FILE *out)
{
    if (port_has_started(port))
        port_report_advice(port, out);
}

static void report_providers(const struct options *options, const struct ofi_request *request,
                             FILE *out)
{
    fprintf(out, "  local: %s\n",
            port_wants_local(options) ? "chosen for peers on this host"
                                      : "not the one that the provider option names");
    if (port_may_use_fabric(options))
        ofi_report(request, out);
}

/* A port that has not started has no topology yet, so the report loads its own. */
static void report_machine(parcel_port *port, const struct options *options, bool providers,
                           FILE *out)
{
    struct topology loaded = {0};
    struct topology *topology = port_has_started(port) ? &port->topology : &loaded;
    parcel_error error;
    struct ofi_request request = port_fabric_request(options, topology, 1);
    if (topology == &loaded && topology_load(&loaded, (unsigned)options->pollers, &error) < 0)
        fprintf(out, "  %s\n", error.text);
    else if (providers)
        report_providers(options, &request, out);
    else
        topology_report(topology, out);
    topology_destroy(&loaded);
}

int parcel_report(parcel_port *port, const char *topic, FILE *out)
{
    if (!topic || !out)
        return PARCEL_EINVAL;
    if (port->state == PORT_INHERITED)
        return PARCEL_ESTATE;
    lock_acquire(&port->lock);
    struct options options = port->context.options;
    /* The providers are chosen from what was asked for, which "local+tcp" is not. */
    if (text_is_word(topic, "providers") && port_has_started(port))
        options = port->asked;
    lock_release(&port->lock);
    if (text_is_word(topic, "options"))
        options_report(&options, out);
    else if (text_is_word(topic, "counters"))
        report_counters(port, out);
    else if (text_is_word(topic, "peers") || text_is_word(topic, "state"))
        report_state(port, text_is_word(topic, "state"), out);
    else if (text_is_word(topic, "advice"))
        report_advice(port, out);
    else if (text_is_word(topic, "providers") || text_is_word(topic, "topology"))
        report_machine(port, &options, text_is_word(topic, "providers"), out);
    else
        return PARCEL_EINVAL;
    return 0;
}
