/* One tether's socket: dialling, frames in and out, and its end. */
#include "base/error.h"
#include "base/files.h"
#include "tether/tether.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

void tethers_poll_socket(const struct tethers *tethers, int operation, int socket, uint32_t events,
                         void *what)
{
    epoll_ctl(tethers->epoll, operation, socket, &(struct epoll_event){events, {.ptr = what}});
}

struct tether *tether_create(struct tethers *tethers, enum tether_state state)
{
    struct tether *tether = malloc(sizeof *tether);
    if (tether) {
        *tether = (struct tether){.tethers = tethers, .state = state, .socket = -1};
        list_append(&tethers->all, &tether->node);
    }
    return tether;
}

void tether_adopt(struct tether *tether, int socket, uint32_t events)
{
    tether->socket = socket;
    tether->silent_ticks = 0;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    tethers_poll_socket(tether->tethers, EPOLL_CTL_ADD, socket, events, tether);
}

void tether_send(struct tether *tether, struct frame frame, const void *payload)
{
    frame.magic = FRAME_MAGIC;
    frame.version = WIRE_VERSION;
    struct iovec parts[] = {{&frame, sizeof frame}, {without_const(payload), frame.payload_size}};
    if (tether->socket >= 0)
        sendmsg(tether->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
}

/* A visit that has not been answered tries again on the next tick. */
void tether_cut(struct tether *tether)
{
    if (tether->socket >= 0) {
        /* Closing with unread bytes resets the connection, which could lose our last words. */
        recv(tether->socket, NULL, MIB, MSG_TRUNC);
        tethers_poll_socket(tether->tethers, EPOLL_CTL_DEL, tether->socket, 0, NULL);
        hang_up(tether->socket);
    }
    if (tether->peer) {
        peer_fail(tether->tethers->engine, tether->peer, "the handshake was broken off");
        peer_drop(tether->tethers->engine, tether->peer);
    }
    free(tether->payload);
    *tether = (struct tether){.node = tether->node,
                              .tethers = tether->tethers,
                              .socket = -1,
                              .visit = tether->visit,
                              .state = tether->visit ? TETHER_RESTING : TETHER_CUT};
}

void tether_report_visit(struct tether *tether, const parcel_error *result)
{
    struct tethers *tethers = tether->tethers;
    struct visit *visit = tether->visit;
    tether->visit = NULL;
    lock_acquire(&tethers->lock);
    bool is_abandoned = visit->is_abandoned;
    visit->result = *result;
    visit->peer = tether->peer ? tether->peer->id : PARCEL_NO_PEER;
    visit->is_over = true;
    lock_release(&tethers->lock);
    if (is_abandoned) {
        free(visit);
        if (tether->peer)
            peer_leave(tethers->engine, tether->peer);
    }
    tethers->engine->host->wake(tethers->engine->host);
}

void tether_explain_failure(const struct tether *tether, int cause, parcel_error *reason)
{
    char buffer[128];
    const struct tethers *tethers = tether->tethers;
    if (cause == 0 || cause == ECONNRESET || cause == ECONNREFUSED || cause == EPIPE)
        fail(reason, 0, "its process has ended");
    else if (tether->peer && !peer_is_guest(tether->peer))
        fail(reason, 0, "it cannot be reached at %s from %s: %s",
             net_print(&tethers->rank_addresses[tether->peer->id]).text,
             net_print(&tethers->address).text, strerror_r(cause, buffer, sizeof buffer));
    else
        fail(reason, 0, "it cannot be reached: %s", strerror_r(cause, buffer, sizeof buffer));
}

void tether_give_up(struct tether *tether, int cause)
{
    parcel_error reason;
    tether_explain_failure(tether, cause, &reason);
    tether_lost(tether, reason.text);
}

void tether_break(struct tether *tether, int cause)
{
    if (tether->visit)
        tether->visit->last_errno = cause;
    if (!tether->peer || peer_is_guest(tether->peer)) {
        tether_give_up(tether, cause);
        return;
    }
    tether->state = TETHER_BROKEN;
    tether->cause = cause;
    tether->tethers->has_broken = true;
}

void tether_dial(struct tether *tether, const union net_address *address)
{
    int dialler = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    tether->state = dialler < 0 ? TETHER_RESTING : TETHER_DIALLING;
    if (dialler < 0)
        return; /* our own shortage is no fault of the peer's */
    if (connect(dialler, &address->any, net_size(address)) == 0 || errno == EINPROGRESS) {
        tether_adopt(tether, dialler, EPOLLOUT);
        return;
    }
    int cause = errno;
    close(dialler);
    tether_break(tether, cause);
}

void tether_finish_dialling(struct tether *tether)
{
    int cause = 0;
    getsockopt(tether->socket, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    if (cause != 0) {
        tether_break(tether, cause);
        return;
    }
    tethers_poll_socket(tether->tethers, EPOLL_CTL_MOD, tether->socket, EPOLLIN, tether);
    tether_connected(tether);
    tether_review(tether);
}

/* Reads towards `size` bytes in all. False if they are not there yet, or the
 * connection has ended. */
static bool fill(struct tether *tether, void *part, size_t offset, size_t size)
{
    while (tether->received < offset + size) {
        size_t done = tether->received - offset;
        ssize_t got = recv(tether->socket, (unsigned char *)part + done, size - done, 0);
        if (got == 0 || (got < 0 && errno != EAGAIN))
            tether_break(tether, got == 0 ? 0 : errno);
        if (got <= 0)
            return false;
        tether->received += (size_t)got;
    }
    return true;
}

void tether_read(struct tether *tether, int most_frames)
{
    struct frame *frame = &tether->frame;
    for (int count = 0; count < most_frames && tether->socket >= 0 &&
                        tether->state != TETHER_BROKEN && fill(tether, frame, 0, sizeof *frame);
         count++) {
        bool is_sound = frame->magic == FRAME_MAGIC && frame->payload_size <= FRAME_MAX_PAYLOAD;
        if (!is_sound ||
            (!tether->payload && (tether->payload = calloc(1, frame->payload_size + 1)) == NULL)) {
            if (tether->visit)
                tether->visit->last_errno = EPROTO;
            tether_lost(tether, is_sound ? "this port is out of memory"
                                         : "it sent something that is not a frame");
            return;
        }
        if (!fill(tether, tether->payload, sizeof *frame, frame->payload_size))
            return;
        tether->silent_ticks = 0;
        tether_hear(tether);
        free(tether->payload);
        tether->payload = NULL;
        tether->received = 0;
    }
}
