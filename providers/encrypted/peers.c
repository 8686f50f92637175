/* The table of peers, by slot and lane. */
#include "encrypted/peers.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LANES = 64 };

static struct encrypted_peer *look_up(const struct encrypted *self, uint32_t slot, unsigned lane)
{
    struct encrypted_peer *peer = slot < self->slot_count ? self->slots[slot] : NULL;
    while (peer && peer->lane != lane)
        peer = peer->next;
    return peer;
}

static void take_out_of_table(struct encrypted *self, struct encrypted_peer *peer)
{
    struct encrypted_peer **link = &self->slots[peer->slot];
    while (*link != peer)
        link = &(*link)->next;
    *link = peer->next;
}

static void destroy(struct encrypted *self, struct encrypted_peer *peer)
{
    self->unprepared = NULL;
    list_remove(&peer->in_link);
    cipher_close(&peer->sending);
    cipher_close(&peer->receiving);
    free(peer);
}

static bool make_room(struct encrypted *self, uint32_t slot)
{
    if (slot < self->slot_count)
        return true;
    size_t count = 2 * ((size_t)slot + 1);
    struct encrypted_peer **slots = realloc(self->slots, count * sizeof(void *));
    if (!slots)
        return false;
    self->slots = slots;
    while (self->slot_count < count)
        slots[self->slot_count++] = NULL;
    return true;
}

static struct encrypted_peer *create(struct encrypted *self, uint32_t slot, unsigned lane,
                                     const struct peer_secrets *secrets)
{
    struct encrypted_peer *peer = make_room(self, slot) ? calloc(1, sizeof *peer) : NULL;
    if (!peer)
        return NULL;
    list_append(&self->peers, &peer->in_link);
    if (!cipher_open(&peer->sending, true, &secrets->sending, self->lane, lane) ||
        !cipher_open(&peer->receiving, false, &secrets->receiving, lane, self->lane)) {
        destroy(self, peer);
        return NULL;
    }
    peer->sending.number = self->first_number;
    peer->slot = slot;
    peer->lane = lane;
    list_init(&peer->in_replying);
    list_init(&peer->reads);
    list_init(&peer->replies);
    peer->next = self->slots[slot];
    return self->slots[slot] = peer;
}

/* Only a resolve holds a guest in its slot, so without one another may be there by now. */
struct encrypted_peer *encrypted_find_peer(struct encrypted *self, uint32_t slot, unsigned lane)
{
    struct encrypted_peer *peer = look_up(self, slot, lane);
    struct peer_secrets secrets;
    if (likely(peer && peer->resolves > 0))
        return peer;
    if (lane >= MOST_LANES || !keyring_find(self->keyring, slot, &secrets))
        return NULL;
    if (peer && !digests_are_equal(&peer->receiving.secret, &secrets.receiving)) {
        take_out_of_table(self, peer);
        destroy(self, peer);
        peer = NULL;
    }
    if (!peer)
        peer = create(self, slot, lane, &secrets);
    explicit_bzero(&secrets, sizeof secrets);
    return peer;
}

void encrypted_drop_if_unknown(struct encrypted *self, struct encrypted_peer *peer)
{
    if (peer->resolves > 0 || peer->receiving.number > 0)
        return;
    take_out_of_table(self, peer);
    destroy(self, peer);
}

int encrypted_resolve(struct link *link, const struct link_peer *far, uint64_t *address)
{
    struct encrypted *self = encrypted_of(link);
    struct encrypted_peer *peer = encrypted_find_peer(self, far->slot, far->lane);
    if (!peer)
        return fail(&link->trouble, PARCEL_ENOMEM, "its keys are gone, or memory is short");
    self->inner->counters = link->counters;
    int status =
        peer->resolves > 0 ? 0 : self->inner->methods->resolve(self->inner, far, &peer->address);
    peer->resolves += status == 0;
    peer->our_slot = far->our_slot;
    peer->is_guest = far->is_guest;
    *address = (uintptr_t)peer;
    return encrypted_after(self, status);
}

void encrypted_release_peer(struct encrypted *self, struct encrypted_peer *peer)
{
    if (peer->resolves > 0 || peer->sends > 0)
        return;
    if (self->inner->methods->forget)
        self->inner->methods->forget(self->inner, peer->address);
    encrypted_after(self, 0);
    destroy(self, peer);
}

void encrypted_forget(struct link *link, uint64_t address)
{
    struct encrypted_peer *peer = encrypted_peer_at(address);
    if (--peer->resolves > 0)
        return;
    struct encrypted *self = encrypted_of(link);
    self->first_number = max_u64(self->first_number, peer->sending.number + 1);
    take_out_of_table(self, peer);
    encrypted_release_peer(self, peer);
}

void encrypted_free_peers(struct encrypted *self)
{
    list_each (node, &self->peers)
        destroy(self, container_of(node, struct encrypted_peer, in_link));
    free(self->slots);
}
