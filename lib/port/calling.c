/* The public functions for calls, and waiting for one on top of them. */
#include "base/clock.h"
#include "base/error.h"
#include "core/core.h"
#include "port/port.h"

struct call_attempt {
    struct attempt attempt;
    struct call_terms terms;
    parcel_call_id *id;
};

static int start_call(struct attempt *attempt)
{
    const struct call_attempt *call = container_of(attempt, struct call_attempt, attempt);
    return call_start(&attempt->port->context, attempt->message, &call->terms, call->id,
                      attempt->error);
}

int parcel_call(parcel_port *port, const parcel_message *request, int reply_timeout_ms,
                parcel_reply_handler *handler, void *arg, parcel_call_id *id, int timeout_ms,
                parcel_error *error)
{
    struct call_terms terms = {reply_timeout_ms, handler, .arg = arg};
    int status = port_may_send(port, timeout_ms)
                     ? call_start(&port->context, request, &terms, id, error)
                     : PARCEL_EAGAIN;
    if (likely(status != PARCEL_EAGAIN))
        return status;
    struct call_attempt call = {{start_call, port, request, error, 0}, terms, id};
    return port_send_when_there_is_room(&call.attempt, timeout_ms);
}

int parcel_cancel(parcel_port *port, parcel_call_id id)
{
    return port_has_started(port) && port->state != PORT_INHERITED ? call_cancel(&port->context, id)
                                                                   : PARCEL_ESTATE;
}

struct awaited_call {
    struct attempt attempt;
    uint64_t deadline;
    parcel **reply;
    int outcome;
    _Atomic uint64_t is_over;
};

static void take_reply(parcel *reply, const parcel_error *failure, void *arg)
{
    struct awaited_call *call = arg;
    call->outcome = failure ? failure->code : 0;
    if (failure && call->attempt.error)
        *call->attempt.error = *failure;
    if (reply && call->reply && (*call->reply = parcel_keep(reply)) == NULL)
        call->outcome = fail_plainly(call->attempt.error, PARCEL_ENOMEM);
    atomic_store_explicit(&call->is_over, 1, memory_order_release);
}

static int start_awaited_call(struct attempt *attempt)
{
    struct awaited_call *call = container_of(attempt, struct awaited_call, attempt);
    return call_start(
        &attempt->port->context, attempt->message,
        &(struct call_terms){milliseconds_until(call->deadline), take_reply, .arg = call}, NULL,
        attempt->error);
}

int parcel_call_wait(parcel_port *port, const parcel_message *request, parcel **reply,
                     int timeout_ms, parcel_error *error)
{
    if (reply)
        *reply = NULL;
    int status = port_check_may_block(port, error);
    struct awaited_call call = {{start_awaited_call, port, request, error, 0},
                                deadline_after(timeout_ms),
                                reply,
                                .is_over = 0};
    if (status < 0 || (status = port_send_when_there_is_room(&call.attempt, timeout_ms)) < 0)
        return status;
    /* The call's own deadline ends this wait, and its handler must have run before we return. */
    waiting_for_count(&port->waiting, &call.is_over, 1, PARCEL_FOREVER);
    return call.outcome;
}
