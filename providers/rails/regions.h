/* Memory that is registered on several rails. */
#pragma once

#include "rails/state.h"

int rails_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr);
void rails_deregister(struct link *link, struct link_mr *mr);
/* After the rails have closed, and their registrations with them. */
void rails_free_regions(struct rails *rails);

/* Gives a piece its descriptor for one rail, in place of the one from rails_register. */
int rails_describe_piece(struct rails *rails, unsigned rail, struct link_piece *piece);

/* Where, in its owner's directory, the bucket for a key lies. */
size_t directory_offset_of(uint64_t home_key);
/* The key of `segment` on one of its owner's rails. False if the bucket does not say. */
bool directory_find_key(const struct bucket *bucket, const struct link_rma *segment, unsigned rail,
                        uint64_t *key);
