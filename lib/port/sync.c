/* The public functions for flush, barrier and drain. */
#include "base/clock.h"
#include "base/error.h"
#include "core/core.h"
#include "job/liveness/liveness.h"
#include "port/port.h"

/* How long a closing rank waits to hear that its goodbye arrived. Its parent may have gone. */
enum { COURTESY_MS = 200 };

static bool is_flushed(void *flush)
{
    return flush_is_over(flush);
}

static int flush_peer(parcel_port *port, parcel_peer peer, bool awaits_fetches, int timeout_ms,
                      parcel_error *error)
{
    struct flush flush;
    flush_begin(&flush, &port->context, peer, awaits_fetches);
    waiting_until(&port->waiting, is_flushed, &flush, timeout_ms);
    int status = flush_end(&flush, error);
    return peers_are_aborted(port->context.peers) ? peers_explain_abort(port->context.peers, error)
                                                  : status;
}

int port_flush(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error)
{
    return flush_peer(port, peer, false, timeout_ms, error);
}

static int check_may_flush(parcel_port *port, parcel_peer peer, parcel_error *error)
{
    int status = port_check_may_block(port, error);
    return status == 0 && peer != PARCEL_ALL_PEERS ? peers_check(port->context.peers, peer, error)
                                                   : status;
}

int parcel_flush(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error)
{
    int status = check_may_flush(port, peer, error);
    return status < 0 ? status : flush_peer(port, peer, false, timeout_ms, error);
}

int parcel_flush_fetches(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error)
{
    int status = check_may_flush(port, peer, error);
    return status < 0 ? status : flush_peer(port, peer, true, timeout_ms, error);
}

struct gathering {
    struct context *context;
    enum collective_kind kind;
};

static bool is_over(void *arg)
{
    const struct gathering *gathering = arg;
    return collective_is_over(gathering->context, gathering->kind);
}

static int run_collective(parcel_port *port, enum collective_kind kind, int timeout_ms,
                          parcel_error *error)
{
    int status = port_check_may_block(port, error);
    if (status < 0 || (status = collective_begin(&port->context, kind, error)) < 0)
        return status;
    waiting_until(&port->waiting, is_over, &(struct gathering){&port->context, kind}, timeout_ms);
    return collective_end(&port->context, kind, error);
}

int parcel_barrier(parcel_port *port, int timeout_ms, parcel_error *error)
{
    return run_collective(port, COLLECTIVE_BARRIER, timeout_ms, error);
}

int parcel_drain(parcel_port *port, int timeout_ms, parcel_error *error)
{
    return run_collective(port, COLLECTIVE_DRAIN, timeout_ms, error);
}

static bool may_leave(void *context)
{
    return collective_say_goodbye(context) != GOODBYE_NEEDED;
}

static bool has_left(void *context)
{
    return collective_say_goodbye(context) == GOODBYE_OVER;
}

int port_leave_job(parcel_port *port, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    actions_take_collectives(&port->context); /* to refuse them, if this rank never made a team */
    /* A lost rank cuts the drain short, and the survivors must still get our parcels. */
    port_flush(port, FLUSH_ALL_RANKS, timeout_ms, NULL);
    liveness_begin_closing(port->liveness);
    int status = run_collective(port, COLLECTIVE_CLOSE, milliseconds_until(deadline), error);
    if (status < 0 && status != PARCEL_EPEER)
        return status;
    if (!waiting_until(&port->waiting, may_leave, &port->context, milliseconds_until(deadline)) &&
        status == 0)
        return fail(
            error, PARCEL_ETIMEDOUT,
            "the job has drained, but the ranks next to this one did not confirm it in time");
    waiting_until(&port->waiting, has_left, &port->context,
                  milliseconds_until(min_u64(deadline, deadline_after(COURTESY_MS))));
    return status;
}
