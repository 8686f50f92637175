/* Names, and the paths between two links' rails. */
#pragma once

#include "rails/state.h"

/* Fills in the link's name. False if its rails' names do not fit. */
bool rails_write_name(struct rails *rails);

int rails_resolve(struct link *link, const struct link_peer *far, uint64_t *address);
void rails_forget(struct link *link, uint64_t address);
void rails_abandon(struct link *link, uint64_t address);
void rails_fail_over(struct link *link, uint64_t address);
/* No more stripes take it. */
void rails_give_up_path(struct rails *rails, struct path *path);
