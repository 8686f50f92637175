/* The address vector of an RDM endpoint. */
#pragma once

#include "ofi/state.h"

int ofi_resolve(struct link *link, const struct link_peer *peer, uint64_t *address);
void ofi_forget(struct link *link, uint64_t address);
void ofi_free_addresses(struct ofi_link *ofi);
