/* Turns what a socket brings into steps of the protocol. */
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "job/liveness/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

enum { READ_SIZE = 4096, FEW_STRANGERS = 32 };

void connection_dial(struct connection *connection)
{
    if (!connection->request && !peer_has_address(connection->peer)) {
        connection->state = CONNECTION_RESTING;
        peer_contact(connection->peer); /* which has it looked up */
        return;
    }
    const union net_address *address =
        connection->request ? &connection->request->address : &connection_rank(connection)->address;
    int dialler = socket_closed_on_fork(address->any.sa_family, SOCK_STREAM);
    connection->state = dialler < 0 ? CONNECTION_RESTING : CONNECTION_DIALLING;
    if (dialler < 0 && connection->request)
        connection->request->last_errno = errno;
    if (dialler < 0)
        return; /* our own shortage is no fault of the peer's */
    if (connect(dialler, &address->any, net_size(address)) == 0 || errno == EINPROGRESS) {
        if (!connection_adopt(connection, dialler, EPOLLOUT)) {
            connection_hang_up(connection);
            connection->state = CONNECTION_RESTING;
        }
        return;
    }
    int cause = errno;
    close_if_open(dialler);
    if (cause == EADDRNOTAVAIL && !connection->request) /* and nor is a lack of free ports */
        connection->state = CONNECTION_RESTING;
    else
        connection_break(connection, cause);
}

void connection_finish_dialling(struct connection *connection)
{
    int cause = 0;
    getsockopt(connection->socket.descriptor, SOL_SOCKET, SO_ERROR, &cause,
               &(socklen_t){sizeof cause});
    if (cause != 0) {
        connection_break(connection, cause);
        return;
    }
    liveness_poll_socket(connection->liveness, EPOLL_CTL_MOD, connection->socket.descriptor,
                         EPOLLIN, connection);
    connection_connected(connection);
    connection_review(connection);
}

/* False if there is no whole one, or the connection has ended. */
static bool hear_next_frame(struct connection *connection)
{
    struct bytes *unread = &connection->unread;
    struct frame *frame = &connection->frame;
    if (unread->size < sizeof *frame || connection->state == CONNECTION_BROKEN)
        return false;
    memcpy(frame, unread->data, sizeof *frame);
    bool is_sound = frame->magic == FRAME_MAGIC && frame->payload_size <= FRAME_MAX_PAYLOAD;
    if (is_sound && unread->size < sizeof *frame + frame->payload_size)
        return false;
    unsigned char *payload = is_sound ? calloc(1, frame->payload_size + 1) : NULL;
    if (!payload) {
        if (connection->request)
            connection->request->last_errno = EPROTO;
        if (is_sound && connection->peer) /* first, since that is no news for other ranks */
            peer_fail(connection->peer, "this port is out of memory");
        connection_lost(connection, "it sent something that is not a frame");
        return false;
    }
    connection->payload = memcpy(payload, unread->data + sizeof *frame, frame->payload_size);
    bytes_consume(unread, sizeof *frame + frame->payload_size);
    connection->silent_ticks = 0;
    connection->may_be_unaccepted &= frame->kind == FRAME_BUSY;
    if (connection_rank(connection))
        connection->liveness->ticks_unheard = 0;
    connection_hear(connection);
    free(payload);
    return true;
}

/* False once there is nothing more to read. */
static bool read_once(struct connection *connection)
{
    parcel_error why;
    int status = secure_receive(&connection->socket, &connection->unread, READ_SIZE, &why);
    if (status == PARCEL_EAGAIN)
        return false;
    if (status == 0)
        connection_flush(connection); /* what has waited for the handshake */
    if (connection->state == CONNECTION_LINGERING)
        connection_cut(connection);
    else if (status == PARCEL_EPEER)
        connection_break(connection, errno);
    else if (status < 0)
        connection_distrust(connection, &why);
    while (status == 0 && hear_next_frame(connection))
        continue;
    return status == 0;
}

void connection_read(struct connection *connection, int most_reads)
{
    while (most_reads-- > 0 && connection->socket.descriptor >= 0 &&
           connection->state != CONNECTION_BROKEN && read_once(connection))
        continue;
}

/* ---- Accepting ---- */

void liveness_take_spare(struct liveness *liveness)
{
    if (liveness->spare < 0)
        liveness->spare = close_on_fork(eventfd(0, EFD_CLOEXEC));
}

/* A dialler that heard nothing would take this port for dead. False if there was none to tell. */
static bool turn_away_next(struct liveness *liveness)
{
    parcel_error why;
    fail_errno(&why, 0, "it has no descriptor for another connection");
    close_if_open(liveness->spare);
    liveness->spare = -1;
    struct connection dialler = {.liveness = liveness,
                                 .state = CONNECTION_STRANGER,
                                 .socket.descriptor = accept_closed_on_fork(liveness->listener)};
    bool was_there = dialler.socket.descriptor >= 0;
    int cause = errno;
    connection_send_text(&dialler, (struct frame){.kind = FRAME_BUSY}, why.text);
    connection_hang_up(&dialler);
    liveness_take_spare(liveness);
    errno = cause;
    return was_there;
}

/* Anyone can be a stranger, so they may not take the program's descriptors. An honest one returns.
 */
static void turn_away_oldest(struct liveness *liveness, size_t most)
{
    list_each (struct connection, stranger, &liveness->strangers, in_strangers) {
        if (liveness->stranger_count <= most)
            return;
        if (connection_may_be_of_rank(stranger))
            continue;
        connection_send_text(stranger, (struct frame){.kind = FRAME_BUSY},
                             "too many are connecting at once");
        connection_cut(stranger);
    }
}

void liveness_accept_strangers(struct liveness *liveness)
{
    size_t most = max_u64((size_t)sysconf(_SC_OPEN_MAX) / 4, FEW_STRANGERS);
    liveness_take_spare(liveness);
    for (int count = 0; count < SOMAXCONN; count++) {
        int stranger = accept_closed_on_fork(liveness->listener);
        struct connection *connection =
            stranger >= 0 ? connection_create(liveness, CONNECTION_STRANGER) : NULL;
        if (connection) {
            connection_adopt(connection, stranger, EPOLLIN);
            turn_away_oldest(liveness, most);
        } else if (stranger >= 0 || (errno != EMFILE && errno != ENFILE) ||
                   !turn_away_next(liveness)) {
            liveness->is_listener_paused |=
                stranger >= 0 || errno != EAGAIN; /* until the next tick */
            close_if_open(stranger);
            break;
        }
    }
    if (liveness->is_listener_paused)
        liveness_poll_socket(liveness, EPOLL_CTL_MOD, liveness->listener, 0, &liveness->listener);
}
