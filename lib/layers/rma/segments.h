/* Shared windows lie in segments: files in memory, which peers on this host map. Each segment is as
 * large as all the others, so that any number of windows take only a few descriptors.
 *
 * A mapping cannot be taken away from a peer. So no place in a segment is ever used twice, and a
 * revocation that finds a writer moves the *target* to a copy at the same address. */
#pragma once

#include "layers/rma/state.h"

/* With the lock held. The window's key must be complete, but for how to map it. False if there can
 * be no file for it, as under a low limit, which then costs only speed. */
bool segments_place(parcel_window *window);
/* The header must already say that it is closed. Fails with ETIMEDOUT or ENOMEM. */
int segments_withdraw(parcel_window *window, uint64_t deadline, parcel_error *error);
/* With the lock held. */
void segments_remove(parcel_window *window);
/* Once there are no windows. */
void segments_close(struct rma *rma);

/* What an rkey has as its owner. It is 0 for a port that has no local link. */
uint64_t segments_owner(parcel_port *port);
