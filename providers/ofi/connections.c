/* Dials, accepts and closes the connections of a link. */
#include "ofi/connections.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "rails/rails.h"

#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>

enum { EVENTS_PER_READ = 64, LISTEN_ATTEMPTS = 16, MOST_DOUBLINGS = 10 };
#define FIRST_REDIAL (100 * MICROSECOND)

/* A connection request whose greeting is with the core. */
struct caller {
    struct link_packet packet;
    struct list in_link;
    struct fi_info *info; /* NULL once it has been answered */
    _Alignas(16) struct connection_request request;
};

/* Names are zeroed before they are filled in. */
static int compare_names(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(union net_address));
}

static struct ofi_connection *connection_at(struct hash_node *node)
{
    return container_of(node, struct ofi_connection, by_token);
}

static struct ofi_connection *find(struct ofi_link *ofi, uint64_t token,
                                   const union net_address *name)
{
    struct hash_node *node = hash_table_find(&ofi->connections, token);
    while (node && compare_names(&connection_at(node)->name, name) != 0)
        node = hash_table_find_next(node);
    return node ? connection_at(node) : NULL;
}

/* ---- Endpoints ---- */

/* The shutdown reaches the peer even if a child process has inherited the socket. The provider then
 * fails what was posted, and returns any receive buffer that was half full. */
static void close_endpoint(struct fid_ep **ep)
{
    if (!*ep)
        return;
    fi_shutdown(*ep, 0);
    fi_close(&(*ep)->fid);
    *ep = NULL;
}

static void disconnect(struct ofi_link *ofi, struct ofi_connection *connection)
{
    ofi->dialling -= connection->ep && !connection->ready;
    connection->ready = NULL;
    connection->has_read = false;
    close_endpoint(&connection->ep);
    close_endpoint(&connection->loop);
    ofi->link.is_disarmed = true;
}

/* These return libfabric's result. */
static int open_endpoint(struct ofi_link *ofi, struct fi_info *info,
                         struct ofi_connection *connection, struct fid_ep **opened)
{
    struct fid_ep *ep = NULL;
    int result = fi_endpoint(ofi->domain, info, &ep, connection);
    if (result < 0)
        return result;
    if ((result = fi_ep_bind(ep, &ofi->eq->fid, 0)) == 0 &&
        (result = fi_ep_bind(ep, &ofi->ep->fid, 0)) == 0 &&
        (result = fi_ep_bind(ep, &ofi->cq->fid, FI_TRANSMIT | FI_RECV)) == 0)
        result = fi_enable(ep);
    if (result < 0)
        fi_close(&ep->fid);
    else
        *opened = ep;
    return result;
}

static void put_off_dialling(struct ofi_link *ofi, struct ofi_connection *connection, int cause)
{
    fail(&ofi->link.trouble, PARCEL_EFABRIC, "connecting to %s failed: %s",
         net_print(&connection->name).text, ofi_library.strerror(cause));
    connection->dial_at =
        clock_now() + (FIRST_REDIAL << min_u64(connection->failed_dials++, MOST_DOUBLINGS));
}

/* Whether a peer that cannot be reached has died is for its liveness connection to say. */
int cm_connect(struct ofi_link *ofi, struct ofi_connection *connection)
{
    if (connection->ep || connection->is_abandoned || clock_now() < connection->dial_at)
        return PARCEL_EAGAIN;
    int result = open_endpoint(ofi, ofi->info, connection, &connection->ep);
    if (result < 0) {
        errno = -result;
        return fail_errno(&ofi->link.trouble, PARCEL_ESYSTEM, "cannot open a connection");
    }
    ofi->dialling++;
    result =
        fi_connect(connection->ep, &connection->name, &connection->ours, sizeof connection->ours);
    if (result < 0) {
        disconnect(ofi, connection);
        put_off_dialling(ofi, connection, -result);
    }
    return PARCEL_EAGAIN;
}

/* ---- Answering ---- */

static void turn_away(struct ofi_link *ofi, struct fi_info *info)
{
    fi_reject(ofi->listener, info->handle, NULL, 0);
    ofi_library.freeinfo(info);
}

/* When both ends dial at once, the lower name's call stands. Neither has sent data by then. */
static void answer(struct ofi_link *ofi, struct ofi_connection *connection, struct fi_info *info)
{
    int order = compare_names(&connection->ours.name, &connection->name);
    struct fid_ep **ep = order == 0 ? &connection->loop : &connection->ep;
    if (order > 0 && !connection->ready)
        disconnect(ofi, connection);
    if (*ep || connection->is_abandoned || open_endpoint(ofi, info, connection, ep) < 0) {
        turn_away(ofi, info);
    } else if (fi_accept(*ep, NULL, 0) < 0) {
        turn_away(ofi, info);
        close_endpoint(ep);
    } else {
        connection->ready = order == 0 ? connection->ready : *ep;
        ofi_library.freeinfo(info);
    }
}

