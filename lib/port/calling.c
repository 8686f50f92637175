/* The public functions for calls, and waiting for one on top of them. */
#include "base/clock.h"
#include "base/error.h"
#include "port/port.h"

struct attempt {
    struct engine *engine;
    const parcel_message *request;
    struct call_terms terms;
    parcel_call_id *id;
    parcel_error *error;
    int status;
};

static bool is_answered(void *arg)
{
    struct attempt *attempt = arg;
    attempt->status =
        calls_start(attempt->engine, attempt->request, attempt->terms, attempt->id, attempt->error);
    return attempt->status != PARCEL_EAGAIN;
}

int parcel_call(parcel_port *port, const parcel_message *request, int reply_timeout_ms,
                parcel_reply_handler *handler, void *arg, parcel_call_id *id, int timeout_ms,
                parcel_error *error)
{
    int status =
        timeout_ms == 0 ? port_check_running(port, error) : port_check_may_block(port, error);
    if (status < 0)
        return status;
    struct attempt attempt = {&port->engine, request, {reply_timeout_ms, handler, arg},
                              NULL,          error,   0};
    attempt.id = id;
    if (likely(is_answered(&attempt)) ||
        (timeout_ms != 0 && waiting_until(&port->waiting, is_answered, &attempt, timeout_ms)))
        return attempt.status;
    return port_explain_no_room(request, timeout_ms, error);
}

int parcel_cancel(parcel_port *port, parcel_call_id id)
{
    return port_has_started(port) ? calls_cancel(&port->engine, id) : PARCEL_ESTATE;
}

struct awaited_call {
    struct engine *engine;
    const parcel_message *request;
    uint64_t deadline;
    parcel **reply;
    parcel_error *error;
    int status, outcome; /* of sending the request, and of the call */
    atomic_bool is_over;
};

static void take_reply(parcel *reply, const parcel_error *failure, void *arg)
{
    struct awaited_call *call = arg;
    call->outcome = failure ? failure->code : 0;
    if (failure && call->error)
        *call->error = *failure;
    if (reply && call->reply && (*call->reply = parcel_keep(reply)) == NULL)
        call->outcome = fail_plainly(call->error, PARCEL_ENOMEM);
    atomic_store_explicit(&call->is_over, true, memory_order_release);
}

static bool is_accepted_or_refused(void *arg)
{
    struct awaited_call *call = arg;
    call->status =
        calls_start(call->engine, call->request,
                    (struct call_terms){milliseconds_until(call->deadline), take_reply, call}, NULL,
                    call->error);
    return call->status != PARCEL_EAGAIN;
}

static bool is_over(void *call)
{
    return atomic_load(&((struct awaited_call *)call)->is_over);
}

int parcel_call_wait(parcel_port *port, const parcel_message *request, parcel **reply,
                     int timeout_ms, parcel_error *error)
{
    if (reply)
        *reply = NULL;
    int status = port_check_may_block(port, error);
    if (status < 0)
        return status;
    struct awaited_call call = {&port->engine, request, deadline_after(timeout_ms),
                                reply,         error,   .is_over = false};
    if (!waiting_until(&port->waiting, is_accepted_or_refused, &call, timeout_ms))
        return port_explain_no_room(request, timeout_ms, error);
    if (call.status < 0)
        return call.status;
    /* The call's own deadline ends this wait, and its handler must have run before we return. */
    waiting_until(&port->waiting, is_over, &call, PARCEL_FOREVER);
    return call.outcome;
}
