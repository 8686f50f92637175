/* Swaps offers, and then proofs. */
#include "job/security/handshake.h"

#include "base/error.h"
#include "base/host.h"
#include "base/socket_user.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>

enum purpose { CLIENTS_PROOF = 1, SERVERS_PROOF, PRE_SHARED_KEY };

static struct credentials *credentials_of(const struct handshake *handshake)
{
    return handshake->setup.credentials[handshake->setup.kind];
}

static enum security_method method_of(const struct handshake *handshake)
{
    const struct credentials *credentials = credentials_of(handshake);
    enum security_method method = credentials ? credentials->method : SECURITY_NONE;
    return handshake->setup.is_on_host && method == SECURITY_TLS_KEY ? SECURITY_PROOF : method;
}

static void sign(const struct handshake *handshake, enum purpose purpose, struct digest *mac)
{
    struct {
        uint64_t purpose;
        unsigned char preamble[MAX_PREAMBLE];
        struct offer client, server;
    } transcript = {purpose, {0}, handshake->client, handshake->server};
    _Static_assert(sizeof transcript == 8 + MAX_PREAMBLE + 2 * 40, "padding would be signed too");
    memcpy(transcript.preamble, handshake->setup.preamble, handshake->setup.preamble_size);
    const char *key = credentials_of(handshake)->key;
    hmac(key, strlen(key), &transcript, sizeof transcript, mac);
}

static bool send_offer(struct handshake *handshake, struct offer *offer, struct bytes *outgoing)
{
    const struct handshake_setup *setup = &handshake->setup;
    *offer = (struct offer){.method = (uint8_t)method_of(handshake),
                            .kind = (uint8_t)setup->kind,
                            .user = setup->checks_user[setup->kind] ? (uint32_t)host_user() : 0,
                            .job = credentials_of(handshake) ? credentials_of(handshake)->job : 0};
    if (offer->job != 0 && setup->is_client)
        offer->dialled_from = socket_end_id(setup->socket, false);
    return getrandom(offer->nonce, sizeof offer->nonce, 0) == sizeof offer->nonce &&
           bytes_append(outgoing, setup->preamble, setup->preamble_size) &&
           bytes_append(outgoing, offer, sizeof *offer);
}

bool handshake_begin(struct handshake *handshake, const struct handshake_setup *setup,
                     struct bytes *outgoing)
{
    *handshake = (struct handshake){.setup = *setup};
    return !setup->is_client || send_offer(handshake, &handshake->client, outgoing);
}

/* What one end would do, given what the other has offered. */
static enum security_method method_facing(enum security_method ours, enum security_method theirs)
{
    bool is_asked = theirs == SECURITY_TLS_KEY || theirs == SECURITY_TLS_BY_DEFAULT;
    if (ours == SECURITY_TLS_IF_ASKED)
        return is_asked ? SECURITY_TLS_KEY : SECURITY_PROOF;
    return ours == SECURITY_TLS_BY_DEFAULT  ? SECURITY_TLS_KEY
           : ours == SECURITY_LACKS_OPENSSL ? SECURITY_NONE
                                            : ours;
}

#define NEEDS_OPENSSL "build libparcel with OpenSSL, or set encrypt=off at both ends"
#define MAY_LACK_A_WAY                                                                             \
    "it lacks OpenSSL or a free port, or is behind a tunnel; mend that, or set encrypt=off at "    \
    "both ends"

