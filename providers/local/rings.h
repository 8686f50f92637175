/* The local link's methods for packets. */
#pragma once

#include "local/state.h"

int local_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
int local_commit(struct link *link, uint64_t to, size_t size);
int local_send(struct link *link, uint64_t to, const struct link_piece *given, size_t count,
               struct link_op *op);
bool local_prefers_read(struct link *link, uint64_t to, size_t size);
int local_poll(struct link *link, struct link_event *events, int most);
void local_recycle(struct link *link, struct link_packet *packet);
bool local_arm(struct link *link);
