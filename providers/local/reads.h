/* The local link's methods for reading a peer's memory. */
#pragma once

#include "local/state.h"

int local_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op);
bool local_read_now(struct link *link, uint64_t from, const struct link_rma *segment);
bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word);
/* Returns whether any got further. */
bool reads_advance(struct local *local);
