/* The public functions for peers from outside the job. */
#include "base/clock.h"
#include "base/error.h"
#include "core/core.h"
#include "port/port.h"

#include <inttypes.h>

/* A parcel_connect. */
struct dial {
    parcel_port *port;
    struct join_request *request;
    uint64_t flags, deadline;
};

static bool is_over(void *arg)
{
    const struct dial *dial = arg;
    return liveness_request_is_over(dial->request) || peers_are_aborted(dial->port->context.peers);
}

static bool is_over_or_on_trial(void *dial)
{
    return is_over(dial) || liveness_guest_on_trial(((struct dial *)dial)->request);
}

static void await(struct dial *dial, bool (*until)(void *arg), uint64_t deadline)
{
    if (dial->flags & PARCEL_NO_PROGRESS)
        waiting_aside(&dial->port->waiting, until, dial, milliseconds_until(deadline));
    else
        waiting_until(&dial->port->waiting, until, dial, milliseconds_until(deadline));
}

/* Returns 1 once a probe has been answered, and fails if the guest has ended. */
static int check_way(struct lane *lane, parcel_peer guest, bool probes)
{
    struct stream *stream = NULL;
    lane_lock(lane);
    int status = stream_open(lane, guest, 0, STREAM_PARCELS, &stream, NULL);
    if (status == 0 && stream->connection->answers > 0)
        status = 1;
    else if (status == 0 && probes)
        stream->link->methods->probe(stream->link, stream->connection->address);
    lane_unlock(lane);
    return status;
}

/* Half of the caller's time is left for another try. */
static bool fabric_reaches(struct dial *dial, parcel_peer guest)
{
    enum { CHECKS_PER_PROBE = 100 };
    uint64_t now = clock_now();
    uint64_t end = now + min_u64(LIVENESS_TRIAL_TIME, time_until(dial->deadline, now) / 2);
    int status = 0;
    for (unsigned checks = 0; status == 0 && clock_now() < end && !is_over(dial); checks++) {
        status = check_way(dial->port->context.lanes, guest, checks % CHECKS_PER_PROBE == 0);
        if (status == 0)
            await(dial, is_over, clock_now() + MILLISECOND);
    }
    return status > 0;
}

static int join(parcel_port *port, const union net_address *where, const char *address,
                uint64_t flags, parcel_peer *peer, int timeout_ms, parcel_error *error)
{
    struct dial dial = {port, liveness_begin_request(port->liveness, where, address), flags,
                        deadline_after(timeout_ms)};
    if (!dial.request)
        return fail_plainly(error, PARCEL_ENOMEM);
    await(&dial, is_over_or_on_trial, dial.deadline);
    if (liveness_guest_on_trial(dial.request)) {
        bool works = fabric_reaches(&dial, liveness_guest_on_trial(dial.request));
        if (!works)
            log_line(&port->context.log, LOG_LEVEL_WARN,
                     "using tcp for %s, since %s does not reach it", net_print(where).text,
                     port->fabric.summary);
        liveness_end_trial(port->liveness, dial.request, works);
        await(&dial, is_over, dial.deadline);
    }
    int status = liveness_collect_request(port->liveness, dial.request, peer, error);
    return peers_are_aborted(port->context.peers) ? peers_explain_abort(port->context.peers, error)
                                                  : status;
}

int parcel_connect(parcel_port *port, const char *address, uint64_t flags, parcel_peer *peer,
                   int timeout_ms, parcel_error *error)
{
    union net_address where;
    int status = port_check_may_block(port, error);
    if (status == 0 && (!address || !peer || flags & ~PARCEL_NO_PROGRESS))
        return fail(error, PARCEL_EINVAL,
                    "connecting needs an address, known flags, and a place for the peer");
    if (status < 0 || (status = net_parse(address, &where, error)) < 0)
        return status;
    if (port->keyring && !net_is_loopback(&where) &&
        !credentials_are_secret(port->guest_credentials))
        return fail(error, PARCEL_EINVAL,
                    "with encrypt=on, connecting to %s needs an access_key or a certificate",
                    net_print(&where).text);
    if ((status = port_reach_out(port, &where, error)) < 0 ||
        (status = port_start_watching(port, error)) < 0)
        return status;
    return join(port, &where, address, flags, peer, timeout_ms, error);
}

struct parting {
    struct context *context;
    parcel_peer guest, busy;
};

static bool is_quiet(void *arg)
{
    struct parting *parting = arg;
    parting->busy = flush_first_busy_guest(parting->context, parting->guest);
    return parting->busy == PARCEL_NO_PEER;
}

int port_settle_with_guests(parcel_port *port, parcel_peer guest, int timeout_ms,
                            parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    struct parting parting = {&port->context, guest, PARCEL_NO_PEER};
    int status = port_flush(port, guest, timeout_ms, error);
    port->context.idle_waiters++;
    if (!waiting_until(&port->waiting, is_quiet, &parting, milliseconds_until(deadline)) &&
        status == 0)
        status =
            fail_peer(error, PARCEL_ETIMEDOUT, parting.busy,
                      "timed out waiting for calls, transfers or kept parcels of peer %" PRIu64,
                      parting.busy);
    port->context.idle_waiters--;
    return status;
}

int parcel_disconnect(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error)
{
    struct peer *guest = NULL;
    int status = port_check_may_block(port, error);
    if (status < 0 || (status = peers_hold(port->context.peers, peer, &guest, error)) < 0)
        return status;
    if (peer_is_guest(guest)) {
        status = port_settle_with_guests(port, peer, timeout_ms, error);
        peer_leave(guest);
        waiting_pass(&port->waiting, waiting_all_lanes(&port->waiting));
    } else {
        status = fail_peer(
            error, PARCEL_EINVAL, peer,
            "peer %" PRIu64 " is a rank of the job, and only parcel_close leaves that", peer);
    }
    peer_drop(guest);
    return status;
}

int parcel_peer_state(parcel_port *port, parcel_peer peer, parcel_error *error)
{
    return port_has_started(port) ? peers_check(port->context.peers, peer, error)
                                  : port_check_running(port, error);
}

/* A NIC would go on taking a lost peer's puts until the next progress. */
static void stop_one_sided(struct context *context)
{
    if (!context->lanes->endpoints[TRANSPORT_FABRIC].link->traits.has_one_sided)
        return;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        routes_review(lane);
        lane_unlock(lane);
    }
}

int parcel_evict(parcel_port *port, parcel_peer peer, const char *reason, parcel_error *error)
{
    struct peer *found = NULL;
    int status = port_check_running(port, error);
    if (status == 0 && peer == port->context.rank)
        return fail(error, PARCEL_EINVAL, "a port cannot evict itself; parcel_abort does that");
    if (status < 0 || (status = peers_hold(port->context.peers, peer, &found, error)) < 0)
        return status;
    peer_fail(found, "it was evicted: %.400s", reason ? reason : "no reason was given");
    if (found->transport == TRANSPORT_FABRIC && !peer_is_guest(found) && port->context.key_service)
        stop_one_sided(&port->context);
    peer_drop(found);
    return 0;
}
