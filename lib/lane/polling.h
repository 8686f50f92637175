/* Which of a lane's links a pass polls.
 *
 * A poll of the network can be a system call, which takes as long as several local round trips. So
 * while the local link is busy and the network is not, the network is polled less often. */
#pragma once

#include "lane/lane.h"

enum { EVENTS_PER_POLL = 32 };

/* Each fills up to EVENTS_PER_POLL events, and returns how many. The *main* link is the local one,
 * or else the fabric; the *side* link is the fabric beside a local one. */
int lane_poll_self(struct lane *lane, struct link_event *events);
int lane_poll_second_link(struct lane *lane, struct link_event *events);
int lane_poll_first_link(struct lane *lane, struct link_event *events, struct endpoint **endpoint);

/* For a caller that will spin on this lane alone if the next pass finds nothing. */
void lane_allow_lingering(struct lane *lane);
