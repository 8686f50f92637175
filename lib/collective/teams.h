/* A port's teams: it gives each message and event to the team that it concerns. */
#pragma once

#include "collective/state.h"

/* Sets the handlers and the watcher. Fails with EEXIST or ENOMEM. */
int teams_open(parcel_port *port, struct teams **teams, parcel_error *error);
/* Makes a team. It takes the lock. Fails with EINVAL or ENOMEM. */
int teams_add(struct teams *teams, const parcel_peer *ranks, size_t count, uint64_t lineage,
              parcel_team **made, parcel_error *error);
/* For a rank that has not heard every host, since one was lost meanwhile: others may have, and all
 * must arrange their teams alike. Fails as parcel_wait does. */
int teams_ask_for_hosts(struct teams *teams, uint64_t deadline, parcel_error *error);
/* Puts its members in order of their hosts. */
void teams_arrange(parcel_team *team);
