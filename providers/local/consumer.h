/* The local link's methods for receiving packets. */
#pragma once

#include "local/state.h"

int local_poll(struct link *link, struct link_event *events, int most);
void local_recycle(struct link *link, struct link_packet *packet);
bool local_arm(struct link *link);
