/* The local link's methods for sending packets. */
#pragma once

#include "local/state.h"

int local_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
int local_commit(struct link *link, uint64_t to, size_t size);
int local_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
               struct link_op *op);
bool local_prefers_read(struct link *link, uint64_t to, const void *data, size_t size);
/* Gives the outbound its segment, unless it has one. */
int producer_begin(struct outbound *outbound);
/* Lets another ring grow in place of this one, which is going. */
void producer_end(const struct outbound *outbound);

static inline struct cell *free_cell(const struct outbound *outbound)
{
    return &outbound->segment->cells[outbound->cells_sent % SEGMENT_CELLS];
}
