/* A port's life: create, start and close. */
#include "port/port.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"
#include "base/text.h"
#include "boot/job.h"
#include "engine/flush.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static uint64_t host_now(struct engine_host *host)
{
    (void)host;
    return clock_now();
}

static void host_wake(struct engine_host *host)
{
    sleepers_ring_all(&container_of(host, parcel_port, host)->waiting.sleepers);
}

static void host_contacted(struct engine_host *host, struct peer *rank)
{
    tethers_watch_rank(&container_of(host, parcel_port, host)->tethers, (uint32_t)rank->id);
}

static void host_peers_changed(struct engine_host *host)
{
    tethers_review(&container_of(host, parcel_port, host)->tethers);
}

parcel_port *parcel_create(void)
{
    parcel_port *port = aligned_alloc(_Alignof(parcel_port), sizeof *port);
    if (!port)
        return NULL;
    *port = (parcel_port){.host = {host_now, host_wake, host_contacted, host_peers_changed}};
    engine_init(&port->engine, &port->host);
    waiting_init(&port->waiting, &port->engine);
    tethers_init(&port->tethers, &port->engine);
    list_init(&port->regions);
    options_read_environment(&port->engine.options, NULL); /* start reports what is wrong */
    return port;
}

int port_check_running(const parcel_port *port, parcel_error *error)
{
    if (likely(port_is_running(port)))
        return 0;
    return fail(error, PARCEL_ESTATE,
                port_has_started(port) ? "the port is closing" : "the port has not been started");
}

int port_check_may_block(const parcel_port *port, parcel_error *error)
{
    if (unlikely(inside_callback))
        return fail(error, PARCEL_ESTATE, "a blocking function cannot be called from a callback");
    return port_check_running(port, error);
}

static int nearness_of(void *topology, struct pci_address nic)
{
    return topology_nearness(topology, nic.domain, nic.bus, nic.device, nic.function);
}

struct ofi_request port_fabric_request(const struct options *options, struct topology *topology,
                                       size_t ranks)
{
    return (struct ofi_request){
        .provider = options->provider,
        .interface = options->interface,
        .stays_on_host = true, /* parcel-run's jobs do */
        .peers = ranks,
        .packet_size = options->packet_size,
        .read_size = options->read_size,
        .nearness = nearness_of,
        .nearness_arg = topology,
    };
}

/* Each lane registers the pool anew, and most of the limit is left for the provider and the user.
 */
static void fit_pool_to_locked_memory(struct options *options, const struct log *log)
{
    struct rlimit locked;
    if (getrlimit(RLIMIT_MEMLOCK, &locked) != 0 || locked.rlim_cur == RLIM_INFINITY)
        return;
    uint64_t affordable = max_u64(locked.rlim_cur / 4 / options->lanes, 64 * KIB);
    if (affordable >= USUAL_POOL_MAX)
        return;
    options->pool_max = UINT64_C(1) << log2_floor(affordable);
    log_line(log, LOG_LEVEL_WARN,
             "the pool is limited to %s, since the limit on locked memory (ulimit -l) is %s",
             text_of_size(options->pool_max).text, text_of_size(locked.rlim_cur).text);
}

/* A port that is alone and takes no guests needs no listener. */
static int open_listener(parcel_port *port, const struct job *job, parcel_error *error)
{
    const struct options *options = &port->engine.options;
    union net_address address;
    if (options->listen[0] == '\0')
        return job->ranks > 1 ? tethers_listen(&port->tethers, NULL, job->ranks, error) : 0;
    if (net_parse(options->listen, &address, error) < 0)
        return PARCEL_EINVAL;
    if (net_is_wildcard(&address))
        return fail(error, PARCEL_EINVAL,
                    "listen cannot be \"%s\": the fabric needs one interface, so give its address",
                    options->listen);
    if (!net_is_loopback(&address) && options->access_key[0] == '\0')
        return fail(error, PARCEL_EINVAL,
                    "listening at %s would let anyone there run handlers: set access_key",
                    options->listen);
    return tethers_listen(&port->tethers, &address, job->ranks, error);
}

static int open_engine(parcel_port *port, const struct job *job, parcel_error *error)
{
    struct options *options = &port->engine.options;
    struct link *links[MAX_LANES];
    struct engine_setup setup = {
        .rank = job->rank, .ranks = job->ranks, .fabric = port->fabric.protocol, .links = links};
    if (!random_take(&(struct random){0}, &setup.incarnation))
        return fail_errno(error, PARCEL_ESYSTEM, "getrandom");
    struct ofi_request request = port_fabric_request(options, &port->topology, job->ranks);
    if (port->tethers.takes_guests) {
        request.address = &port->tethers.address.any;
        request.stays_on_host = net_is_loopback(&port->tethers.address);
    }
    int status = ofi_open(&request, links, options->lanes, &port->fabric, error);
    if (status < 0)
        return status;
    snprintf(options->provider, sizeof options->provider, "%s", port->fabric.provider);
    snprintf(options->interface, sizeof options->interface, "%s", port->fabric.interface);
    options->packet_size = links[0]->traits.packet_size;
    options->read_size = links[0]->traits.read_size;
    if (links[0]->traits.pins_lock_pages && options->pool_max == 0)
        fit_pool_to_locked_memory(options, &port->engine.log);
    return engine_open(&port->engine, &setup, error);
}

