/* The public functions that make progress or wait. */
#include "base/clock.h"
#include "base/error.h"
#include "port/port.h"
#include "sync/collective.h"
#include "sync/flush.h"

/* How long a closing rank waits to hear that its goodbye arrived. Its parent may have gone. */
enum { COURTESY_MS = 200 };

/* ---- Progress ---- */

struct news {
    parcel_port *port;
    uint64_t mark;
    unsigned wakes;
};

static int why_stopped(const parcel_port *port)
{
    return peers_are_aborted(port->context.peers) ? PARCEL_EABORTED : PARCEL_ESTOPPED;
}

static bool take_wake(parcel_port *port)
{
    return atomic_load(&port->is_woken) && atomic_exchange(&port->is_woken, false);
}

static bool has_news(void *arg)
{
    struct news *news = arg;
    parcel_port *port = news->port;
    return waiting_mark(&port->waiting, waiting_all_lanes(&port->waiting)) != news->mark ||
           take_wake(port) || atomic_load(&port->wakes) != news->wakes ||
           atomic_load(&port->is_stopped);
}

int parcel_progress(parcel_port *port, int timeout_ms)
{
    int status = port_check_may_block(port, NULL);
    if (status < 0)
        return status;
    struct waiting *waiting = &port->waiting;
    struct news news = {port, waiting_mark(waiting, waiting_all_lanes(waiting)),
                        atomic_load(&port->wakes)};
    bool got_on =
        waiting_pass(waiting, waiting_all_lanes(waiting), true) ||
        (timeout_ms == 0 ? has_news(&news) : waiting_until(waiting, has_news, &news, timeout_ms));
    return atomic_load(&port->is_stopped) ? why_stopped(port) : got_on;
}

struct condition {
    parcel_port *port;
    bool (*until)(void *arg);
    void *arg;
    bool holds;
};

static bool holds_or_stopped(void *arg)
{
    struct condition *condition = arg;
    condition->holds = condition->until && condition->until(condition->arg);
    return condition->holds || atomic_load(&condition->port->is_stopped);
}

int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error)
{
    int status = port_check_may_block(port, error);
    if (status < 0)
        return status;
    struct condition condition = {port, until, arg, false};
    if (atomic_load(&port->is_stopped))
        waiting_pass(&port->waiting, waiting_all_lanes(&port->waiting), true);
    if (!waiting_until(&port->waiting, holds_or_stopped, &condition, timeout_ms))
        return fail(error, PARCEL_ETIMEDOUT,
                    "timed out after %d ms waiting for the caller's condition", timeout_ms);
    if (condition.holds)
        return 0;
    return peers_are_aborted(port->context.peers) ? peers_explain_abort(port->context.peers, error)
                                                  : fail_plainly(error, PARCEL_ESTOPPED);
}

void parcel_wake(parcel_port *port)
{
    atomic_store(&port->is_woken, true);
    atomic_fetch_add(&port->wakes, 1);
    sleepers_ring_all(&port->waiting.sleepers);
}

void parcel_stop(parcel_port *port)
{
    atomic_store(&port->is_stopped, true);
    parcel_wake(port);
}

void parcel_abort(parcel_port *port, const char *reason)
{
    if (!port_has_started(port))
        return;
    peers_abort(port->context.peers, reason ? reason : "no reason was given");
    parcel_stop(port);
}

int parcel_descriptor(parcel_port *port)
{
    return port_is_running(port) ? descriptor_open(&port->descriptor, &port->waiting)
                                 : PARCEL_ESTATE;
}

int parcel_arm(parcel_port *port)
{
    int status =
        port_is_running(port) ? descriptor_arm(&port->descriptor, &port->waiting) : PARCEL_ESTATE;
    return status == 0 && take_wake(port) ? PARCEL_EAGAIN : status;
}

/* ---- Flush, barrier and drain ---- */

static bool is_flushed(void *flush)
{
    return flush_is_over(flush);
}

int port_flush(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error)
{
    struct flush flush;
    flush_begin(&flush, &port->context, peer);
    waiting_until(&port->waiting, is_flushed, &flush, timeout_ms);
    int status = flush_end(&flush, error);
    return peers_are_aborted(port->context.peers) ? peers_explain_abort(port->context.peers, error)
                                                  : status;
}

int parcel_flush(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error)
{
    int status = port_check_may_block(port, error);
    if (status == 0 && peer != PARCEL_ALL_PEERS)
        status = peers_check(port->context.peers, peer, error);
    return status < 0 ? status : port_flush(port, peer, timeout_ms, error);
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
    /* A lost rank cuts the drain short, and the survivors must still get our parcels. */
    port_flush(port, FLUSH_ALL_RANKS, timeout_ms, NULL);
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
