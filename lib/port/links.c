/* Opens a port's links. provider=auto takes the local one, and libfabric only once the port may
 * have a peer elsewhere: loading it takes longer than all the rest of a start. */
#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/text.h"
#include "encrypted/encrypted.h"
#include "local/local.h"
#include "packets/packets.h"
#include "port/nic_trial.h"
#include "port/port.h"

#include <inttypes.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

bool port_may_use_fabric(const struct options *options)
{
    return !text_is_word(options->provider, "local");
}

bool port_wants_local(const struct options *options)
{
    return strcmp(options->provider, "auto") == 0 || !port_may_use_fabric(options);
}

/* ---- libfabric ---- */

static struct ofi_request fabric_request(const struct options *options, struct topology *topology,
                                         size_t ranks)
{
    return (struct ofi_request){
        .provider = options->provider,
        .interface = options->interface,
        .stays_on_host = true,
        .peers = ranks,
        .ports = options->port_range,
        .packet_size = options->packet_size,
        .read_size = options->read_size,
        .nearness = topology_nearness,
        .nearness_arg = topology,
        .rails = options->rails,
    };
}

void port_report_providers(const struct options *options, struct topology *topology, FILE *out)
{
    struct ofi_request request = fabric_request(options, topology, 1);
    fprintf(out, "  local: %s\n",
            port_wants_local(options) ? "chosen for peers on this host"
                                      : "not the one that the provider option names");
    if (port_may_use_fabric(options))
        ofi_report(&request, out);
}

/* Each lane and rail registers the pool anew. Most of the limit is left for the provider and the
 * user. */
static void fit_pool_to_locked_memory(parcel_port *port)
{
    struct options *options = &port->context.options;
    struct rlimit locked;
    if (getrlimit(RLIMIT_MEMLOCK, &locked) != 0 || locked.rlim_cur == RLIM_INFINITY)
        return;
    uint64_t affordable =
        max_u64(locked.rlim_cur / 4 / options->lanes / port->fabric.rails, 64 * KIB);
    if (affordable >= USUAL_POOL_MAX)
        return;
    options->pool_max = UINT64_C(1) << log2_floor(affordable);
    log_line(&port->context.log, LOG_LEVEL_WARN,
             "the pool is limited to %s, since the limit on locked memory (ulimit -l) is %s",
             text_of_size(options->pool_max).text, text_of_size(locked.rlim_cur).text);
}

/* Another quarter of that limit. The pages are the program's own, and the same for every lane. */
static size_t mr_cache_size(const parcel_port *port, const struct ofi_description *fabric)
{
    struct rlimit locked = {RLIM_INFINITY, RLIM_INFINITY};
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    return port->asked.mr_cache
               ? min_u64(locked.rlim_cur / fabric->links / fabric->rails, memory) / 4
               : 0;
}

static size_t take_turns(void *job, const char *nics, size_t lanes)
{
    return job_take_turns(job, nics, lanes);
}

static struct ofi_request request_for(parcel_port *port, const char *provider,
                                      const union net_address *own)
{
    struct ofi_request request =
        fabric_request(&port->asked, &port->topology, port->job.info.ranks);
    request.provider = provider;
    request.address = own ? &own->any : NULL;
    request.stays_on_host = !port->job.spans_hosts && (!own || net_is_loopback(own));
    request.skipped_nics = port->dead_nics;
    request.take_turns = take_turns;
    request.turns_arg = &port->job;
    return request;
}

/* Opens a link for each lane, with the layers over it; or none. */
static int open_links(parcel_port *port, struct ofi_request request, struct keyring *keyring,
                      struct link **links, struct ofi_description *description, parcel_error *error)
{
    request.packet_size += keyring && request.packet_size ? ENCRYPTED_OVERHEAD : 0;
    files_make_room(request.peers * port->asked.lanes); /* tcp takes a socket for each */
    int status = ofi_open(&request, links, port->asked.lanes, description, error);
    if (status < 0)
        return status;
    /* libfabric's shm never leaves the host, and so is not encrypted. */
    bool encrypts = keyring && strcmp(description->provider, "shm") != 0;
    for (unsigned lane = 0; lane < description->links; lane++)
        if ((encrypts && !encrypted_wrap(&links[lane], lane, keyring)) ||
            !packets_wrap(&links[lane])) {
            ofi_close_links(links, description->links);
            return fail_plainly(error, PARCEL_ENOMEM);
        }
    return 0;
}

