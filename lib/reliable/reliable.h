/* This layer's parts of a context and of its lanes, and its lines in a report. */
#pragma once

#include "reliable/types.h"

/* False if memory is short. Each close must follow its open even so. */
bool reliable_open(struct context *context, const struct stream_callbacks *callbacks);
void reliable_close(struct context *context);
bool reliable_open_lane(struct lane *lane);
void reliable_close_lane(struct lane *lane);
/* Once the options are final, and before any lane opens. */
void reliable_set_budgets(struct context *context);

/* Fails all that waits in a stream whose peer has ended. */
void reliable_abandon(struct stream *stream);
void reliable_diagnose(const struct stream *stream, struct causes *causes);
/* Whether what this end holds leaves the peer too little credit for another packet. */
bool reliable_holds_all_credit(const struct stream *stream);
struct traffic reliable_traffic_of(const struct stream *stream);
/* What it waits for, as words in brackets; and then whole lines. */
void reliable_describe_waits(const struct stream *stream, FILE *out);
void reliable_describe(const struct stream *stream, FILE *out);
