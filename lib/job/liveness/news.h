/* Spreads the news that a rank has ended or fallen silent, over the connections between ranks. */
#pragma once

#include "job/liveness/state.h"

/* The connection has found its peer lost, for a reason that others would find too. With no reason,
 * the peer has left a job that goes on. */
void news_of_loss(struct connection *connection, const char *reason);
/* Acts on a FRAME_LOST. */
void news_take(struct connection *connection);
/* Tells a new connection all the news so far, since losses may have cut its far end off from it. */
void news_repeat(struct connection *connection);

/* This port has given the connection's rank up by itself, so its neighbours must watch it. */
void news_hand_over(struct connection *connection);
/* Acts on a FRAME_WATCH. */
void news_take_over(struct connection *connection);
