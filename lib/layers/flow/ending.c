/* The producer's side of end of input. It goes through the store, and only once the output's items
 * have had their outcomes, so that no item can be redelivered behind it. eof.c reads it. */
#include "base/error.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <string.h>

static int write_producer(const parcel_output *output, size_t count, const char *state,
                          uint64_t deadline, parcel_error *error)
{
    char value[48];
    size_t size = (size_t)snprintf(value, sizeof value, "%zu %s", count, state);
    return parcel_store_set(output->flow->store, output_key(output, "producers").text, value, size,
                            milliseconds_until(deadline), error);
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
    return is_open ? write_producer(output, count, "open", deadline_after(timeout_ms), error)
                   : fail(error, PARCEL_ESTATE, "output \"%s\" has been ended", output->name);
}

static int has_none_pending(void *arg, parcel_error *error)
{
    const parcel_output *output = arg;
    list_each (const struct route, route, &output->routes, in_output)
        if (route_pending(route) > 0)
            return fail(error, PARCEL_EAGAIN, "%" PRIu64 " items on route \"%s\" are unfinished",
                        route_pending(route), route->name);
    return 0;
}

/* An empty `failure` is none. The claim goes last: a consumer that sees it gone must see why. */
static int publish_end(const parcel_output *output, const char *failure, uint64_t deadline,
                       parcel_error *error)
{
    parcel_flow *flow = output->flow;
    struct store_key key = flow_key(flow, "ends/%s", output->name);
    int status = 0;
    if (failure[0]) {
        status = parcel_store_set(flow->store, key.text, failure, strlen(failure),
                                  milliseconds_until(deadline), error);
    } else { /* another producer's failure stays */
        status = parcel_store_compare_set(flow->store, key.text, NULL, 0, "", 0,
                                          milliseconds_until(deadline), error);
        status = status == PARCEL_EDIFFERS ? 0 : status;
    }
    if (status == 0 && output->producers > 0)
        status = write_producer(output, output->producers, "ended", deadline, error);
    if (status == 0)
        status = parcel_store_delete(flow->store, output_key(output, "outputs").text,
                                     milliseconds_until(deadline), error);
    return status == PARCEL_ENOENT ? 0 : status;
}

static void advance(parcel_output *output, enum output_state state)
{
    flow_lock(output->flow);
    if (output->state < state) {
        output->state = state;
        routing_update(output->flow);
    }
    flow_unlock(output->flow);
}

int parcel_flow_end(parcel_output *output, const char *failure, int timeout_ms, parcel_error *error)
{
    parcel_flow *flow = output->flow;
    uint64_t deadline = deadline_after(timeout_ms);
    char text[TEXT_SIZE] = ""; /* a copy, since `failure` may be in `error` */
    if (failure)
        snprintf(text, sizeof text, "%.300s (from \"%s\")", failure, flow->member);
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    advance(output, OUTPUT_ENDING);
    if ((status = flow_await_until(flow, has_none_pending, output, deadline, error)) < 0 ||
        (status = publish_end(output, text, deadline, error)) < 0)
        return status;
    advance(output, OUTPUT_ENDED);
    parcel_push(flow->port);
    return 0;
}
