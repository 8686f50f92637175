/* A port's life, apart from its start. */
#include "port/port.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"

#include <inttypes.h>
#include <stdlib.h>

static uint64_t host_now(struct host *host)
{
    (void)host;
    return clock_now();
}

static void host_wake(struct host *host)
{
    sleepers_ring(&container_of(host, parcel_port, host)->waiting.sleepers, RING_FOR_WORK);
}

static void host_wake_waiters(struct host *host)
{
    sleepers_ring_slowly(&container_of(host, parcel_port, host)->waiting.sleepers,
                         RING_FOR_CALLBACKS);
}

static bool host_push_after(struct host *host, unsigned lane, uint64_t delay)
{
    return pusher_set_timer(&container_of(host, parcel_port, host)->pusher, lane, delay);
}

/* The child has none of the port's threads, sockets or shared memory. */
static void disown(struct fork_hook *hook)
{
    parcel_port *port = container_of(hook, parcel_port, fork_hook);
    if (port->state != PORT_NEW || port->has_joined)
        port->state = PORT_INHERITED;
}

static void host_contacted(struct host *host, struct peer *rank, bool is_doubted)
{
    liveness_watch_rank(container_of(host, parcel_port, host)->liveness, rank, is_doubted);
}

static void host_peers_changed(struct host *host)
{
    parcel_port *port = container_of(host, parcel_port, host);
    port->waiting.homes.is_summoned = true;
    if (port->liveness)
        liveness_review(port->liveness);
}

parcel_port *parcel_create(void)
{
    parcel_port *port = aligned_alloc(_Alignof(parcel_port), sizeof *port);
    if (!port)
        return NULL;
    *port = (parcel_port){.host = {host_now, host_wake, 0, host_wake_waiters, host_push_after,
                                   host_contacted, host_peers_changed},
                          .attachment.listener = -1,
                          .fork_hook.in_child = disown};
    if (!context_init(&port->context, &port->host) ||
        (port->liveness = liveness_create(&port->context, &port->liveness_setup)) == NULL) {
        context_destroy(&port->context);
        free(port);
        return NULL;
    }
    waiting_init(&port->waiting, &port->context);
    fork_hook_add(&port->fork_hook);
    list_init(&port->regions);
    options_read_environment(&port->context.options, NULL); /* start reports what is wrong */
    return port;
}

int port_check_running(const parcel_port *port, parcel_error *error)
{
    if (likely(port_is_running(port)))
        return 0;
    if (port->state == PORT_INHERITED)
        return fail(error, PARCEL_ESTATE,
                    "the port belongs to the process that this one was forked from");
    return fail(error, PARCEL_ESTATE,
                port_has_started(port) ? "the port is closing" : "the port has not been started");
}

int port_check_may_block(const parcel_port *port, parcel_error *error)
{
    if (unlikely(inside_callback))
        return fail(error, PARCEL_ESTATE, "a blocking function cannot be called from a callback");
    return port_check_running(port, error);
}

/* Each is a whole line with its rank, since many ranks may share the stream. */
static void print_counters(parcel_port *port)
{
    struct counters counters = port_read_counters(port);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        fprintf(stderr, "parcel: rank %" PRIu64 ": %s %" PRIu64 "\n", port->context.rank,
                counter_names[counter].name, counters.of[counter]);
}

static void announce(parcel_port *port, parcel_event_kind kind)
{
    inside_callback = true;
    watchers_tell(&port->context.watchers, &(parcel_event){kind, PARCEL_NO_PEER, 0, NULL});
    inside_callback = false;
}

int parcel_close(parcel_port *port, int timeout_ms, parcel_error *error)
{
    if (!port)
        return 0;
    if (inside_callback || port->state == PORT_INHERITED)
        return port_check_may_block(port, error);
    uint64_t deadline = deadline_after(timeout_ms);
    if (port_is_running(port))
        announce(port, PARCEL_EVENT_CLOSING);
    int status = port_is_running(port) ? port_leave_job(port, timeout_ms, error) : 0;
    /* Ranks that have learnt of a loss in the drain all leave by agreement. */
    bool leaves_cleanly = status == 0 || status == PARCEL_EPEER;
    port->liveness_setup.is_leaving_early = status == PARCEL_EPEER;
    if (leaves_cleanly && peers_have_guests(port->context.peers)) {
        int settled = port_settle_with_guests(port, FLUSH_ALL_GUESTS, milliseconds_until(deadline),
                                              status == 0 ? error : NULL);
        status = status < 0 || settled == PARCEL_ENOACTION ? status : settled;
    }
    if (port_is_running(port) && port->context.options.print_counters)
        print_counters(port);
    pollers_stop(port);
    pusher_stop(&port->pusher);
    port_stop_answering(port);
    liveness_close(port->liveness, leaves_cleanly);
    hang_up(port->attachment.listener);
    if (port_is_running(port) && port->context.options.trace[0]) {
        int written = timeline_write(&port->context, port->trace_path, port->job.plan.origin,
                                     deadline, status == 0 ? error : NULL);
        status = status < 0 ? status : written;
    }
    if (port->state == PORT_NEW && port->has_joined)
        job_end_start(&port->job, false);
    port->liveness = NULL;
    if (port_is_running(port))
        port->state = PORT_CLOSING;
    descriptor_close(&port->descriptor, &port->waiting);
    context_shut(&port->context);
    announce(port, PARCEL_EVENT_CLOSED);
    if (port->rma)
        port->free_rma(port);
    context_destroy(&port->context);
    port_free_regions(port);
    waiting_destroy(&port->waiting);
    topology_destroy(&port->topology);
    store_free(port->store);
    job_leave(&port->job, deadline);
    port_close_keys(port);
    port_free_guest_links(port);
    fork_hook_remove(&port->fork_hook);
    free(port);
    return status;
}

parcel_peer parcel_rank(const parcel_port *port)
{
    return port_has_started(port)                           ? port->context.rank
           : port->state != PORT_FAILED && port->has_joined ? port->job.info.rank
                                                            : 0;
}

size_t parcel_ranks(const parcel_port *port)
{
    return port_has_started(port)                           ? port->context.ranks
           : port->state != PORT_FAILED && port->has_joined ? port->job.info.ranks
                                                            : 0;
}

parcel_action parcel_action_named(const char *name)
{
    uint64_t hash = hash_bytes(name, strlen(name));
    parcel_action action = (parcel_action)(hash ^ hash >> 32) | UINT32_C(1) << 31;
    if (strcmp(name, "parcel/collective") == 0)
        return WIRE_LAYER_ACTIONS;
    if (strncmp(name, "parcel/", strlen("parcel/")) == 0)
        return WIRE_LAYER_ACTIONS + WIRE_COLLECTIVE_ACTIONS +
               action % (UINT32_MAX - WIRE_LAYER_ACTIONS - WIRE_COLLECTIVE_ACTIONS);
    return action_is_of_library(action) ? action ^ UINT32_C(1) << 30 : action;
}

int parcel_on(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    return actions_set(&port->context, action, handler, arg, false);
}

int parcel_on_body(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    return actions_set(&port->context, action, handler, arg, true);
}

int parcel_watch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    return watcher ? watchers_add(&port->context.watchers, watcher, arg) : PARCEL_EINVAL;
}

int parcel_unwatch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    return watchers_remove(&port->context.watchers, watcher, arg);
}
