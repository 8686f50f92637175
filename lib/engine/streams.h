/* Joins the layers' parts of a stream, and passes each control message to its layer. */
#pragma once

#include "reliable/types.h"

extern const struct stream_callbacks stream_callbacks;

/* Ends the work of every stream whose peer no longer lives. */
void streams_tear_down_lost(struct lane *lane);
