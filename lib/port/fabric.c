/* Opens a port's libfabric links. Under provider=auto, tcp stands in for a fabric that fails. */
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "encrypted/encrypted.h"
#include "packets/packets.h"
#include "port/port.h"

#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>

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
        .stays_on_host = true,
        .peers = ranks,
        .ports = options->port_range,
        .packet_size = options->packet_size,
        .read_size = options->read_size,
        .nearness = nearness_of,
        .nearness_arg = topology,
        .rails = options->rails,
    };
}

/* Each lane and rail registers the pool anew. Most of the limit is left for the provider and the
 * user. */
void port_fit_pool_to_locked_memory(parcel_port *port)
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

static size_t take_turns(void *job, const char *nics, size_t lanes)
{
    return job_take_turns(job, nics, lanes);
}

/* libfabric's shm never leaves the host, and so is not encrypted. */
static int open_links(parcel_port *port, struct ofi_request request, struct link **links,
                      struct ofi_description *description, parcel_error *error)
{
    request.packet_size += port->keyring && request.packet_size ? ENCRYPTED_OVERHEAD : 0;
    int status = ofi_open(&request, links, port->asked.lanes, description, error);
    if (status < 0)
        return status;
    bool encrypts = port->keyring && strcmp(description->provider, "shm") != 0;
    for (unsigned lane = 0; lane < description->links; lane++)
        if ((encrypts && !encrypted_wrap(&links[lane], lane, port->keyring)) ||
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
    struct ofi_request request =
        port_fabric_request(&port->asked, &port->topology, port->job.info.ranks);
    request.provider = provider;
    request.address = own ? &own->any : NULL;
    request.stays_on_host = !port->job.spans_hosts && (!own || net_is_loopback(own));
    request.take_turns = take_turns;
    request.turns_arg = &port->job;
    files_make_room(request.peers * port->asked.lanes); /* tcp takes a socket for each */
    int status = open_links(port, request, links, description, error);
    if (status == 0) {
        port->fabric = *description;
        if (description->links < port->asked.lanes) { /* only a named provider, so at the start */
            log_line(&port->context.log, LOG_LEVEL_WARN, "provider %s allows only one lane",
                     provider);
            port->asked.lanes = port->context.options.lanes = description->links;
        }
        files_make_room(request.peers * port->asked.lanes * description->rails);
    }
    return status;
}

static int fall_back(parcel_port *port, const union net_address *own, struct link **links,
                     const char *why, parcel_error *error)
{
    struct ofi_description description;
    parcel_error failure;
    int status = open_provider(port, "tcp", own, links, &description, &failure);
    if (status < 0)
        return fail(error, status, "%s; and tcp cannot stand in: %s", why, failure.text);
    fail(&port->fallback, PARCEL_EFABRIC, "%s", why);
    log_line(&port->context.log, LOG_LEVEL_WARN, "falling back to tcp, since %s", why);
    return 0;
}

int port_open_fabric(parcel_port *port, const union net_address *own, struct link **links,
                     parcel_error *error)
{
    struct ofi_description tried;
    parcel_error failure;
    int status = open_provider(port, port->asked.provider, own, links, &tried, &failure);
    if (status < 0 && tried.is_hardware && port_wants_local(&port->asked))
        return fall_back(port, own, links, failure.text, error);
    return status < 0 ? fail(error, status, "%s", failure.text) : 0;
}

int port_agree_on_fabric(parcel_port *port, const union net_address *own, struct link **links,
                         parcel_error *error)
{
    bool is_automatic = links[0] && port_wants_local(&port->asked);
    bool is_on_tcp = is_automatic && !port->fabric.is_hardware;
    parcel_error why = {0};
    if (is_on_tcp)
        fail(&why, 0, "rank %" PRIu64 " has no faster fabric%s%s", port->job.info.rank,
             port->fallback.code ? ": " : "", port->fallback.text);
    int status = job_agree_on_fallback(&port->job, &why, error);
    bool must_follow = status == 0 && is_automatic && !is_on_tcp && why.text[0];
    if (links[0] && (status < 0 || must_follow))
        ofi_close_links(links, port->asked.lanes);
    return must_follow ? fall_back(port, own, links, why.text, error) : status;
}
