/* Finds the keys for a packet, and ties them to an address on the link beneath. */
#pragma once

#include "encrypted/state.h"

int encrypted_resolve(struct link *link, const struct link_peer *far, uint64_t *address);
void encrypted_forget(struct link *link, uint64_t address);

/* The peer that a packet claims to be from, which the core may not have resolved yet. NULL if
 * there is none. */
struct encrypted_peer *encrypted_find_peer(struct encrypted *self, uint32_t slot, unsigned lane);
/* Frees one that was made only for a packet which has turned out to be false. */
void encrypted_drop_if_unknown(struct encrypted *self, struct encrypted_peer *peer);
/* Frees a peer that is forgotten, once nothing is in flight to it. */
void encrypted_release_peer(struct encrypted *self, struct encrypted_peer *peer);
void encrypted_free_peers(struct encrypted *self);