static struct link_packet *hear_caller(struct ofi_link *ofi, const struct fi_eq_cm_entry *entry,
                                       size_t data_size)
{
    struct caller *caller = data_size >= sizeof caller->request ? calloc(1, sizeof *caller) : NULL;
    if (!caller) {
        turn_away(ofi, entry->info);
        return NULL;
    }
    memcpy(&caller->request, entry->data, sizeof caller->request);
    struct ofi_connection *known = find(ofi, caller->request.token, &caller->request.name);
    if (known) {
        answer(ofi, known, entry->info);
        free(caller);
        return NULL;
    }
    caller->info = entry->info;
    caller->packet = (struct link_packet){.data = caller->request.greeting, .size = LINK_HEADROOM};
    list_append(&ofi->callers, &caller->in_link);
    return &caller->packet;
}

void cm_recycle_greeting(struct ofi_link *ofi, struct link_packet *greeting)
{
    struct caller *caller = container_of(greeting, struct caller, packet);
    if (caller->info)
        turn_away(ofi, caller->info);
    list_remove(&caller->in_link);
    free(caller);
}

static void take_failure(struct ofi_link *ofi)
{
    struct fi_eq_err_entry entry = {0};
    if (fi_eq_readerr(ofi->eq, &entry, 0) <= 0 || !entry.fid || entry.fid->fclass != FI_CLASS_EP)
        return;
    struct ofi_connection *connection = entry.fid->context;
    disconnect(ofi, connection);
    put_off_dialling(ofi, connection, abs(entry.err));
}

static void take_change(struct ofi_link *ofi, uint32_t event, const struct fid *ep)
{
    struct ofi_connection *connection = ep->context;
    if (event == FI_SHUTDOWN) {
        disconnect(ofi, connection);
    } else if (event == FI_CONNECTED && !connection->ready && ep == &connection->ep->fid) {
        connection->ready = connection->ep;
        connection->failed_dials = 0;
        ofi->dialling--;
    }
}

struct link_packet *cm_poll(struct ofi_link *ofi)
{
    _Alignas(struct fi_eq_cm_entry) unsigned char
        bytes[sizeof(struct fi_eq_cm_entry) + sizeof(struct connection_request)];
    const struct fi_eq_cm_entry *entry = (const void *)bytes;
    struct link_packet *greeting = NULL;
    for (int count = 0; count < EVENTS_PER_READ && !greeting; count++) {
        uint32_t event = 0;
        ofi_explain_hang_ups_in_advance();
        ssize_t size = fi_eq_read(ofi->eq, &event, bytes, sizeof bytes, 0);
        if (size == -FI_EAVAIL)
            take_failure(ofi);
        else if (size < (ssize_t)sizeof *entry)
            return NULL;
        else if (event == FI_CONNREQ)
            greeting = hear_caller(ofi, entry, (size_t)size - sizeof *entry);
        else
            take_change(ofi, event, entry->fid);
    }
    ofi->polls_until_events = 1;
    return greeting;
}

/* ---- Addresses ---- */

static struct ofi_connection *create(struct ofi_link *ofi, const struct link_peer *peer,
                                     const union net_address *name)
{
    struct ofi_connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    connection->name = *name;
    connection->ours.token = peer->token;
    memcpy(connection->ours.greeting, peer->greeting, sizeof peer->greeting);
    memcpy(&connection->ours.name, ofi->link.name, ofi->link.name_size);
    hash_table_add(&ofi->connections, &connection->by_token, peer->token);
    ofi_expect_peers(ofi, ofi->connections.count);
    list_each (struct caller, caller, &ofi->callers, in_link) {
        if (caller->info && find(ofi, caller->request.token, &caller->request.name) == connection) {
            answer(ofi, connection, caller->info);
            caller->info = NULL;
        }
    }
    return connection;
}

int cm_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    union net_address name = {.v6 = {0}};
    struct link_peer home = rails_home_of(peer);
    memcpy(&name, home.name, min_u64(home.name_size, sizeof name));
    if (name.any.sa_family != AF_INET && name.any.sa_family != AF_INET6)
        return fail(&link->trouble, PARCEL_EFABRIC, "its address is not an IP address");
    struct ofi_connection *connection = find(ofi, peer->token, &name);
    if (!connection && (connection = create(ofi, peer, &name)) == NULL)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    connection->users++;
    *address = (uintptr_t)connection;
    return 0;
}

