/* The public functions that make progress or wait. */
#include "core/core.h"

#include "base/clock.h"
#include "base/error.h"

#include "port/port.h"

#include <inttypes.h>

/* ---- Progress ---- */

struct news {
    parcel_port *port;
    struct lane_set lanes;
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
    return waiting_mark(&port->waiting, news->lanes) != news->mark || take_wake(port) ||
           atomic_load(&port->wakes) != news->wakes || atomic_load(&port->is_stopped);
}

OUT_OF_LINE static bool wait_for_news(parcel_port *port, struct lane_set lanes, int timeout_ms)
{
    struct news news = {port, lanes, waiting_mark(&port->waiting, lanes),
                        atomic_load(&port->wakes)};
    return waiting_pass(&port->waiting, lanes) ||
           waiting_run(&port->waiting,
                       &(struct wait){lanes, has_news, &news, {.in_callbacks = true}, timeout_ms});
}

/* A poll reads nothing that other lanes' threads write. */
static inline int progress(parcel_port *port, struct lane_set lanes, int timeout_ms)
{
    bool got_on = timeout_ms == 0 ? waiting_pass(&port->waiting, lanes) || take_wake(port)
                                  : wait_for_news(port, lanes, timeout_ms);
    return atomic_load(&port->is_stopped) ? why_stopped(port) : got_on;
}

OUT_OF_LINE static int progress_on_own_lanes(parcel_port *port, int timeout_ms)
{
    int status = port_check_may_block(port, NULL);
    return status < 0 ? status : progress(port, waiting_own_lanes(&port->waiting), timeout_ms);
}

OUT_OF_LINE static int end_busy_pass(parcel_port *port, bool got_on)
{
    waiting_unlock(&port->waiting, port->context.lanes, got_on);
    got_on = got_on || take_wake(port);
    return unlikely(atomic_load(&port->is_stopped)) ? why_stopped(port) : got_on;
}

/* A pass that gets nothing done has never left the lock. */
int parcel_progress(parcel_port *port, int timeout_ms)
{
    if (timeout_ms != 0 || unlikely(inside_callback || !port_is_running(port)) ||
        port->context.lane_count > 1)
        return progress_on_own_lanes(port, timeout_ms);
    struct lane *lane = port->context.lanes;
    if (unlikely(!biased_lock_enter_as_owner(&lane->lock)))
        return progress_on_own_lanes(port, 0);
    if (waiting_pass_locked(&port->waiting, lane))
        return end_busy_pass(port, true);
    if (unlikely(lane->armed || port->is_woken || port->is_stopped))
        return end_busy_pass(port, false);
    biased_lock_leave_as_owner(&lane->lock);
    return 0;
}

int parcel_progress_channel(parcel_port *port, uint32_t channel, int timeout_ms)
{
    int status = port_check_may_block(port, NULL);
    if (status < 0)
        return status;
    unsigned lane = channel % port->context.lane_count;
    homes_claim(&port->waiting.homes, lane);
    return progress(port, waiting_one_lane(&port->waiting, lane), timeout_ms);
}

/* ---- Waiting ---- */

int port_add_hints(const parcel_port *port, int status, parcel_error *error)
{
    if (status != PARCEL_ETIMEDOUT)
        return status;
    uint64_t unhandled = port->context.last_unhandled;
    if (unhandled > 0)
        error_append(
            error, "; this port has been sent parcels for action %" PRIu64 ", which had no handler",
            unhandled - 1);
    if (port->context.ranks == 1 && !port->guest_address[0] &&
        !peers_have_guests(port->context.peers))
        error_append(error,
                     "; this process is a job of one, since no launcher gave it other ranks");
    return status;
}

struct condition {
    parcel_port *port;
    bool (*until)(void *arg);
    void *arg;
    const parcel_peer *peers; /* that it depends on; NULL with a count is every rank */
    size_t peer_count;
    uint64_t ends_seen; /* of the port's peers, when those were last checked */
    uint64_t tests;
    bool holds;
    int status;
    parcel_error *error;
};

static bool has_lost_a_peer(struct condition *condition)
{
    struct peers *peers = condition->port->context.peers;
    uint64_t ends = peers_ended_count(peers);
    for (size_t i = 0;
         ends != condition->ends_seen && i < condition->peer_count && condition->status == 0; i++)
        condition->status =
            peers_check(peers, condition->peers ? condition->peers[i] : i, condition->error);
    condition->ends_seen = ends;
    return condition->status < 0;
}

/* A loss is looked for first, so that what the peer did before it went still counts. */
static bool is_decided(void *arg)
{
    struct condition *condition = arg;
    bool is_hopeless = condition->peer_count > 0 && has_lost_a_peer(condition);
    condition->tests++;
    condition->holds = condition->until && condition->until(condition->arg);
    return condition->holds || is_hopeless || atomic_load(&condition->port->is_stopped);
}

static int wait_for(struct condition *condition, int timeout_ms)
{
    parcel_port *port = condition->port;
    parcel_error *error = condition->error;
    if (atomic_load(&port->is_stopped))
        waiting_pass(&port->waiting, waiting_all_lanes(&port->waiting));
    if (!waiting_until(&port->waiting, is_decided, condition, timeout_ms))
        return port_add_hints(port,
                              fail(error, PARCEL_ETIMEDOUT,
                                   "timed out after %d ms waiting for the caller's condition",
                                   timeout_ms),
                              error);
    if (condition->tests == 1) /* so there has been no pass */
        waiting_push(&port->waiting);
    if (condition->holds || condition->status < 0)
        return condition->holds ? 0 : condition->status;
    return peers_are_aborted(port->context.peers) ? peers_explain_abort(port->context.peers, error)
                                                  : fail_plainly(error, PARCEL_ESTOPPED);
}

int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error)
{
    int status = port_check_may_block(port, error);
    return status < 0 ? status
                      : wait_for(&(struct condition){port, until, arg, .error = error}, timeout_ms);
}

int parcel_wait_on(parcel_port *port, const parcel_peer *peers, size_t count,
                   bool (*until)(void *arg), void *arg, int timeout_ms, parcel_error *error)
{
    int status = port_check_may_block(port, error);
    if (status < 0)
        return status;
    return wait_for(&(struct condition){port, until, arg, peers,
                                        peers ? count : port->context.ranks,
                                        .ends_seen = UINT64_MAX, .error = error},
                    timeout_ms);
}

void parcel_wake(parcel_port *port)
{
    atomic_store(&port->is_woken, true);
    atomic_fetch_add(&port->wakes, 1);
    if (port->state != PORT_INHERITED)
        sleepers_ring(&port->waiting.sleepers, RING_ALL);
}

void parcel_stop(parcel_port *port)
{
    atomic_store(&port->is_stopped, true);
    parcel_wake(port);
}

/* Returns whether the port is starting, and so has been told. */
static bool abort_start(parcel_port *port, const char *reason)
{
    lock_acquire(&port->lock);
    bool is_starting = port->state == PORT_STARTING;
    if (is_starting && !port->is_start_aborted) {
        fail(&port->abort_reason, PARCEL_EABORTED, "%s", reason);
        port->is_start_aborted = true;
    }
    lock_release(&port->lock);
    return is_starting;
}

void parcel_abort(parcel_port *port, const char *reason)
{
    reason = reason ? reason : "no reason was given";
    if (port->state == PORT_INHERITED ||
        (port->state == PORT_STARTING && abort_start(port, reason)) || !port_has_started(port))
        return;
    peers_abort(port->context.peers, reason);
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
