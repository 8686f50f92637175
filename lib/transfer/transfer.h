/* This layer's parts of a lane and of its streams, and its lines in a report. */
#pragma once

#include "reliable/types.h"

/* False if memory is short. Each close must follow its open even so. */
bool transfer_open_lane(struct lane *lane);
void transfer_close_lane(struct lane *lane);
bool transfer_open_stream(struct stream *stream);
void transfer_close_stream(struct stream *stream);

/* Fails the sends and fetches of a stream whose peer has ended. */
void transfer_abandon(struct stream *stream);
void transfer_describe(const struct stream *stream, FILE *out);
void transfer_diagnose(const struct stream *stream, struct causes *causes);
uint64_t transfer_bytes_read(const struct stream *stream);