/* What ranks exchange is a card followed by this. The card is first, as it has the version. */
struct whereabouts {
    struct footprint footprint;
    union net_address tether;
};

static int meet_rank(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                     parcel_error *error)
{
    parcel_port *port = arg;
    struct whereabouts whereabouts;
    size_t card_size = size - min_u64(size, sizeof whereabouts);
    int status = peers_introduce(&port->engine, rank, value, card_size, error);
    if (status == 0 && rank != port->engine.rank) {
        memcpy(&whereabouts, value + card_size, sizeof whereabouts);
        topology_add_rank(&port->topology, &whereabouts.footprint, rank < port->engine.rank);
        port->tethers.rank_addresses[rank] = whereabouts.tether;
    }
    return status;
}

static int meet_job(parcel_port *port, const struct job *job, uint64_t deadline,
                    parcel_error *error)
{
    size_t size = 0;
    unsigned char *card = engine_write_card(&port->engine, &size);
    unsigned char *value = card ? realloc(card, size + sizeof(struct whereabouts)) : NULL;
    if (!value) {
        free(card);
        return fail_plainly(error, PARCEL_ENOMEM);
    }
    struct whereabouts whereabouts;
    memset(&whereabouts, 0, sizeof whereabouts);
    whereabouts.footprint = port->topology.footprint;
    whereabouts.tether = port->tethers.address;
    memcpy(value + size, &whereabouts, sizeof whereabouts);
    int status = job_exchange(job, value, size + sizeof(struct whereabouts), deadline, meet_rank,
                              port, error);
    free(value);
    return status;
}

static int start(parcel_port *port, uint64_t deadline, parcel_error *error)
{
    struct engine *engine = &port->engine;
    struct job job;
    int status = options_read_environment(&engine->options, error);
    if (status < 0 || (status = job_find(&job, error)) < 0)
        return status;
    engine->log = (struct log){(enum log_level)engine->options.log, job.rank};
    if ((status = topology_load(&port->topology, (unsigned)engine->options.pollers, error)) < 0 ||
        (status = open_listener(port, &job, error)) < 0 ||
        (status = open_engine(port, &job, error)) < 0)
        return status;
    topology_place_memory(&port->topology, engine->pool->base, engine->pool->size);
    if ((status = meet_job(port, &job, deadline, error)) < 0)
        return status;
    if (port->tethers.listener >= 0 && (status = tethers_start(&port->tethers, error)) < 0)
        return status;
    port->waiting.is_oversubscribed = topology_is_oversubscribed(&port->topology);
    log_line(&engine->log, LOG_LEVEL_INFO, "started as one of %zu ranks, with %s%s", job.ranks,
             port->fabric.summary,
             port->waiting.is_oversubscribed ? "; the cores are oversubscribed, so waits will yield"
                                             : "");
    return 0;
}

int parcel_start(parcel_port *port, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    if (inside_callback)
        return port_check_may_block(port, error);
    lock_acquire(&port->lock);
    if (port->state != PORT_NEW) {
        lock_release(&port->lock);
        return fail(error, PARCEL_ESTATE, "a port can be started only once");
    }
    port->state = PORT_STARTING;
    int status = start(port, deadline, error);
    port->state = status < 0 ? PORT_FAILED : PORT_RUNNING;
    lock_release(&port->lock);
    return status < 0 ? status
                      : pollers_start(&port->pollers, &port->waiting, &port->topology, error);
}

int parcel_close(parcel_port *port, int timeout_ms, parcel_error *error)
{
    if (!port)
        return 0;
    if (inside_callback)
        return port_check_may_block(port, error);
    uint64_t deadline = deadline_after(timeout_ms);
    int status = port_is_running(port) ? port_leave_job(port, timeout_ms, error) : 0;
    /* Ranks that have learnt of a loss in the drain all leave by agreement. */
    bool leaves_cleanly = status == 0 || status == PARCEL_EPEER;
    if (leaves_cleanly && port->engine.peers.guest_count > 0) {
        int settled = port_settle_with_guests(port, FLUSH_ALL_GUESTS, milliseconds_until(deadline),
                                              status == 0 ? error : NULL);
        status = status < 0 || settled == PARCEL_ENOACTION ? status : settled;
    }
    pollers_stop(&port->pollers, &port->waiting);
    tethers_close(&port->tethers, leaves_cleanly);
    if (port_is_running(port))
        port->state = PORT_CLOSING;
    descriptor_close(&port->descriptor, &port->waiting);
    engine_destroy(&port->engine);
    port_free_regions(port);
    waiting_destroy(&port->waiting);
    topology_destroy(&port->topology);
    free(port);
    return status;
}

parcel_peer parcel_rank(const parcel_port *port)
{
    return port_has_started(port) ? port->engine.rank : 0;
}

size_t parcel_ranks(const parcel_port *port)
{
    return port_has_started(port) ? port->engine.ranks : 0;
}

int parcel_on(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    return actions_set(&port->engine.actions, action, handler, arg, false);
}

int parcel_on_body(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    return actions_set(&port->engine.actions, action, handler, arg, true);
}

int parcel_watch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    return watcher ? watchers_add(&port->engine.watchers, watcher, arg) : PARCEL_EINVAL;
}

int parcel_unwatch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    return watchers_remove(&port->engine.watchers, watcher, arg);
}
