/* The secrets that a port shares with its peers, from which the fabric's keys are derived.
 *
 * A guest's are exported from the TLS handshake of its liveness connection. Most pairs of ranks
 * have no such connection, so theirs are derived from one secret, which rank 0 draws for each start
 * and sends through the store. Any thread may use it. */
#pragma once

#include "job/security/tls.h"

struct keyring;

/* Each end's `sending` is the other's `receiving`. */
struct peer_secrets {
    struct digest sending, receiving;
};

/* NULL if memory is short. */
struct keyring *keyring_create(const struct digest *job_secret, size_t rank, size_t ranks);
/* NULL is ignored. */
void keyring_free(struct keyring *keyring);

/* A slot is a peer's place in the port's directory, and must be empty. False if memory is short. */
bool keyring_add_guest(struct keyring *keyring, uint32_t slot, struct tls *tls, bool is_client);
void keyring_remove_guest(struct keyring *keyring, uint32_t slot);
/* False if nobody is there. The caller wipes them. */
bool keyring_find(struct keyring *keyring, uint32_t slot, struct peer_secrets *secrets);
