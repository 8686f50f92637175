/* Opens what guests need beside the job's fabric: a link on tcp, which is encrypted unless both
 * ends have said otherwise. The liveness thread then chooses for each guest. */
#include "base/error.h"
#include "port/port.h"

#include <string.h>

static bool has_link(const parcel_port *port, enum transport transport)
{
    return port->context.lanes->endpoints[transport].link != NULL;
}

static bool write_record(const struct context *context, enum transport transport,
                         const char *protocol, struct bytes *record)
{
    struct wire_address address = context->address;
    address.incarnation = address.host_id = 0;
    address.max_parcel = options_max_parcel(&context->options, true);
    address.features = WIRE_FEATURES | (transport == TRANSPORT_ENCRYPTED_TCP ? WIRE_ENCRYPTS : 0);
    address.packet_size = (uint32_t)context->lanes->endpoints[transport].link->traits.packet_size;
    memcpy(address.fabric, protocol, sizeof address.fabric);
    return bytes_append(record, &address, sizeof address) &&
           lanes_write_names(context, transport, WIRE_FIELD_FABRIC_NAMES, record);
}

/* No rank uses it, so its keyring has none. */
static int open_tcp(parcel_port *port, bool encrypts, const union net_address *own,
                    parcel_error *error)
{
    enum transport transport = encrypts ? TRANSPORT_ENCRYPTED_TCP : TRANSPORT_TCP;
    struct guest_link *link = &port->guest_links[encrypts];
    struct ofi_description description;
    if (has_link(port, transport))
        return port->liveness_setup.guest_links[encrypts] ? 0 : fail_plainly(error, PARCEL_ENOMEM);
    if (encrypts && !link->keyring &&
        (link->keyring = keyring_create(&(struct digest){{0}}, 0, 0)) == NULL)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status = port_add_tcp(port, transport, own, link->keyring, &description, error);
    if (status < 0) {
        error_append(error,
                     "; guests need a link of their own on tcp, unless both ends set encrypt");
        return status;
    }
    if (!write_record(&port->context, transport, description.protocol, &link->record))
        return fail_plainly(error, PARCEL_ENOMEM);
    port->liveness_setup.guest_links[encrypts] = link;
    return 0;
}

/* With encrypt=on or off, guests can use the fabric, and so the port can do without this. */
static bool try_tcp(parcel_port *port, bool encrypts, const union net_address *own)
{
    parcel_error why;
    bool is_open = open_tcp(port, encrypts, own, &why) == 0;
    if (!is_open)
        log_line(&port->context.log, LOG_LEVEL_WARN, "only the fabric takes some guests: %s",
                 why.text);
    return is_open;
}

static int open_links(parcel_port *port, struct credentials *credentials,
                      const union net_address *own, parcel_error *error)
{
    uint64_t encrypt = port->asked.encrypt;
    bool fabric_will_do = strcmp(port->fabric.provider, "tcp") == 0 && own &&
                          net_same_host(&port->fabric.address.any, &own->any);
    if (encrypt == OPTION_AUTO)
        return credentials->tls ? open_tcp(port, true, own, error) : 0;
    if (!fabric_will_do)
        try_tcp(port, encrypt == OPTION_ON, own);
    if (encrypt == OPTION_OFF && credentials->tls && !try_tcp(port, true, own))
        credentials->method = SECURITY_PROOF;
    return 0;
}

int port_go_beyond_loopback(parcel_port *port, const union net_address *own, parcel_error *error)
{
    if (port->liveness_setup.beyond_loopback)
        return 0;
    struct credentials *credentials =
        credentials_beyond_loopback(port->guest_credentials, port->asked.encrypt != OPTION_OFF);
    int status = !credentials                        ? fail_plainly(error, PARCEL_ENOMEM)
                 : port_may_use_fabric(&port->asked) ? open_links(port, credentials, own, error)
                                                     : 0;
    if (status < 0)
        credentials_drop(credentials);
    else
        port->liveness_setup.beyond_loopback = credentials;
    return status;
}

/* The port's record may be read at any time once it has gone beyond loopback. So it gets no fabric
 * after that, and tcp stands in. */
static int reach_out(parcel_port *port, const union net_address *far, parcel_error *error)
{
    union net_address loopback = {
        .v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    union net_address route;
    const union net_address *own = net_route_to(far, &route) ? &route : NULL;
    bool is_beyond = net_is_beyond_loopback(far);
    int status = 0;
    if (port_may_use_fabric(&port->asked) && !has_link(port, TRANSPORT_FABRIC) &&
        !(is_beyond && port->asked.encrypt == OPTION_AUTO))
        status = port->liveness_setup.beyond_loopback ? open_tcp(port, false, &loopback, error)
                                                      : port_add_fabric_late(port, own, error);
    if (status == 0)
        status = port_add_overflow_late(port, error);
    return status == 0 && is_beyond ? port_go_beyond_loopback(port, own, error) : status;
}

int port_reach_out(parcel_port *port, const union net_address *far, parcel_error *error)
{
    lock_acquire(&port->lock);
    int status = reach_out(port, far, error);
    lock_release(&port->lock);
    return status;
}

void port_free_guest_links(parcel_port *port)
{
    credentials_drop(port->liveness_setup.beyond_loopback);
    for (size_t i = 0; i < count_of(port->guest_links); i++) {
        bytes_clear(&port->guest_links[i].record);
        keyring_free(port->guest_links[i].keyring);
    }
}
