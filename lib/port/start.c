/* A port's start: it meets its job, opens its links and its listener, and swaps address records. */
#include "base/clock.h"
#include "base/error.h"
#include "base/host.h"
#include "base/random.h"
#include "port/port.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int parcel_set_job(parcel_port *port, parcel_peer rank, size_t ranks, parcel_gather *gather,
                   void *arg, parcel_error *error)
{
    if (rank >= ranks || ranks > STORE_MAX_RANKS || (ranks > 1 && !gather))
        return fail(
            error, PARCEL_EINVAL,
            "a job has 1 to %d ranks, numbered from 0, and needs a callback if more than one",
            STORE_MAX_RANKS);
    lock_acquire(&port->lock);
    bool is_new = port->state == PORT_NEW;
    if (is_new)
        port->given_job = (struct given_job){rank, ranks, gather, arg};
    lock_release(&port->lock);
    return is_new ? 0 : fail(error, PARCEL_ESTATE, "the port has started");
}

/* ---- Listening ---- */

static int listen_for_guests(parcel_port *port, parcel_error *error)
{
    const struct options *options = &port->engine.options;
    union net_address address;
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
    port->liveness.takes_guests = true;
    return liveness_listen(&port->liveness, &address, error);
}

/* Beside the fabric if it has an IP address, so that one working network is enough. */
static int listen_for_ranks(parcel_port *port, parcel_error *error)
{
    static const union net_address loopback6 = {
        .v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    union net_address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    if (!port->job.spans_hosts)
        return liveness_listen(&port->liveness, &address, error) == 0
                   ? 0
                   : liveness_listen(&port->liveness, &loopback6, error);
    address =
        port->fabric.address.any.sa_family != AF_UNSPEC ? port->fabric.address : port->job.address;
    if (address.any.sa_family == AF_UNSPEC)
        return fail(error, PARCEL_EJOB, "the job spans hosts, but no network leads to its store");
    address.v4.sin_port = 0;
    return liveness_listen(&port->liveness, &address, error);
}

static int check_reach(const parcel_port *port, parcel_error *error)
{
    if (!port->job.spans_hosts)
        return 0;
    if (!port->fabric.provider[0] || port->fabric.stays_on_host)
        return fail(error, PARCEL_EJOB, "the job spans hosts, and %s reaches no other host",
                    port->fabric.provider[0] ? port->fabric.summary : "provider local");
    if (port->liveness.takes_guests && net_is_loopback(&port->liveness.address))
        return fail(error, PARCEL_EINVAL, "the job spans hosts, so listen cannot be loopback");
    return 0;
}

static int prepare(parcel_port *port, parcel_error *error)
{
    struct engine *engine = &port->engine;
    const struct job *job = &port->job;
    const union net_address *own = job->address.any.sa_family != AF_UNSPEC ? &job->address : NULL;
    int status = topology_load(&port->topology, (unsigned)engine->options.pollers, error);
    if (status == 0)
        status = liveness_expect_ranks(&port->liveness, job->info.ranks, error);
    if (status == 0 && engine->options.listen[0]) {
        status = listen_for_guests(port, error);
        own = &port->liveness.address;
    }
    if (status < 0 || (status = port_open_links(port, own, error)) < 0 ||
        (status = check_reach(port, error)) < 0)
        return status;
    topology_place_memory(&port->topology, engine->pool->base, engine->pool->size);
    return job->info.ranks > 1 && port->liveness.listener < 0 ? listen_for_ranks(port, error) : 0;
}

/* ---- Swapping address records ---- */

/* What ranks exchange is an address record followed by this. The address record is first, as it has
 * the version. */
struct rank_info {
    struct footprint footprint;
    uint64_t place;
    uint64_t job_id; /* rank 0's counts */
    union net_address connection;
};

struct meeting {
    parcel_port *port;
    struct rank_info ours;
};

static int meet_rank(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                     parcel_error *error)
{
    const struct meeting *meeting = arg;
    parcel_port *port = meeting->port;
    struct rank_info theirs;
    size_t record_size = size - min_u64(size, sizeof theirs);
    int status = peers_introduce(&port->engine, rank, value, record_size, error);
    if (status < 0 || rank == port->engine.rank)
        return status;
    memcpy(&theirs, value + record_size, sizeof theirs);
    if (rank == 0)
        port->job_id = theirs.job_id;
    if (theirs.place != meeting->ours.place &&
        net_same_host(&theirs.connection.any, &meeting->ours.connection.any))
        return fail_peer(error, PARCEL_EJOB, rank,
                         "rank %" PRIu64 " is at %s on another host, and cannot be reached from %s "
                         "(%s): set the interface option to one that leads there",
                         rank, net_print(&theirs.connection).text,
                         net_print(&meeting->ours.connection).text, port->fabric.summary);
    topology_add_rank(&port->topology, &theirs.footprint, rank < port->engine.rank);
    port->liveness.rank_addresses[rank] = theirs.connection;
    return 0;
}

static int exchange_addresses(parcel_port *port, parcel_error *error)
{
    struct meeting meeting;
    struct bytes value = {0};
    size_t size = 0;
    memset(&meeting, 0, sizeof meeting);
    if (random_take(&(struct random){0}, &port->job_id, error) < 0)
        return PARCEL_ESYSTEM;
    meeting.port = port;
    meeting.ours.job_id = port->job_id;
    meeting.ours.footprint = port->topology.footprint;
    meeting.ours.place = host_place();
    meeting.ours.connection = port->liveness.address;
    unsigned char *record = engine_write_address(&port->engine, &size);
    int status = record && bytes_append(&value, record, size) &&
                         bytes_append(&value, &meeting.ours, sizeof meeting.ours)
                     ? job_exchange(&port->job, value.data, value.size, meet_rank, &meeting, error)
                     : fail_plainly(error, PARCEL_ENOMEM);
    free(record);
    bytes_clear(&value);
    return status;
}

static int start(parcel_port *port, uint64_t deadline, parcel_error *error)
{
    struct engine *engine = &port->engine;
    struct job *job = &port->job;
    int status = options_read_environment(&engine->options, error);
    if (status < 0 || (status = job_meet(job, &port->given_job, deadline, error)) < 0)
        return status;
    engine->log = (struct log){(enum log_level)engine->options.log, job->info.rank};
    if ((status = prepare(port, error)) < 0) {
        job_withdraw(job, error);
        return status;
    }
    if ((status = exchange_addresses(port, error)) < 0 ||
        (port->liveness.listener >= 0 && (status = liveness_start(&port->liveness, error)) < 0))
        return status;
    sleepers_stock(&port->waiting.sleepers, 1 + engine->options.pollers);
    port->waiting.is_oversubscribed = topology_is_oversubscribed(&port->topology);
    log_line(&engine->log, LOG_LEVEL_INFO, "started as one of %zu ranks (from %s), with %s%s%s%s",
             engine->ranks, job->info.issuer, engine->options.provider,
             port->fabric.summary[0] ? ": " : "", port->fabric.summary,
             port->waiting.is_oversubscribed ? "; the cores are oversubscribed, so waits will yield"
                                             : "");
    return 0;
}

int parcel_start(parcel_port *port, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    parcel_error unwanted;
    if (inside_callback)
        return port_check_may_block(port, error);
    lock_acquire(&port->lock);
    if (port->state != PORT_NEW) {
        lock_release(&port->lock);
        return fail(error, PARCEL_ESTATE, "a port can be started only once");
    }
    port->state = PORT_STARTING;
    int status = start(port, deadline, error ? error : &unwanted);
    job_end_start(&port->job, status == 0);
    port->state = status < 0 ? PORT_FAILED : PORT_RUNNING;
    lock_release(&port->lock);
    return status < 0 ? status
                      : pollers_start(&port->pollers, &port->waiting, &port->topology, error);
}
