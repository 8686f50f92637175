/* Spreads the news that a rank has ended or fallen silent, over the connections between ranks. */
#pragma once

#include "liveness/state.h"

/* The connection has found its peer lost, for a reason that others would find too. */
void news_of_loss(struct connection *connection, const char *reason);
/* Acts on a FRAME_LOST. */
void news_take(struct connection *connection);
