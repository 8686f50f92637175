/* Makes connections, sends on them, and cuts them. */
#include "liveness/connection.h"

#include "base/error.h"
#include "base/files.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

void liveness_poll_socket(const struct liveness *liveness, int operation, int socket,
                          uint32_t events, void *what)
{
    epoll_ctl(liveness->epoll, operation, socket, &(struct epoll_event){events, {.ptr = what}});
}

struct connection *connection_create(struct liveness *liveness, enum connection_state state)
{
    struct connection *connection = malloc(sizeof *connection);
    if (connection) {
        *connection = (struct connection){.liveness = liveness, .state = state, .socket = -1};
        list_append(&liveness->all, &connection->node);
    }
    return connection;
}

void connection_adopt(struct connection *connection, int socket, uint32_t events)
{
    connection->socket = socket;
    connection->silent_ticks = 0;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    liveness_poll_socket(connection->liveness, EPOLL_CTL_ADD, socket, events, connection);
}

void connection_send(struct connection *connection, struct frame frame, const void *payload)
{
    frame.magic = FRAME_MAGIC;
    frame.version = WIRE_VERSION;
    struct iovec parts[] = {{&frame, sizeof frame}, {without_const(payload), frame.payload_size}};
    if (connection->socket >= 0)
        sendmsg(connection->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2},
                MSG_NOSIGNAL);
}

/* A request that has not been answered tries again on the next tick. */
void connection_cut(struct connection *connection)
{
    if (connection->socket >= 0) {
        /* Closing with unread bytes resets the connection, which could lose our last words. */
        recv(connection->socket, NULL, MIB, MSG_TRUNC);
        liveness_poll_socket(connection->liveness, EPOLL_CTL_DEL, connection->socket, 0, NULL);
        hang_up(connection->socket);
    }
    if (connection->peer) {
        peer_fail(connection->peer, "the handshake was broken off");
        peer_drop(connection->peer);
    }
    free(connection->payload);
    *connection =
        (struct connection){.node = connection->node,
                            .liveness = connection->liveness,
                            .socket = -1,
                            .request = connection->request,
                            .state = connection->request ? CONNECTION_RESTING : CONNECTION_CUT};
}

void connection_report_request(struct connection *connection, const parcel_error *result)
{
    struct liveness *liveness = connection->liveness;
    struct connect_request *request = connection->request;
    connection->request = NULL;
    lock_acquire(&liveness->lock);
    bool is_abandoned = request->is_abandoned;
    request->result = *result;
    request->peer = connection->peer ? connection->peer->id : PARCEL_NO_PEER;
    request->is_over = true;
    lock_release(&liveness->lock);
    if (is_abandoned) {
        free(request);
        if (connection->peer)
            peer_leave(connection->peer);
    }
    liveness->context->host->wake(liveness->context->host);
}

void connection_explain_failure(const struct connection *connection, int cause,
                                parcel_error *reason)
{
    char buffer[128];
    const struct liveness *liveness = connection->liveness;
    if (cause == 0 || cause == ECONNRESET || cause == ECONNREFUSED || cause == EPIPE)
        fail(reason, 0, "its process has ended");
    else if (connection->peer && !peer_is_guest(connection->peer))
        fail(reason, 0, "it cannot be reached at %s from %s: %s",
             net_print(&liveness->rank_addresses[connection->peer->id]).text,
             net_print(&liveness->address).text, strerror_r(cause, buffer, sizeof buffer));
    else
        fail(reason, 0, "it cannot be reached: %s", strerror_r(cause, buffer, sizeof buffer));
}
