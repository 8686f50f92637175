/* Moves bytes between a socket, its handshake and its owner. */
#include "job/security/socket.h"

#include "base/util.h"

#include <errno.h>
#include <sys/socket.h>

static bool is_passing(int cause)
{
    return cause == EAGAIN || cause == EINTR;
}

static bool send_some(int descriptor, struct bytes *bytes)
{
    ssize_t sent =
        bytes->size ? send(descriptor, bytes->data, bytes->size, MSG_NOSIGNAL | MSG_DONTWAIT) : 0;
    if (sent > 0)
        bytes_consume(bytes, (size_t)sent);
    return sent >= 0 || is_passing(errno);
}

/* The buffer grows with what has come, and never by what a header claims. */
static int receive_some(int descriptor, struct bytes *bytes, size_t so_far, size_t most)
{
    size_t wanted = min_u64(max_u64(so_far, 4 * KIB), most);
    unsigned char *end = bytes_reserve(bytes, wanted);
    errno = end ? 0 : ENOMEM;
    ssize_t got = end ? recv(descriptor, end, wanted, MSG_DONTWAIT) : 0;
    if (got <= 0)
        return is_passing(errno) ? PARCEL_EAGAIN : PARCEL_EPEER;
    bytes->size += (size_t)got;
    return 0;
}

bool secure_begin(struct secure_socket *socket, int descriptor, const struct handshake_setup *setup)
{
    struct handshake_setup whole = *setup;
    whole.socket = descriptor;
    *socket = (struct secure_socket){.descriptor = descriptor};
    return handshake_begin(&socket->handshake, &whole, &socket->outgoing);
}

void secure_end(struct secure_socket *socket)
{
    handshake_end(&socket->handshake);
    bytes_clear(&socket->incoming);
    bytes_clear(&socket->outgoing);
}

int secure_receive(struct secure_socket *socket, struct bytes *plaintext, size_t most,
                   parcel_error *why)
{
    size_t before = plaintext->size;
    bool is_plain = secure_is_trusted(socket) && !socket->handshake.tls;
    int status =
        receive_some(socket->descriptor, is_plain ? plaintext : &socket->incoming, before, most);
    if (status == 0 && !is_plain) {
        status = handshake_receive(&socket->handshake, &socket->incoming, plaintext,
                                   &socket->outgoing, why);
        send_some(socket->descriptor, &socket->outgoing);
        plaintext->size = status < 0 ? before : plaintext->size;
    }
    if (status == PARCEL_EPEER && secure_is_in_handshake(socket))
        socket->handshake.state = HANDSHAKE_FAILED;
    if (status == PARCEL_EAGAIN && socket->incoming.size == 0)
        bytes_clear(&socket->incoming);
    if (status != PARCEL_EPEER && plaintext->size == 0)
        bytes_clear(plaintext); /* an idle connection holds no buffer */
    return status;
}

static bool may_send(const struct secure_socket *socket)
{
    enum handshake_state state = socket->handshake.state;
    return state == HANDSHAKE_DONE ||
           (!socket->handshake.setup.is_client &&
            (state == HANDSHAKE_AWAITS_OFFER || state == HANDSHAKE_FOREIGN));
}

bool secure_send(struct secure_socket *socket, struct bytes *plaintext)
{
    struct handshake *handshake = &socket->handshake;
    while (send_some(socket->descriptor, &socket->outgoing)) {
        if (socket->outgoing.size > 0 || plaintext->size == 0 || !may_send(socket))
            return true;
        if (handshake->state == HANDSHAKE_AWAITS_OFFER)
            handshake->state = HANDSHAKE_FOREIGN;
        if (!handshake->tls)
            return send_some(socket->descriptor, plaintext);
        if (!tls_send(handshake->tls, plaintext, &socket->outgoing)) {
            handshake->state = HANDSHAKE_FAILED;
            shutdown(socket->descriptor, SHUT_RDWR); /* so that reading finds the end too */
            return false;
        }
    }
    return false;
}

bool secure_wants_room(const struct secure_socket *socket, const struct bytes *plaintext)
{
    return socket->outgoing.size > 0 || (plaintext->size > 0 && may_send(socket));
}