static const char *describe_mismatch(enum security_method ours, enum security_method theirs)
{
    if (theirs == SECURITY_NONE)
        return "takes no such connection: it has no listen option, or is of another job";
    if (ours == SECURITY_NONE)
        return "is not of the job, since this port has no listen option";
    if (theirs == SECURITY_LACKS_OPENSSL)
        return "cannot encrypt, which is the default beyond loopback: " NEEDS_OPENSSL;
    if (ours == SECURITY_LACKS_OPENSSL)
        return "is beyond loopback, and this end cannot encrypt: " NEEDS_OPENSSL;
    if (theirs == SECURITY_PROOF && ours == SECURITY_TLS_BY_DEFAULT)
        return "does not encrypt, which is the default beyond loopback: " MAY_LACK_A_WAY;
    if (ours == SECURITY_PROOF && theirs == SECURITY_TLS_BY_DEFAULT)
        return "encrypts by default, and this end does not: " MAY_LACK_A_WAY;
    if (theirs == SECURITY_PROOF)
        return "does not encrypt, and this end has encrypt=on";
    if (ours == SECURITY_PROOF)
        return "has encrypt=on, and this end does not encrypt";
    return ours == SECURITY_CERTIFICATES ? "has no certificate, and this end has a ca_file"
                                         : "wants a certificate, and this end has none";
}

static const char *key_name(const struct handshake *handshake)
{
    return handshake->setup.kind == KEY_OF_GUESTS ? "access_key" : "access key (PARCEL_KEY)";
}

static int start_tls(struct handshake *handshake)
{
    struct digest psk;
    sign(handshake, PRE_SHARED_KEY, &psk);
    handshake->tls =
        tls_open(credentials_of(handshake)->tls,
                 &(struct tls_request){handshake->setup.is_client,
                                       handshake->method == SECURITY_TLS_KEY ? &psk : NULL,
                                       key_name(handshake), handshake->setup.host});
    explicit_bzero(&psk, sizeof psk);
    return handshake->tls ? 0 : PARCEL_ENOMEM;
}

static int send_proof(const struct handshake *handshake, bool is_deserved, struct bytes *outgoing)
{
    struct digest proof = {{0}};
    if (is_deserved)
        sign(handshake, handshake->setup.is_client ? CLIENTS_PROOF : SERVERS_PROOF, &proof);
    return bytes_append(outgoing, &proof, sizeof proof) ? 0 : PARCEL_ENOMEM;
}

static int check_user(const struct handshake *handshake, const struct offer *theirs,
                      parcel_error *why)
{
    const struct credentials *credentials = credentials_of(handshake);
    uid_t user = 0;
    if (!handshake->setup.checks_user[handshake->setup.kind] ||
        (credentials_are_secret(credentials) && handshake->method != SECURITY_PROOF))
        return 0;
    if (!handshake->setup.is_client && theirs->job != 0 &&
        theirs->dialled_from != socket_end_id(handshake->setup.socket, true))
        return fail(
            why, PARCEL_EREFUSED,
            "comes through a relay or NAT: set encrypt=on, or name the store in PARCEL_STORE");
    errno = socket_peer_user(handshake->setup.socket, &user);
    bool is_known = errno == 0;
    if (!is_known && errno != EREMOTE && errno != ENOENT)
        return fail_errno(why, PARCEL_ESYSTEM, "has no descriptor for another connection");
    if (is_known ? host_is_our_user(user) : errno == EREMOTE && handshake->setup.is_client)
        return 0;
    if (!credentials_are_secret(credentials))
        return fail(why, PARCEL_EREFUSED, "%s, so both ends need an access_key",
                    is_known ? "is another user's" : "may be another user's");
    if (!is_known || user == 0 || user == host_user_inside(theirs->user))
        return 0;
    return fail(why, PARCEL_EREFUSED,
                "is relayed by a process of user %u, which is safe only with encrypt=on, over TCP",
                user);
}

