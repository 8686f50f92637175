/* Chooses a guest's link. Each end has the same two records, and so comes to the same choice: the
 * local link or the fabric if either suits, and otherwise tcp beside them. */
#include "base/error.h"
#include "job/liveness/state.h"

#include <string.h>

static bool is_encrypted(const struct connection *connection)
{
    return connection->socket.handshake.tls != NULL;
}

static enum wire_field field_of_guest_link(bool encrypts)
{
    return encrypts ? WIRE_FIELD_ENCRYPTED_TCP : WIRE_FIELD_TCP;
}

/* Guests get a token of their own, and never the incarnation that the job's tokens are made from.
 */
static struct wire_address own_address(const struct connection *connection, uint64_t host_id)
{
    const struct liveness *liveness = connection->liveness;
    struct wire_address own = liveness->context->address;
    own.incarnation = 0;
    own.host_id = host_id;
    own.max_parcel = options_max_parcel(&liveness->context->options, true);
    if ((connection->is_beyond_loopback && liveness->setup->fabric_stays_on_host) ||
        connection->avoids_fabric)
        own.features |= WIRE_AVOIDS_FABRIC;
    return own;
}

bool connection_write_address(const struct connection *connection, uint64_t host_id,
                              struct bytes *record)
{
    struct wire_address own = own_address(connection, host_id);
    const uint64_t *host = &connection->liveness->setup->host;
    bool fits = lanes_write_address(connection->liveness->context, record) &&
                wire_append_field(record, WIRE_FIELD_HOST, host, sizeof *host);
    if (fits)
        memcpy(record->data, &own, sizeof own);
    for (int encrypts = 0; encrypts <= 1 && fits; encrypts++) {
        const struct guest_link *link = connection->guest_links[encrypts];
        fits = !link || wire_append_field(record, field_of_guest_link(encrypts), link->record.data,
                                          link->record.size);
    }
    return fits;
}

struct choice {
    struct wire_address own;
    struct wire_name theirs;
    enum transport network;
    bool needs_trial;
};

/* An end that has no such link beside its fabric may have a fabric that is one. */
static struct choice choose(const struct connection *connection, uint64_t host_id)
{
    struct choice choice = {own_address(connection, host_id),
                            {connection->payload, connection->frame.payload_size},
                            .network = TRANSPORT_FABRIC};
    bool encrypts = is_encrypted(connection);
    const struct guest_link *our_tcp = connection->guest_links[encrypts];
    struct wire_name their_tcp =
        wire_address_field(choice.theirs.bytes, choice.theirs.size, field_of_guest_link(encrypts));
    struct wire_address theirs;
    if (wire_parse_address(choice.theirs.bytes, choice.theirs.size, &choice.own, &theirs, NULL) ==
        0) {
        if (wire_addresses_are_near(&theirs, &choice.own))
            return choice;
        if (!((theirs.features | choice.own.features) & WIRE_AVOIDS_FABRIC) &&
            !(choice.own.features & WIRE_ENCRYPTS) == !encrypts) {
            choice.needs_trial = connection->is_beyond_loopback && (our_tcp || their_tcp.size > 0);
            return choice;
        }
    }
    if (our_tcp) {
        memcpy(&choice.own, our_tcp->record.data, sizeof choice.own);
        choice.network = encrypts ? TRANSPORT_ENCRYPTED_TCP : TRANSPORT_TCP;
    }
    if (their_tcp.size > 0)
        choice.theirs = their_tcp;
    return choice;
}

struct keyring *connection_keyring(const struct connection *connection)
{
    enum transport transport = connection->peer->transport;
    return transport == TRANSPORT_ENCRYPTED_TCP ? connection->guest_links[true]->keyring
           : transport == TRANSPORT_FABRIC      ? connection->liveness->setup->keyring
                                                : NULL;
}

/* Its packets would not go the way that its handshake has come. */
static bool is_tunnelled(const struct connection *connection)
{
    const struct liveness_setup *setup = connection->liveness->setup;
    struct wire_name host =
        wire_address_field(connection->payload, connection->frame.payload_size, WIRE_FIELD_HOST);
    return connection->peer->transport == TRANSPORT_FABRIC && !setup->fabric_stays_on_host &&
           (host.size != sizeof setup->host || memcmp(host.bytes, &setup->host, host.size) != 0);
}

int connection_admit(struct connection *connection, uint64_t host_id, uint64_t token,
                     parcel_error *why)
{
    struct context *context = connection->liveness->context;
    const struct handshake *handshake = &connection->socket.handshake;
    struct choice choice = choose(connection, host_id);
    if (peers_admit(context->peers, choice.theirs, &choice.own, choice.network, token,
                    &connection->peer, why) < 0)
        return why->code;
    connection->liveness->guest_count++;
    struct keyring *keyring = connection_keyring(connection);
    if (is_encrypted(connection) && !keyring && peer_is_on_network(connection->peer))
        return fail(why, PARCEL_EREFUSED, "has no encrypted link in common with the other");
    if (!is_encrypted(connection) && context->options.encrypt != OPTION_OFF &&
        is_tunnelled(connection))
        return fail(why, PARCEL_EREFUSED,
                    "is on another host, by way of a tunnel on loopback: set encrypt to on at both "
                    "ends, or to off");
    if (keyring && !keyring_add_guest(keyring, (uint32_t)connection->peer->id, handshake->tls,
                                      handshake->setup.is_client))
        return fail(why, PARCEL_ENOMEM, "could not be recorded: out of memory");
    connection->needs_trial = choice.needs_trial;
    if (choice.needs_trial)
        lanes_serve_trial(context, clock_now() + LIVENESS_TRIAL_TIME);
    return 0;
}
