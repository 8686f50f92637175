/* The local link's registrations, and the copies that peers ask of it. */
#pragma once

#include "local/state.h"

int local_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr);
void local_deregister(struct link *link, struct link_mr *mr);
void serving_answer(struct local *local, struct inbound *inbound);
