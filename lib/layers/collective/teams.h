/* A port's teams: it gives each message and event to the team that it concerns. */
#pragma once

#include "layers/collective/state.h"

/* Sets the handlers and the watcher. Fails with EEXIST or ENOMEM. */
int teams_open(parcel_port *port, struct teams **teams, parcel_error *error);
/* Makes a team. It takes the lock. Fails with EINVAL or ENOMEM. */
int teams_add(struct teams *teams, const parcel_peer *ranks, size_t count, uint64_t lineage,
              parcel_team **made, parcel_error *error);
/* Puts its members in order of their hosts. */
void teams_arrange(parcel_team *team);