static int open_provider(parcel_port *port, const char *provider, const union net_address *own,
                         struct link **links, struct ofi_description *description,
                         parcel_error *error)
{
    struct ofi_request request = request_for(port, provider, own);
    int status = open_links(port, request, port->keyring, links, description, error);
    if (status < 0)
        return status;
    port->context.mr_cache_size = mr_cache_size(port, description);
    port->fabric = *description;
    port->liveness_setup.fabric_stays_on_host = description->stays_on_host;
    if (description->links < port->asked.lanes) { /* only a named provider, so at the start */
        log_line(&port->context.log, LOG_LEVEL_WARN, "provider %s allows only one lane", provider);
        port->asked.lanes = port->context.options.lanes = description->links;
    }
    files_make_room(request.peers * port->asked.lanes * description->rails);
    return 0;
}

static int fall_back(parcel_port *port, const union net_address *own, struct link **links,
                     const char *why, parcel_error *error)
{
    struct ofi_description description;
    parcel_error failure;
    port->dead_nics = 0;
    int status = open_provider(port, "tcp", own, links, &description, &failure);
    if (status < 0)
        return fail(error, status, "%s; and tcp cannot stand in: %s", why, failure.text);
    fail(&port->fallback, PARCEL_EFABRIC, "%s", why);
    log_line(&port->context.log, LOG_LEVEL_WARN, "falling back to tcp, since %s", why);
    return 0;
}

/* Opens a link for each lane, or none. tcp stands in for a fabric that auto chose and that fails.
 */
static int open_fabric(parcel_port *port, const union net_address *own, struct link **links,
                       parcel_error *error)
{
    struct ofi_description tried;
    parcel_error failure;
    int status = open_provider(port, port->asked.provider, own, links, &tried, &failure);
    if (status < 0 && tried.is_hardware && port_wants_local(&port->asked))
        return fall_back(port, own, links, failure.text, error);
    return status < 0 ? fail(error, status, "%s", failure.text) : 0;
}

/* Replaces the links, if there are any, where another rank has fallen back. */
static int agree_on_fallback(parcel_port *port, const union net_address *own, struct link **links,
                             parcel_error *error)
{
    bool is_automatic = links[0] && port_wants_local(&port->asked);
    bool is_on_tcp = is_automatic && !port->fabric.is_hardware;
    parcel_error why = {0};
    if (is_on_tcp)
        fail(&why, 0, "rank %" PRIu64 " has no faster fabric%s%s", port->job.info.rank,
             port->fallback.code ? ": " : "", port->fallback.text);
    int status = job_agree_on_fallback(&port->job, &why, error);
    if (status < 0 || !is_automatic || is_on_tcp || !why.text[0])
        return status;
    ofi_close_links(links, port->asked.lanes);
    return fall_back(port, own, links, why.text, error);
}

/* Every host leaves out the same places, since a NIC talks to the one in its own place. */
static int leave_out_dead_nics(parcel_port *port, const union net_address *own, struct link **links,
                               parcel_error *error)
{
    uint32_t all = (uint32_t)((UINT64_C(1) << port->fabric.nics) - 1);
    const char *why = port->why_dead.text;
    if (!links[0] || (port->dead_nics &= all) == 0)
        return 0;
    ofi_close_links(links, port->asked.lanes);
    if (port->dead_nics == all)
        return port->fabric.is_hardware && port_wants_local(&port->asked)
                   ? fall_back(port, own, links, why, error)
                   : fail(error, PARCEL_EFABRIC, "%s: mend that, or set the interface option", why);
    log_line(&port->context.log, LOG_LEVEL_WARN, "leaving out a NIC, since %s", why);
    struct ofi_description description;
    return open_provider(port, port->fallback.code ? "tcp" : port->asked.provider, own, links,
                         &description, error);
}

/* The network that leads to the store is known to work. */
static bool is_in_doubt(const parcel_port *port)
{
    return port->fabric.is_hardware ||
           (strcmp(port->asked.interface, "auto") != 0 && text_after(port->fabric.provider, "tcp"));
}

