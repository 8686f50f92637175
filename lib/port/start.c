/* A port's start: it meets its job, opens its links and its listener, and swaps address records. */
#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "job/liveness/frames.h"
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
    bool is_new = port->state == PORT_NEW && !port->has_joined;
    if (is_new)
        port->given_job =
            (struct given_job){.rank = rank, .ranks = ranks, .gather = gather, .arg = arg};
    lock_release(&port->lock);
    return is_new ? 0 : fail(error, PARCEL_ESTATE, "the port has started");
}

/* ---- Listening ---- */

static int listen_for_guests(parcel_port *port, parcel_error *error)
{
    const struct options *options = &port->context.options;
    union net_address address;
    if (net_parse(options->listen, &address, error) < 0)
        return PARCEL_EINVAL;
    if (net_is_wildcard(&address))
        return fail(error, PARCEL_EINVAL,
                    "listen cannot be \"%s\": the fabric needs one interface, so give its address",
                    options->listen);
    if (!net_is_loopback(&address) && !credentials_are_secret(port->guest_credentials))
        return fail(error, PARCEL_EINVAL,
                    "listening at %s would let anyone there run handlers: set access_key",
                    options->listen);
    int status = liveness_listen(port->liveness, &address, true, error);
    if (status == 0)
        snprintf(port->guest_address, sizeof port->guest_address, "%s",
                 net_print(liveness_address(port->liveness)).text);
    return status;
}

