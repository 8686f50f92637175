/* Turns what a socket brings into steps of the protocol. */
#include "liveness/socket.h"

#include "base/files.h"
#include "liveness/connection.h"
#include "liveness/protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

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
