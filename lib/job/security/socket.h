/* A socket that begins with the handshake, and is then encrypted if its credentials say so. No call
 * waits. Whatever is sent before the handshake is done stays with the caller until then. */
#pragma once

#include "job/security/handshake.h"

struct secure_socket {
    int descriptor; /* the caller's to close */
    struct handshake handshake;
    struct bytes incoming, outgoing; /* as they are on the wire */
};

/* Fails as handshake_begin does. secure_end must follow either way. */
bool secure_begin(struct secure_socket *socket, int descriptor,
                  const struct handshake_setup *setup);
void secure_end(struct secure_socket *socket);

/* Reads up to `most` bytes, and appends all that they yield, so that nothing is left where poll
 * cannot see it. Returns 0, EAGAIN if there were none, or EPEER at the end, with errno 0 for a
 * hang-up; or else it fails as handshake_receive does, and has appended nothing. */
int secure_receive(struct secure_socket *socket, struct bytes *plaintext, size_t most,
                   parcel_error *why);
/* Takes what it can. A server that has not yet answered may turn its client away with this, in the
 * clear. False once the connection has ended. */
bool secure_send(struct secure_socket *socket, struct bytes *plaintext);
/* Whether secure_send has work that waits only for room in the socket. */
bool secure_wants_room(const struct secure_socket *socket, const struct bytes *plaintext);

/* Whether what it receives comes from a holder of the credentials. */
static inline bool secure_is_trusted(const struct secure_socket *socket)
{
    return socket->handshake.state == HANDSHAKE_DONE;
}

/* Whether this end has spoken, and waits for the other's part of the handshake. */
static inline bool secure_is_in_handshake(const struct secure_socket *socket)
{
    const struct handshake *handshake = &socket->handshake;
    return handshake->state == HANDSHAKE_AWAITS_PROOF ||
           (handshake->state == HANDSHAKE_AWAITS_OFFER && handshake->setup.is_client);
}
