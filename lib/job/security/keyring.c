/* Derives the ranks' secrets, and holds the guests'. */
#include "job/security/keyring.h"

#include "base/hash_table.h"
#include "base/lock.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>

struct guest {
    struct hash_node by_slot;
    struct peer_secrets secrets;
};

struct keyring {
    struct digest job_secret;
    uint32_t rank, ranks;
    struct lock lock; /* a leaf, for the rest */
    struct hash_table guests;
};

static void free_guest(struct hash_node *node)
{
    struct guest *guest = container_of(node, struct guest, by_slot);
    explicit_bzero(&guest->secrets, sizeof guest->secrets);
    free(guest);
}

struct keyring *keyring_create(const struct digest *job_secret, size_t rank, size_t ranks)
{
    struct keyring *keyring = calloc(1, sizeof *keyring);
    if (keyring) {
        keyring->job_secret = *job_secret;
        keyring->rank = (uint32_t)rank;
        keyring->ranks = (uint32_t)ranks;
    }
    return keyring;
}

void keyring_free(struct keyring *keyring)
{
    if (!keyring)
        return;
    hash_table_clear(&keyring->guests, free_guest);
    explicit_bzero(keyring, sizeof *keyring);
    free(keyring);
}

bool keyring_add_guest(struct keyring *keyring, uint32_t slot, struct tls *tls, bool is_client)
{
    static const char *const from[] = {"EXPORTER-parcel fabric from server",
                                       "EXPORTER-parcel fabric from client"};
    struct peer_secrets secrets;
    bool is_exported = tls_export(tls, from[is_client], &secrets.sending) &&
                       tls_export(tls, from[!is_client], &secrets.receiving);
    struct guest *guest = is_exported ? malloc(sizeof *guest) : NULL;
    if (guest) {
        guest->secrets = secrets;
        lock_acquire(&keyring->lock);
        hash_table_add(&keyring->guests, &guest->by_slot, slot);
        lock_release(&keyring->lock);
    }
    explicit_bzero(&secrets, sizeof secrets);
    return guest != NULL;
}

void keyring_remove_guest(struct keyring *keyring, uint32_t slot)
{
    lock_acquire(&keyring->lock);
    struct hash_node *found = hash_table_find(&keyring->guests, slot);
    if (found) {
        hash_table_remove(&keyring->guests, found);
        free_guest(found);
    }
    lock_release(&keyring->lock);
}

bool keyring_find(struct keyring *keyring, uint32_t slot, struct peer_secrets *secrets)
{
    if (slot < keyring->ranks) {
        uint32_t outward[] = {keyring->rank, slot};
        uint32_t inward[] = {slot, keyring->rank};
        hkdf_expand(&keyring->job_secret, outward, sizeof outward, &secrets->sending);
        hkdf_expand(&keyring->job_secret, inward, sizeof inward, &secrets->receiving);
        return true;
    }
    lock_acquire(&keyring->lock);
    struct hash_node *found = hash_table_find(&keyring->guests, slot);
    if (found)
        *secrets = container_of(found, struct guest, by_slot)->secrets;
    lock_release(&keyring->lock);
    return found != NULL;
}
