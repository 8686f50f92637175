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
#define TIME_TO_FLUSH MILLISECOND

/* A connection request whose greeting is with the core. */
struct caller {
    struct link_packet packet;
    struct list in_link;
    struct fi_info *info; /* NULL once it has been answered */
    _Alignas(16) struct connection_request request;
};

struct closing {
    struct list in_link;
    struct fid_ep *ep;
    uint64_t flushed_at;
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
 * fails what was posted, and returns any receive buffer that was half full.
 *
 * It stops a queue pair too. But closing one drops its completions, with the packets and receive
 * buffers that they name, so that waits until they have been read. */
void cm_close(struct ofi_link *ofi, struct fid_ep **ep)
{
    if (!*ep)
        return;
    bool has_dialled = fi_shutdown(*ep, 0) == 0;
    struct closing *closing =
        has_dialled && ofi_has_queue_pairs(ofi->profile) ? malloc(sizeof *closing) : NULL;
    if (closing) {
        closing->ep = *ep;
        closing->flushed_at = clock_now() + TIME_TO_FLUSH;
        closing->ep->fid.context = NULL;
        list_append(&ofi->closing, &closing->in_link);
    } else {
        fi_close(&(*ep)->fid);
    }
    *ep = NULL;
    ofi->link.is_disarmed = true;
}

void cm_finish_closing(struct ofi_link *ofi, uint64_t now)
{
    list_each (struct closing, closing, &ofi->closing, in_link) {
        if (now < closing->flushed_at)
            return;
        list_remove(&closing->in_link);
        fi_close(&closing->ep->fid);
        free(closing);
    }
}

/* 1.17 frees a half-received read twice if its endpoint is closed, but not if its socket ends.
 * libfabric does not give out the socket, so it is found by its two addresses. */
bool cm_may_close_now(const struct ofi_link *ofi, struct fid_ep *ep, bool has_read)
{
    union net_address near = {.v6 = {0}};
    union net_address far = {.v6 = {0}};
    if (!has_read || !ofi->profile->cannot_close_in_mid_read)
        return true;
    if (fi_getname(&ep->fid, &near, &(size_t){sizeof near}) == 0 &&
        fi_getpeer(ep, &far, &(size_t){sizeof far}) == 0)
        shutdown(net_find_socket(&near, &far), SHUT_RDWR);
    return false;
}

static void disconnect(struct ofi_link *ofi, struct ofi_connection *connection)
{
    ofi->dialling -= connection->ep && !connection->ready;
    connection->ready = NULL;
    connection->has_read = false;
    cm_close(ofi, &connection->ep);
    cm_close(ofi, &connection->loop);
}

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

/* verbs 1.17 goes by the info's address, and resolves it within fi_endpoint. */
int cm_dial(struct ofi_link *ofi, struct ofi_connection *connection, uint16_t epoch,
            struct fid_ep **ep)
{
    struct fi_info info = *ofi->info;
    struct connection_request request = connection->ours;
    request.epoch = epoch;
    if (ofi_has_queue_pairs(ofi->profile)) {
        info.dest_addr = &connection->name;
        info.dest_addrlen = net_size(&connection->name);
    }
    int result = open_endpoint(ofi, &info, connection, ep);
    if (result == 0 &&
        (result = fi_connect(*ep, &connection->name, &request, CONNECTION_REQUEST_SIZE)) < 0)
        cm_close(ofi, ep);
    ofi->polls_until_events = 1;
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
    int result = cm_dial(ofi, connection, 0, &connection->ep);
    if (result == -EMFILE || result == -ENFILE || result == -ENOMEM || result == -ENOBUFS) {
        errno = -result;
        return fail_errno(&ofi->link.trouble, PARCEL_ESYSTEM, "cannot open a connection");
    }
    ofi->dialling += result == 0;
    if (result < 0)
        put_off_dialling(ofi, connection, -result);
    return PARCEL_EAGAIN;
}

/* ---- Answering ---- */

void cm_turn_away(struct ofi_link *ofi, struct fi_info *info)
{
    fi_reject(ofi->listener, info->handle, NULL, 0);
    ofi_library.freeinfo(info);
}

int cm_accept(struct ofi_link *ofi, struct ofi_connection *connection, struct fi_info *info,
              struct fid_ep **ep)
{
    int result = open_endpoint(ofi, info, connection, ep);
    if (result == 0 && (result = fi_accept(*ep, NULL, 0)) == 0) {
        ofi_library.freeinfo(info);
        return 0;
    }
    cm_turn_away(ofi, info);
    cm_close(ofi, ep);
    return result;
}

/* When both ends dial at once, the lower name's call stands. Neither has sent data by then. */
static void answer(struct ofi_link *ofi, struct ofi_connection *connection, struct fi_info *info)
{
    int order = compare_names(&connection->ours.name, &connection->name);
    struct fid_ep **ep = order == 0 ? &connection->loop : &connection->ep;
    if (order > 0 && !connection->ready)
        disconnect(ofi, connection);
    if (*ep || connection->is_abandoned)
        cm_turn_away(ofi, info);
    else if (cm_accept(ofi, connection, info, ep) < 0 || order == 0)
        return;
    else if (ofi_has_queue_pairs(ofi->profile)) /* the far one takes nothing until FI_CONNECTED */
        ofi->dialling++;
    else
        connection->ready = *ep;
}

static struct link_packet *hear_caller(struct ofi_link *ofi, const struct fi_eq_cm_entry *entry,
                                       size_t data_size)
{
    struct caller *caller = data_size >= CONNECTION_REQUEST_SIZE ? calloc(1, sizeof *caller) : NULL;
    if (!caller) {
        cm_turn_away(ofi, entry->info);
        return NULL;
    }
    memcpy(&caller->request, entry->data, CONNECTION_REQUEST_SIZE);
    struct ofi_connection *known = find(ofi, caller->request.token, &caller->request.name);
    if (known || caller->request.epoch != 0) {
        if (!known)
            cm_turn_away(ofi, entry->info);
        else if (caller->request.epoch != 0)
            one_sided_answer(ofi, known, caller->request.epoch, entry->info);
        else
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
        cm_turn_away(ofi, caller->info);
    list_remove(&caller->in_link);
    free(caller);
}

static void take_failure(struct ofi_link *ofi)
{
    struct fi_eq_err_entry entry = {0};
    if (fi_eq_readerr(ofi->eq, &entry, 0) <= 0 || !entry.fid || entry.fid->fclass != FI_CLASS_EP)
        return;
    struct ofi_connection *connection = entry.fid->context;
    if (!connection || one_sided_take_event(ofi, &connection->one_sided, entry.fid, false))
        return;
    disconnect(ofi, connection);
    put_off_dialling(ofi, connection, abs(entry.err));
}

static void take_change(struct ofi_link *ofi, uint32_t event, const struct fid *ep)
{
    struct ofi_connection *connection = ep->context;
    if (!connection || one_sided_take_event(ofi, &connection->one_sided, ep, event == FI_CONNECTED))
        return;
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
    list_append(&ofi->all_connections, &connection->in_link);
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

void cm_abandon(struct link *link, uint64_t address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct ofi_connection *connection = cm_connection(address);
    if (connection->is_abandoned)
        return;
    connection->is_abandoned = true;
    one_sided_abandon(ofi, &connection->one_sided);
    if (cm_may_close_now(ofi, connection->ep, connection->has_read))
        disconnect(ofi, connection);
}

static void destroy(struct ofi_link *ofi, struct ofi_connection *connection)
{
    disconnect(ofi, connection);
    cm_close(ofi, &connection->one_sided.outgoing);
    cm_close(ofi, &connection->one_sided.incoming);
    hash_table_remove(&ofi->connections, &connection->by_token);
    list_remove(&connection->in_link);
    free(connection);
}

void cm_forget(struct link *link, uint64_t address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct ofi_connection *connection = cm_connection(address);
    if (--connection->users == 0)
        destroy(ofi, connection);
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
    bool has_sockets = !ofi_has_queue_pairs(ofi->profile);
    ofi->listening_socket = -1;
    ofi->link.name_size = sizeof(union net_address);
    if (ofi_check(ofi, "fi_srx_context",
                  fi_srx_context(ofi->domain, ofi->info->rx_attr, &ofi->ep, NULL)) < 0 ||
        listen_within(ofi, has_sockets ? ports : (struct port_range){0}) < 0 ||
        ofi_check(ofi, "fi_getname",
                  fi_getname(&ofi->listener->fid, ofi->link.name, &ofi->link.name_size)) < 0)
        return ofi->link.trouble.code;
    if (!has_sockets)
        return 0;
    /* A child that held it would keep its port in use, long after this process had gone. */
    union net_address name = {.v6 = {0}};
    memcpy(&name, ofi->link.name, ofi->link.name_size);
    ofi->listening_socket = close_on_fork(net_find_socket(&name, NULL));
    fcntl(ofi->listening_socket, F_SETFD, FD_CLOEXEC);
    return 0;
}

void cm_shut(struct ofi_link *ofi)
{
    if (!ofi->listener)
        return;
    while (cm_poll(ofi))
        continue;
    list_each (struct caller, caller, &ofi->callers, in_link)
        cm_recycle_greeting(ofi, &caller->packet);
    list_each (struct ofi_connection, connection, &ofi->all_connections, in_link)
        destroy(ofi, connection);
    hash_table_clear(&ofi->connections, NULL);
    cm_finish_closing(ofi, NEVER);
    if (ofi->listening_socket >= 0)
        keep_on_fork(ofi->listening_socket);
    fi_close(&ofi->listener->fid);
}
