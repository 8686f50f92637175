/* One liveness connection's socket: dialling, frames in and out, and its end. */
#include "base/error.h"
#include "base/files.h"
#include "liveness/connection.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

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
        peer_fail(connection->liveness->engine, connection->peer, "the handshake was broken off");
        peer_drop(connection->liveness->engine, connection->peer);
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
            peer_leave(liveness->engine, connection->peer);
    }
    liveness->engine->host->wake(liveness->engine->host);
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

void connection_give_up(struct connection *connection, int cause)
{
    parcel_error reason;
    connection_explain_failure(connection, cause, &reason);
    connection_lost(connection, reason.text);
}

void connection_break(struct connection *connection, int cause)
{
    if (connection->request)
        connection->request->last_errno = cause;
    if (!connection->peer || peer_is_guest(connection->peer)) {
        connection_give_up(connection, cause);
        return;
    }
    connection->state = CONNECTION_BROKEN;
    connection->cause = cause;
    connection->liveness->has_broken = true;
}

void connection_dial(struct connection *connection, const union net_address *address)
{
    int dialler = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    connection->state = dialler < 0 ? CONNECTION_RESTING : CONNECTION_DIALLING;
    if (dialler < 0)
        return; /* our own shortage is no fault of the peer's */
    if (connect(dialler, &address->any, net_size(address)) == 0 || errno == EINPROGRESS) {
        connection_adopt(connection, dialler, EPOLLOUT);
        return;
    }
    int cause = errno;
    close(dialler);
    connection_break(connection, cause);
}

void connection_finish_dialling(struct connection *connection)
{
    int cause = 0;
    getsockopt(connection->socket, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    if (cause != 0) {
        connection_break(connection, cause);
        return;
    }
    liveness_poll_socket(connection->liveness, EPOLL_CTL_MOD, connection->socket, EPOLLIN,
                         connection);
    connection_connected(connection);
    connection_review(connection);
}

/* Reads towards `size` bytes in all. False if they are not there yet, or the
 * connection has ended. */
static bool fill(struct connection *connection, void *part, size_t offset, size_t size)
{
    while (connection->received < offset + size) {
        size_t done = connection->received - offset;
        ssize_t got = recv(connection->socket, (unsigned char *)part + done, size - done, 0);
        if (got == 0 || (got < 0 && errno != EAGAIN))
            connection_break(connection, got == 0 ? 0 : errno);
        if (got <= 0)
            return false;
        connection->received += (size_t)got;
    }
    return true;
}

void connection_read(struct connection *connection, int most_frames)
{
    struct frame *frame = &connection->frame;
    for (int count = 0;
         count < most_frames && connection->socket >= 0 && connection->state != CONNECTION_BROKEN &&
         fill(connection, frame, 0, sizeof *frame);
         count++) {
        bool is_sound = frame->magic == FRAME_MAGIC && frame->payload_size <= FRAME_MAX_PAYLOAD;
        if (!is_sound || (!connection->payload &&
                          (connection->payload = calloc(1, frame->payload_size + 1)) == NULL)) {
            if (connection->request)
                connection->request->last_errno = EPROTO;
            connection_lost(connection, is_sound ? "this port is out of memory"
                                                 : "it sent something that is not a frame");
            return;
        }
        if (!fill(connection, connection->payload, sizeof *frame, frame->payload_size))
            return;
        connection->silent_ticks = 0;
        connection_hear(connection);
        free(connection->payload);
        connection->payload = NULL;
        connection->received = 0;
    }
}
