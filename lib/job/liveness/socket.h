/* Dials and accepts liveness connections, and reads their frames. */
#pragma once

#include "job/liveness/state.h"

void connection_dial(struct connection *connection);
void connection_finish_dialling(struct connection *connection);
void connection_read(struct connection *connection, int most_reads);

void liveness_take_spare(struct liveness *liveness);
void liveness_accept_strangers(struct liveness *liveness);