/* libfabric does not give out the socket, so it is found by its two addresses. */
static void shut_socket_of(struct fid_ep *ep)
{
    union net_address near = {.v6 = {0}};
    union net_address far = {.v6 = {0}};
    if (fi_getname(&ep->fid, &near, &(size_t){sizeof near}) == 0 &&
        fi_getpeer(ep, &far, &(size_t){sizeof far}) == 0)
        shutdown(net_find_socket(&near, &far), SHUT_RDWR);
}

/* 1.17 frees a half-received read twice if its endpoint is closed, but not if its socket ends. It
 * then reports FI_SHUTDOWN, and the endpoint can be closed. */
void cm_abandon(struct link *link, uint64_t address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct ofi_connection *connection = cm_connection(address);
    if (connection->is_abandoned)
        return;
    connection->is_abandoned = true;
    if (connection->has_read && ofi->profile->cannot_close_in_mid_read)
        shut_socket_of(connection->ep);
    else
        disconnect(ofi, connection);
}

void cm_forget(struct link *link, uint64_t address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct ofi_connection *connection = cm_connection(address);
    if (--connection->users > 0)
        return;
    disconnect(ofi, connection);
    hash_table_remove(&ofi->connections, &connection->by_token);
    free(connection);
}

/* ---- The listener ---- */

static int listen_at(struct ofi_link *ofi, const union net_address *address)
{
    union net_address own;
    memcpy(&own, ofi->info->src_addr, ofi->info->src_addrlen);
    memcpy(ofi->info->src_addr, address, ofi->info->src_addrlen);
    int result = fi_passive_ep(ofi->fabric, ofi->info, &ofi->listener, NULL);
    memcpy(ofi->info->src_addr, &own, ofi->info->src_addrlen);
    if (result < 0) {
        ofi->listener = NULL;
    } else if ((result = fi_pep_bind(ofi->listener, &ofi->eq->fid, 0)) < 0 ||
               (result = fi_listen(ofi->listener)) < 0) {
        fi_close(&ofi->listener->fid);
        ofi->listener = NULL;
    }
    return result;
}

/* The provider must bind the socket itself, so another process may take a port that was free. */
static int listen_within(struct ofi_link *ofi, struct port_range ports)
{
    int result = -FI_EADDRINUSE;
    for (int attempt = 0; attempt < LISTEN_ATTEMPTS && result == -FI_EADDRINUSE; attempt++) {
        union net_address address = {.v6 = {0}};
        memcpy(&address, ofi->info->src_addr, ofi->info->src_addrlen);
        int probe = ports.low ? net_listen_within(&address.any, net_size(&address), ports) : -1;
        if (ports.low && probe < 0)
            return net_fail_to_listen(&ofi->link.trouble, PARCEL_ESYSTEM,
                                      "the fabric cannot listen", &address.any, ports);
        close_if_open(probe);
        result = listen_at(ofi, &address);
    }
    if (result < 0 && !files_have_room(1)) /* which the provider reports as EIO */
        return fail_errno(&ofi->link.trouble, PARCEL_ESYSTEM, "the fabric cannot listen");
    return ofi_check(ofi, "fi_listen", result);
}

int cm_open(struct ofi_link *ofi, struct port_range ports)
{
    ofi->listening_socket = -1;
    ofi->link.name_size = sizeof(union net_address);
    if (ofi_check(ofi, "fi_srx_context",
                  fi_srx_context(ofi->domain, ofi->info->rx_attr, &ofi->ep, NULL)) < 0 ||
        listen_within(ofi, ports) < 0 ||
        ofi_check(ofi, "fi_getname",
                  fi_getname(&ofi->listener->fid, ofi->link.name, &ofi->link.name_size)) < 0)
        return ofi->link.trouble.code;
    /* A child that held it would keep its port in use, long after this process had gone. */
    union net_address name = {.v6 = {0}};
    memcpy(&name, ofi->link.name, ofi->link.name_size);
    ofi->listening_socket = close_on_fork(net_find_socket(&name, NULL));
    fcntl(ofi->listening_socket, F_SETFD, FD_CLOEXEC);
    return 0;
}

static void destroy(struct hash_node *node)
{
    struct ofi_connection *connection = connection_at(node);
    close_endpoint(&connection->ep);
    close_endpoint(&connection->loop);
    free(connection);
}

void cm_shut(struct ofi_link *ofi)
{
    if (!ofi->listener)
        return;
    while (cm_poll(ofi))
        continue;
    list_each (struct caller, caller, &ofi->callers, in_link)
        cm_recycle_greeting(ofi, &caller->packet);
    hash_table_clear(&ofi->connections, destroy);
    if (ofi->listening_socket >= 0)
        keep_on_fork(ofi->listening_socket);
    fi_close(&ofi->listener->fid);
}