static int agree_on_fabric(parcel_port *port, const union net_address *own, struct link **links,
                           parcel_error *error)
{
    struct job *job = &port->job;
    struct nic_trial trial = {0};
    struct ofi_description tried = port->fabric;
    struct ofi_request request =
        request_for(port, port->fallback.code ? "tcp" : port->asked.provider, own);
    int status =
        links[0] && is_in_doubt(port) ? nic_trial_open(&trial, job, &request, &tried, error) : 0;
    if (status == 0)
        status = agree_on_fallback(port, own, links, error);
    if (status == 0 && job->agreement == NEEDS_TRIAL_BARRIER &&
        (status = nic_trial_run(&trial, job, &tried, port->asked.stall_timeout, error)) == 0)
        status =
            job_agree_on_nics(job, port->fabric.protocol, &port->dead_nics, &port->why_dead, error);
    ofi_close_links(trial.links, trial.count);
    if (status == 0 && job->agreement == NEEDS_FALLBACK_BARRIER &&
        (status = leave_out_dead_nics(port, own, links, error)) == 0)
        status = agree_on_fallback(port, own, links, error);
    if (status < 0 && links[0])
        ofi_close_links(links, port->asked.lanes);
    return status;
}

/* ---- All links ---- */

static void show_sizes(struct options *options, const struct link *link)
{
    options->packet_size = link->traits.packet_size;
    options->read_size = link->traits.read_size;
}

/* The options now say what is really in use. */
static void show_links(parcel_port *port)
{
    struct options *options = &port->context.options;
    bool has_both = port_wants_local(&port->asked) && port->fabric.provider[0];
    snprintf(options->provider, sizeof options->provider, "%s%s%s",
             port_wants_local(&port->asked) ? "local" : "", has_both ? "+" : "",
             port->fabric.provider);
    if (port->fabric.provider[0])
        snprintf(options->interface, sizeof options->interface, "%s", port->fabric.interface);
}

/* With a `host_id` of 0, no peer gets the link until it is told otherwise. */
static int add_local(parcel_port *port, uint64_t host_id, parcel_error *error)
{
    struct context *context = &port->context;
    struct link *links[MAX_LANES];
    struct local_request request = {port->asked.packet_size,  port->asked.read_size,
                                    port->asked.cross_memory, context->pool->file,
                                    context->pool->base,      context->pool->size};
    int status = local_open(&request, links, context->lane_count, error);
    if (status < 0)
        return status;
    port->has_local_link = true;
    if (port->asked.allow_ptrace) /* it fails only where there is no Yama */
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (!port->job.spans_hosts && host_id)
        show_sizes(&context->options, links[0]);
    return context_add_local(context, links, host_id, error);
}

static uint64_t host_id_of(const parcel_port *port)
{
    return hash_pair(port->job.host_id, port->job.user) | 1;
}

/* libfabric's shm never frees a peer's address, so the guests that it has no room for get the local
 * link. The id differs from that of ports which want that link, so those are refused as before. */
static int prepare_for_guests(parcel_port *port, parcel_error *error)
{
    size_t most = port->fabric.max_peers;
    if (most == 0 || port->has_local_link)
        return 0;
    int status = add_local(port, 0, error);
    if (status == 0) {
        port->liveness_setup.fabric_room =
            most - min_u64(most, port->context.ranks * port->context.lane_count);
        port->liveness_setup.overflow_host_id = hash_pair(host_id_of(port), most) | 1;
    }
    return status;
}

static int watch_new_links(parcel_port *port, parcel_error *error)
{
    lanes_defer(&port->context, WORK_LOOK_AGAIN); /* sleepers must watch their descriptors too */
    return descriptor_add_links(&port->descriptor, &port->waiting) < 0
               ? fail_errno(error, PARCEL_ESYSTEM, "cannot watch the new link's descriptors")
               : 0;
}

/* Guests beyond loopback have a link of their own by default, which does for a port with no ranks
 * to reach. Its own fabric would only take ports and memory. */