static int take_offer(struct handshake *handshake, struct bytes *incoming, struct bytes *outgoing,
                      parcel_error *why)
{
    struct handshake_setup *setup = &handshake->setup;
    struct offer *theirs = setup->is_client ? &handshake->server : &handshake->client;
    if (memcmp(incoming->data, setup->preamble, min_u64(incoming->size, setup->preamble_size)) != 0)
        handshake->state = HANDSHAKE_FOREIGN;
    if (handshake->state == HANDSHAKE_FOREIGN ||
        incoming->size < setup->preamble_size + sizeof *theirs)
        return 0;
    memcpy(theirs, incoming->data + setup->preamble_size, sizeof *theirs);
    bytes_consume(incoming, setup->preamble_size + sizeof *theirs);
    if (theirs->kind >= KEY_KINDS || theirs->method >= SECURITY_METHODS)
        return fail(why, PARCEL_EREFUSED, "sent a malformed handshake");
    if (!setup->is_client)
        setup->kind = theirs->kind;
    else if (handshake->client.job != 0 && theirs->job != handshake->client.job)
        return fail(why, PARCEL_EJOB, "belongs to another job");
    enum security_method ours = method_of(handshake);
    handshake->method = method_facing(ours, theirs->method);
    bool are_alike = handshake->method != SECURITY_NONE &&
                     handshake->method == method_facing(theirs->method, ours);
    int status = are_alike ? check_user(handshake, theirs, why) : 0;
    if (status < 0 && !setup->is_client)
        handshake->state = HANDSHAKE_FOREIGN;
    if (status < 0)
        return status;
    if (!setup->is_client && !send_offer(handshake, &handshake->server, outgoing))
        return PARCEL_ENOMEM;
    if (!are_alike)
        return fail(why, PARCEL_EREFUSED, "%s", describe_mismatch(ours, theirs->method));
    handshake->state = HANDSHAKE_AWAITS_PROOF;
    if (handshake->method != SECURITY_PROOF)
        return start_tls(handshake);
    return setup->is_client ? send_proof(handshake, true, outgoing) : 0;
}

static int take_proof(struct handshake *handshake, struct bytes *incoming, struct bytes *outgoing,
                      parcel_error *why)
{
    struct digest expected;
    struct digest given;
    if (incoming->size < sizeof given)
        return 0;
    memcpy(&given, incoming->data, sizeof given);
    bytes_consume(incoming, sizeof given);
    sign(handshake, handshake->setup.is_client ? SERVERS_PROOF : CLIENTS_PROOF, &expected);
    bool is_true = digests_are_equal(&given, &expected);
    int status = handshake->setup.is_client ? 0 : send_proof(handshake, is_true, outgoing);
    if (!is_true)
        return fail(why, PARCEL_EREFUSED, "has another %s", key_name(handshake));
    handshake->state = HANDSHAKE_DONE;
    return status;
}

static int advance(struct handshake *handshake, struct bytes *incoming, struct bytes *plaintext,
                   struct bytes *outgoing, parcel_error *why)
{
    int status = 0;
    if (handshake->state == HANDSHAKE_AWAITS_OFFER &&
        (status = take_offer(handshake, incoming, outgoing, why)) < 0)
        return status;
    if (handshake->tls) {
        status = tls_receive(handshake->tls, incoming, plaintext, outgoing, why);
        if (tls_is_established(handshake->tls))
            handshake->state = HANDSHAKE_DONE;
        return status;
    }
    if (handshake->state == HANDSHAKE_AWAITS_PROOF)
        status = take_proof(handshake, incoming, outgoing, why);
    if (status < 0 || handshake->state < HANDSHAKE_DONE || incoming->size == 0)
        return status;
    status = bytes_append(plaintext, incoming->data, incoming->size) ? 0 : PARCEL_ENOMEM;
    bytes_clear(incoming);
    return status;
}

int handshake_receive(struct handshake *handshake, struct bytes *incoming, struct bytes *plaintext,
                      struct bytes *outgoing, parcel_error *why)
{
    if (handshake->state == HANDSHAKE_FAILED)
        return fail(why, PARCEL_EREFUSED, "has been refused");
    int status = incoming->size > 0 ? advance(handshake, incoming, plaintext, outgoing, why) : 0;
    if (status < 0 && handshake->state != HANDSHAKE_FOREIGN)
        handshake->state = HANDSHAKE_FAILED;
    return status == PARCEL_ENOMEM ? fail(why, status, "could not be served: out of memory")
                                   : status;
}

void handshake_end(struct handshake *handshake)
{
    tls_close(handshake->tls);
    *handshake = (struct handshake){.state = HANDSHAKE_FAILED};
}
