/* How each connection to a store or between ports begins, as bytes in and bytes out.
 *
 *   client                               server
 *   preamble, offer   ------------->
 *                     <-------------     preamble, offer
 *   then either TLS, or
 *   proof             ------------->
 *                     <-------------     proof, or zeroes
 *
 * An offer has a fresh nonce, and says how its sender is set up. Two that differ refuse each
 * other, unless one takes TLS only if asked, so neither can be talked out of it. Proofs and the
 * pre-shared key are HMACs of both offers under the access key, so none is of use on another
 * connection. The client proves first, so that dialling a server gives nothing to guess its key
 * from.
 *
 * Without TLS, whoever relays a handshake owns the connection afterwards. So an offer also names
 * its sender's user, and within one host that must be the user who holds the socket. With no key,
 * it must be our own. A store whose port any user could have taken first also checks where its
 * client has dialled from, against a relay by way of another host.
 *
 * The preamble is a frame of the protocol above, with its version. A peer that begins with anything
 * else is *foreign*: a release that needs refusing by name, or a server that is turning us away. */
#pragma once

#include "job/security/credentials.h"

enum key_kind { KEY_OF_JOB, KEY_OF_GUESTS, KEY_KINDS };
enum { MAX_PREAMBLE = 32 };

struct handshake_setup {
    const void *preamble; /* it, the credentials and `host` must outlast the handshake */
    size_t preamble_size;
    struct credentials *credentials[KEY_KINDS]; /* NULL for a kind that is not taken */
    bool is_client;
    enum key_kind kind; /* a client's choice, which a server learns */
    bool is_on_host;    /* it is a UNIX socket, and so is never encrypted */
    const char *host;   /* see tls_request */
    bool checks_user[KEY_KINDS];
    int socket; /* for that */
};

struct offer {
    uint8_t method, kind;
    unsigned char nonce[18];
    uint32_t user;         /* host_user() */
    uint64_t job;          /* its credentials' */
    uint64_t dialled_from; /* with that, a client's socket_end_id() */
};

enum handshake_state {
    HANDSHAKE_AWAITS_OFFER,
    HANDSHAKE_AWAITS_PROOF, /* or the end of TLS's own handshake */
    HANDSHAKE_DONE,
    HANDSHAKE_FOREIGN,
    HANDSHAKE_FAILED,
};

struct handshake {
    struct handshake_setup setup;
    enum handshake_state state;
    struct offer client, server;
    enum security_method method; /* that they have led to */
    struct tls *tls;             /* if the connection is encrypted */
};

/* False if memory or randomness is short. handshake_end must follow either way. */
bool handshake_begin(struct handshake *handshake, const struct handshake_setup *setup,
                     struct bytes *outgoing);
/* Takes what it can of `incoming`. Whatever follows the handshake goes to `plaintext`, and so does
 * all from a foreign peer. Fails as tls_receive does; with EJOB at the server of another job; or
 * with ESYSTEM, and errno, if a descriptor is lacking. A server that fails before it has answered
 * finds its client foreign, and so can still tell it why. */
int handshake_receive(struct handshake *handshake, struct bytes *incoming, struct bytes *plaintext,
                      struct bytes *outgoing, parcel_error *why);
void handshake_end(struct handshake *handshake);
