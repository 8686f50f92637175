/* The methods of a link's data path. */
#pragma once

#include "link.h"

int ofi_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
int ofi_commit(struct link *link, uint64_t to, size_t size);
int ofi_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
             struct link_op *op);
int ofi_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
             struct link_op *op);
int ofi_poll(struct link *link, struct link_event *events, int most);
void ofi_recycle(struct link *link, struct link_packet *packet);
bool ofi_arm(struct link *link);
