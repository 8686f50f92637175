/* The public functions for options and counters. */
#include "base/error.h"
#include "base/text.h"

#include "port/port.h"

#include <inttypes.h>

#include <string.h>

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
    return text_is_word(name, "job") ? snprintf(value, size, "%016" PRIx64, port->job.plan.id) : -1;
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

struct counters port_read_counters(parcel_port *port)
{
    struct counters counters = {0};
    if (port_has_started(port) && port->state != PORT_INHERITED)
        context_read_counters(&port->context, &counters);
    return counters;
}

int parcel_counter(parcel_port *port, const char *name, uint64_t *value)
{
    char trimmed[64];
    if (!name || !value || !text_trim(name, trimmed, sizeof trimmed))
        return PARCEL_EINVAL;
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        if (text_is_word(trimmed, counter_names[counter].name)) {
            *value = port_read_counters(port).of[counter];
            return 0;
        }
    return PARCEL_EINVAL;
}