/* Beside the fabric if it has an IP address, so that one working network is enough. */
static int listen_for_ranks(parcel_port *port, parcel_error *error)
{
    static const union net_address loopback6 = {
        .v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    union net_address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    if (!port->job.spans_hosts)
        return liveness_listen(port->liveness, &address, false, error) == 0
                   ? 0
                   : liveness_listen(port->liveness, &loopback6, false, error);
    address =
        port->fabric.address.any.sa_family != AF_UNSPEC ? port->fabric.address : port->job.address;
    if (address.any.sa_family == AF_UNSPEC)
        return fail(error, PARCEL_EJOB, "the job spans hosts, but no network leads to its store");
    address.v4.sin_port = 0;
    return liveness_listen(port->liveness, &address, false, error);
}

static int check_reach(const parcel_port *port, parcel_error *error)
{
    if (!port->job.spans_hosts)
        return 0;
    if (!port->fabric.provider[0] || port->fabric.stays_on_host)
        return fail(error, PARCEL_EJOB, "the job spans hosts, and %s reaches no other host",
                    port->fabric.provider[0] ? port->fabric.summary : "provider local");
    if (port->guest_address[0] && net_is_loopback(liveness_address(port->liveness)))
        return fail(error, PARCEL_EINVAL, "the job spans hosts, so listen cannot be loopback");
    return 0;
}

/* lanes=auto gives each cpu a lane, and each lane a channel. */
static void choose_lanes(struct options *options, const struct topology *topology)
{
    if (options->lanes > 0)
        return;
    options->lanes = min_u64(topology_cpu_count(topology), MAX_LANES);
    options->channels = max_u64(options->channels, options->lanes);
}

static int prepare(parcel_port *port, parcel_error *error)
{
    struct context *context = &port->context;
    const struct job *job = &port->job;
    const union net_address *own = job->address.any.sa_family != AF_UNSPEC ? &job->address : NULL;
    if (job->info.ranks < context->options.min_ranks)
        return fail(error, PARCEL_EJOB,
                    "the job has %zu ranks (from %s), and min_ranks is %" PRIu64, job->info.ranks,
                    job->info.issuer, context->options.min_ranks);
    int status = port_open_keys(port, error);
    if (status == 0)
        status = topology_load(&port->topology, (unsigned)context->options.pollers, error);
    if (status == 0) {
        choose_lanes(&context->options, &port->topology);
        status = liveness_expect_ranks(port->liveness, job->info.ranks, error);
    }
    if (status == 0 && context->options.listen[0]) {
        status = listen_for_guests(port, error);
        own = liveness_address(port->liveness);
    }
    if (status < 0 || (status = port_open_links(port, own, error)) < 0 ||
        (status = check_reach(port, error)) < 0)
        return status;
    topology_place_memory(&port->topology, context->pool->base, context->pool->size);
    return job->info.ranks > 1 && !liveness_address(port->liveness) ? listen_for_ranks(port, error)
                                                                    : 0;
}

/* ---- Swapping address records ---- */

/* An address record's WIRE_FIELD_RANK. A later release may add to its end. */
struct rank_info {
    struct footprint footprint;
    uint64_t host_id;

    union net_address liveness;
};

/* The directory comes last, since other threads go by that. */
static int meet_rank(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                     parcel_error *error)
{
    parcel_port *port = arg;
    struct rank_info theirs = {0};
    const union net_address *ours = liveness_address(port->liveness);
    if (rank == port->context.rank || wire_parse_address(value, size, &port->context.address,
                                                         &(struct wire_address){0}, NULL) < 0)
        return peers_introduce(port->context.peers, rank, value, size, error);
    struct wire_name field = wire_address_field(value, size, WIRE_FIELD_RANK);
    if (field.size < sizeof theirs)
        return fail_peer(error, PARCEL_EJOB, rank, "rank %" PRIu64 " sent a malformed address",
                         rank);
    memcpy(&theirs, field.bytes, sizeof theirs);
    if (theirs.host_id != port->job.host_id && net_same_host(&theirs.liveness.any, &ours->any))
        return fail_peer(error, PARCEL_EJOB, rank,
                         "rank %" PRIu64 " is at %s on another host, and cannot be reached from %s "
                         "(%s): set the interface option to one that leads there",
                         rank, net_print(&theirs.liveness).text, net_print(ours).text,
                         port->fabric.summary);
    if (!port->has_met_all_on_host)
        topology_add_rank(&port->topology, &theirs.footprint, rank < port->context.rank);
    liveness_set_rank(port->liveness, rank, &theirs.liveness);
    return peers_introduce(port->context.peers, rank, value, size, error);
}

static int meet_neighbour(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                          parcel_error *error)
{
    const struct peer *peer = peers_rank(((parcel_port *)arg)->context.peers, rank);
    return peer_has_address(peer) ? 0 : meet_rank(arg, rank, value, size, error);
}

static int prepare_for_lookups(parcel_port *port, parcel_error *error)
{
    struct job *job = &port->job;
    struct peers *peers = port->context.peers;
    int status = 0;
    for (parcel_peer rank = 0; rank < job->info.ranks; rank++)
        if (peers_presume(peers, rank, hash_pair(job->plan.secret, rank)) < 0)
            return fail_plainly(error, PARCEL_ENOMEM);
    port->has_met_all_on_host = true;
    for (size_t stride = 1; status == 0 && stride < job->info.ranks;
         stride *= LIVENESS_STRIDE_FACTOR)
        status = job_look_up(job, (job->info.rank + stride) % job->info.ranks, meet_neighbour, port,
                             error);
    return status;
}

static int exchange_addresses(parcel_port *port, parcel_error *error)
{
    struct rank_info ours;
    struct wire_address shape = port->context.address;
    struct bytes value = {0};
    memset(&ours, 0, sizeof ours);
    ours.footprint = port->topology.footprint;
    ours.host_id = port->job.host_id;
    if (liveness_address(port->liveness))
        ours.liveness = *liveness_address(port->liveness);
    shape.incarnation = shape.host_id = 0;
    int status = lanes_write_address(&port->context, &value) &&
                         wire_append_field(&value, WIRE_FIELD_RANK, &ours, sizeof ours)
                     ? job_exchange(&port->job,
                                    &(struct job_record){value.data, value.size,
                                                         hash_bytes(&shape, sizeof shape)},
                                    meet_rank, port, error)
                     : fail_plainly(error, PARCEL_ENOMEM);
    if (status == 0 && port->job.plan.is_lazy) {
        port->liveness_setup.lookup = (struct lookup_setup){value, meet_rank, port};
        return prepare_for_lookups(port, error);
    }
    bytes_clear(&value);
    return status;
}

/* Other threads may read the options meanwhile, so they change only under the lock. That is never
 * held while waiting for other ranks, or in the user's `gather`. */
static int join(parcel_port *port, uint64_t deadline, parcel_error *error)
{
    struct options *options = &port->context.options;
    lock_acquire(&port->lock);
    int status = options_read_environment(options, error);
    port->given_job.names_network = options->listen[0] || strcmp(options->interface, "auto") != 0;
    port->given_job.ports = options->port_range;
    port->given_job.lazy_ranks = options->lazy_ranks;
    if (!port->has_joined) {
        file_absolute_path(options->key_file, port->given_job.key_file);
        port->given_job.encrypts = options->encrypt == OPTION_ON;
    }
    port->given_job.is_aborted = &port->is_start_aborted;
    lock_release(&port->lock);
    if (status == 0 && !port->has_joined)
        status = job_meet(&port->job, &port->given_job, deadline, error);
    port->job.limit.deadline = deadline; /* a start may go on some time after the meeting */
    return status;
}

int port_start_watching(parcel_port *port, parcel_error *error)
{
    int status = liveness_start(port->liveness, error);
    if (status == 0 && port->context.options.attach)
        port_allow_attaching(port);
    return status;
}

static int hold_neighbours(parcel_port *port, uint64_t deadline, parcel_error *error)
{
    int status = liveness_dial_neighbours(port->liveness, error);
    if (status == 0 && (status = job_agree_to_run(&port->job, error)) == 0)
        liveness_greet_neighbours(port->liveness, deadline);
    return status;
}

static int start(parcel_port *port, uint64_t deadline, parcel_error *error)
{
    struct context *context = &port->context;
    struct job *job = &port->job;
    int status = join(port, deadline, error);
    if (status < 0)
        return status;
    context->log = (struct log){(enum log_level)context->options.log, job->info.rank};
    lock_acquire(&port->lock);
    status = prepare(port, error);
    file_absolute_path(context->options.trace, port->trace_path);
    lock_release(&port->lock);
    if (status == 0 && port->trace_path[0])
        status = timeline_create(port->trace_path, error);
    if (status < 0) {
        job_withdraw(job, error);
        return status;
    }
    if ((status = exchange_addresses(port, error)) < 0 ||
        (context->ranks > 1 && (status = hold_neighbours(port, deadline, error)) < 0) ||
        (liveness_address(port->liveness) && (status = port_start_watching(port, error)) < 0))
        return status;
    sleepers_stock(&port->waiting.sleepers, 1 + context->options.pollers);
    port->waiting.is_oversubscribed = topology_is_oversubscribed(&port->topology);
    log_line(&context->log, LOG_LEVEL_INFO, "started as one of %zu ranks (from %s), with %s%s%s%s",
             context->ranks, job->info.issuer, context->options.provider,
             port->fabric.summary[0] ? ": " : "", port->fabric.summary,
             port->waiting.is_oversubscribed ? "; the cores are oversubscribed, so waits will yield"
                                             : "");
    return 0;
}

/* Takes a new port through a step of its start, to the state `after`. */
static int run_step(parcel_port *port, int (*step)(parcel_port *, uint64_t, parcel_error *),
                    enum port_state after, int timeout_ms, parcel_error *error)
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
    lock_release(&port->lock);
    int status = step(port, deadline, error ? error : &unwanted);
    if (status < 0 || after == PORT_RUNNING)
        job_end_start(&port->job, status == 0);
    lock_acquire(&port->lock);
    port->has_joined = status == 0;
    port->state = status < 0 ? PORT_FAILED : after;
    bool is_aborted = port->is_start_aborted;
    lock_release(&port->lock);
    if (is_aborted && status == 0)
        parcel_abort(port, port->abort_reason.text);
    if (is_aborted)
        return fail(error, PARCEL_EABORTED, "the port was aborted: %s", port->abort_reason.text);
    return status;
}

int parcel_join(parcel_port *port, int timeout_ms, parcel_error *error)
{
    return run_step(port, join, PORT_NEW, timeout_ms, error);
}

int parcel_start(parcel_port *port, int timeout_ms, parcel_error *error)
{
    int status = run_step(port, start, PORT_RUNNING, timeout_ms, error);
    return status < 0 ? status : pollers_start(port, error);
}
