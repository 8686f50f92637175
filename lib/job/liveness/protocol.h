/* What is said over a liveness connection, and what follows from it. */
#pragma once

#include "job/liveness/state.h"

void connection_connected(struct connection *connection);
/* Acts on the frame that has just been received. */
void connection_hear(struct connection *connection);
/* The connection has ended: for `reason`, or with an errno that is 0 for a hang-up. */
void connection_lost(struct connection *connection, const char *reason);
void connection_give_up(struct connection *connection, int cause);
/* The handshake has failed, or TLS has; `why` lacks its subject. */
void connection_distrust(struct connection *connection, const parcel_error *why);
/* Gives a guest up at once, and a rank when its last words have been heard. */
void connection_break(struct connection *connection, int cause);
/* Tells the peer why, and cuts. `is_ending` says that the reason holds for every peer. */
void connection_part(struct connection *connection, bool is_ending, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Tells the peer if the core has ended it. */
void connection_review(struct connection *connection);
