/* The table of peers, by slot and lane. */
#include "base/error.h"
#include "encrypted/state.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LANES = 64 };

static uint64_t key_of(uint32_t slot, unsigned lane)
{
    return (uint64_t)slot << 32 | lane;
}

void encrypted_free_peer(struct encrypted *self, struct encrypted_peer *peer)
{
    self->unprepared = NULL;
    hash_table_remove(&self->by_slot, &peer->by_slot);
    list_remove(&peer->in_link);
    cipher_close(&peer->sending);
    cipher_close(&peer->receiving);
    free(peer);
}

static struct encrypted_peer *create(struct encrypted *self, uint32_t slot, unsigned lane,
                                     const struct peer_secrets *secrets)
{
    struct encrypted_peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    list_append(&self->peers, &peer->in_link);
    if (!cipher_open(&peer->sending, true, &secrets->sending, self->lane, lane) ||
        !cipher_open(&peer->receiving, false, &secrets->receiving, lane, self->lane)) {
        encrypted_free_peer(self, peer);
        return NULL;
    }
    peer->sending.number = self->first_number;
    peer->slot = slot;
    list_init(&peer->in_replying);
    list_init(&peer->reads);
    list_init(&peer->replies);
    hash_table_add(&self->by_slot, &peer->by_slot, key_of(slot, lane));
    return peer;
}

/* A guest is sure of its slot only from its resolve until it is abandoned. The link above may put
 * off forgetting it until after the next has come. */
struct encrypted_peer *encrypted_find_peer(struct encrypted *self, uint32_t slot, unsigned lane)
{
    struct hash_node *node = hash_table_find(&self->by_slot, key_of(slot, lane));
    struct encrypted_peer *peer = node ? container_of(node, struct encrypted_peer, by_slot) : NULL;
    struct peer_secrets secrets;
    if (likely(peer && peer->is_resolved && !peer->is_abandoned))
        return peer;
    if (lane >= MOST_LANES || !keyring_find(self->keyring, slot, &secrets))
        return NULL;
    if (peer && !digests_are_equal(&peer->receiving.secret, &secrets.receiving)) {
        hash_table_remove(&self->by_slot, node);
        if (!peer->is_resolved)
            encrypted_free_peer(self, peer);
        peer = NULL;
    }
    if (!peer)
        peer = create(self, slot, lane, &secrets);
    explicit_bzero(&secrets, sizeof secrets);
    return peer;
}

int encrypted_resolve(struct link *link, const struct link_peer *far, uint64_t *address)
{
    struct encrypted *self = encrypted_of(link);
    struct encrypted_peer *peer = encrypted_find_peer(self, far->slot, far->lane);
    if (!peer || peer->is_resolved)
        return fail(&link->trouble, PARCEL_ENOMEM, "its keys are gone, or memory is short");
    self->inner->counters = link->counters;
    int status = self->inner->methods->resolve(self->inner, far, &peer->address);
    peer->is_resolved = status == 0;
    peer->our_slot = far->our_slot;
    peer->is_guest = far->is_guest;
    *address = (uintptr_t)peer;
    return encrypted_after(self, status);
}

void encrypted_release_peer(struct encrypted *self, struct encrypted_peer *peer)
{
    if (peer->is_resolved || peer->sends > 0)
        return;
    if (self->inner->methods->forget)
        self->inner->methods->forget(self->inner, peer->address);
    encrypted_after(self, 0);
    encrypted_free_peer(self, peer);
}

void encrypted_forget(struct link *link, uint64_t address)
{
    struct encrypted_peer *peer = encrypted_peer_at(address);
    struct encrypted *self = encrypted_of(link);
    reads_abandon(self, peer);
    peer->is_resolved = false;
    self->first_number = max_u64(self->first_number, peer->sending.number + 1);
    hash_table_remove(&self->by_slot, &peer->by_slot);
    encrypted_release_peer(self, peer);
}
