/* A link's memory registrations. */
#pragma once

#include "ofi/state.h"

int ofi_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr);
int ofi_register_for(struct ofi_link *ofi, void *base, size_t size, uint64_t fi_access,
                     struct link_mr *mr);
void ofi_deregister(struct link *link, struct link_mr *mr);
void ofi_deregister_all(struct ofi_link *ofi);
