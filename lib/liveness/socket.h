/* Dials a liveness connection, and reads its frames. */
#pragma once

#include "liveness/state.h"

void connection_dial(struct connection *connection, const union net_address *address);
void connection_finish_dialling(struct connection *connection);
void connection_read(struct connection *connection, int most_frames);