static bool needs_fabric_at_start(const parcel_port *port)
{
    const struct options *options = &port->asked;
    bool is_for_ranks = !port_wants_local(options) || port->job.spans_hosts ||
                        port->job.mixes_users || strcmp(options->interface, "auto") != 0;
    if (!port_may_use_fabric(options) || !options->listen[0])
        return port_may_use_fabric(options) && is_for_ranks;
    return (is_for_ranks && port->job.info.ranks > 1) || options->encrypt != OPTION_AUTO ||
           !net_is_beyond_loopback(liveness_address(port->liveness)) ||
           !(port_wants_local(options) || text_is_word(options->provider, "tcp"));
}

int port_open_links(parcel_port *port, const union net_address *own, parcel_error *error)
{
    struct context *context = &port->context;
    struct options *options = &context->options;
    struct link *fabric[MAX_LANES] = {NULL};
    struct context_setup setup = {.rank = port->job.info.rank,
                                  .ranks = port->job.info.ranks,
                                  .shares_pool = port_wants_local(options)};
    port->asked = *options;
    setup.incarnation = hash_pair(port->job.plan.secret, setup.rank);
    int status = needs_fabric_at_start(port) ? open_fabric(port, own, fabric, error) : 0;
    if (status < 0 || (status = agree_on_fabric(port, own, fabric, error)) < 0)
        return status;
    if (fabric[0]) {
        show_sizes(options, fabric[0]);
        port->liveness_setup.can_wedge = fabric[0]->traits.can_wedge;
        if (fabric[0]->traits.mrs_are_writable)
            log_line(&context->log, LOG_LEVEL_WARN, "%s", PORT_MRS_ARE_WRITABLE);
        if (fabric[0]->traits.mrs_lock_pages && options->pool_max == 0)
            fit_pool_to_locked_memory(port);
    }
    status = context_open(context, &setup, error);
    if (status == 0)
        status = pusher_open(&port->pusher, context, error);
    if (status < 0 && fabric[0])
        ofi_close_links(fabric, options->lanes);
    if (status == 0 && fabric[0])
        status = context_add_fabric(context, fabric, port->fabric.protocol, error);
    if (status == 0 && setup.shares_pool)
        status = add_local(port, host_id_of(port), error);
    if (status == 0 && options->listen[0])
        status = prepare_for_guests(port, error);
    if (status == 0 && options->listen[0] && net_is_beyond_loopback(own))
        status = port_go_beyond_loopback(port, own, error);
    show_links(port);
    return status;
}

/* ---- Links for guests ---- */

static int finish_adding(parcel_port *port, enum transport transport, parcel_error *error)
{
    show_links(port);
    int status = watch_new_links(port, error);
    return status < 0 ? status : port_register_regions(port, transport, error);
}

int port_add_fabric_late(parcel_port *port, const union net_address *own, parcel_error *error)
{
    struct link *links[MAX_LANES];
    int status = open_fabric(port, own, links, error);
    if (status == 0)
        status = context_add_fabric(&port->context, links, port->fabric.protocol, error);
    return status < 0 ? status : finish_adding(port, TRANSPORT_FABRIC, error);
}

int port_add_overflow_late(parcel_port *port, parcel_error *error)
{
    if (port->has_local_link)
        return 0;
    int status = prepare_for_guests(port, error);
    return status == 0 && port->has_local_link ? watch_new_links(port, error) : status;
}

static size_t take_no_turns(void *arg, const char *nics, size_t lanes)
{
    (void)arg, (void)nics, (void)lanes;
    return 0;
}

int port_add_tcp(parcel_port *port, enum transport transport, const union net_address *own,
                 struct keyring *keyring, struct ofi_description *description, parcel_error *error)
{
    struct link *links[MAX_LANES];
    struct ofi_request request = request_for(port, "tcp", own);
    request.interface = "auto";
    request.stays_on_host = own && net_is_loopback(own);
    request.rails = request.peers = 1;
    request.skipped_nics = 0;
    request.take_turns = take_no_turns;
    int status = open_links(port, request, keyring, links, description, error);
    if (status < 0)
        return status;
    if (!port->fabric.provider[0]) {
        port->fabric = *description;
        show_sizes(&port->context.options, links[0]);
    }
    status = context_add_links(&port->context, transport, links, error);
    return status < 0 ? status : finish_adding(port, transport, error);
}
