/* Derives the ranks' secrets, and holds the guests'. */
#include "job/security/keyring.h"

#include "base/lock.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>

struct keyring {
    struct digest job_secret;
    uint32_t rank, ranks;
    struct lock lock;             /* a leaf, for the rest */
    struct peer_secrets **guests; /* by slot, less the ranks; NULL where there is none */
    size_t guest_slots;
};

static void wipe_and_free(void *memory, size_t size)
{
    if (memory)
        explicit_bzero(memory, size);
    free(memory);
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
    for (size_t i = 0; i < keyring->guest_slots; i++)
        wipe_and_free(keyring->guests[i], sizeof(struct peer_secrets));
    free(keyring->guests);
    wipe_and_free(keyring, sizeof *keyring);
}

static bool make_room(struct keyring *keyring, size_t index)
{
    if (index < keyring->guest_slots)
        return true;
    struct peer_secrets **guests = realloc(keyring->guests, 2 * (index + 1) * sizeof(void *));
    if (!guests)
        return false;
    keyring->guests = guests;
    while (keyring->guest_slots < 2 * (index + 1))
        guests[keyring->guest_slots++] = NULL;
    return true;
}

/* Takes over `secrets`, which may be NULL. */
static bool replace(struct keyring *keyring, uint32_t slot, struct peer_secrets *secrets)
{
    size_t index = slot - keyring->ranks;
    struct peer_secrets *unwanted = secrets;
    lock_acquire(&keyring->lock);
    bool has_room = make_room(keyring, index);
    if (has_room) {
        unwanted = keyring->guests[index];
        keyring->guests[index] = secrets;
    }
    lock_release(&keyring->lock);
    wipe_and_free(unwanted, sizeof *unwanted);
    return has_room;
}

bool keyring_add_guest(struct keyring *keyring, uint32_t slot, struct tls *tls, bool is_client)
{
    static const char *const from[] = {"EXPORTER-parcel fabric from server",
                                       "EXPORTER-parcel fabric from client"};
    struct peer_secrets *secrets = malloc(sizeof *secrets);
    if (secrets && tls_export(tls, from[is_client], &secrets->sending) &&
        tls_export(tls, from[!is_client], &secrets->receiving))
        return replace(keyring, slot, secrets);
    wipe_and_free(secrets, sizeof *secrets);
    return false;
}

void keyring_remove_guest(struct keyring *keyring, uint32_t slot)
{
    replace(keyring, slot, NULL);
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
    size_t index = slot - keyring->ranks;
    lock_acquire(&keyring->lock);
    const struct peer_secrets *found = index < keyring->guest_slots ? keyring->guests[index] : NULL;
    if (found)
        *secrets = *found;
    lock_release(&keyring->lock);
    return found != NULL;
}
