/* Flush: asks receivers how many parcels they have handled, until that is all that we had sent. */
#pragma once

#include "reliable/types.h"

#define FLUSH_ALL_GUESTS (PARCEL_NO_PEER - 1)
#define FLUSH_ALL_RANKS (PARCEL_NO_PEER - 2)

struct flush_goal {
    struct stream *stream;
    uint64_t parcels;
    uint32_t packets; /* that held its answers, once it has sent them */
    bool has_sent_answers;
};

/* One caller's flush. */
struct flush {
    parcel_peer peer;
    bool awaits_fetches; /* as well as handlers */
    struct flush_goal *goals;
    size_t goal_count;
    parcel_error failure; /* the first; its code is 0 while there is none */
};

/* This layer's parts of a lane and a stream. Each close must follow its open, even a failed one. */
bool flush_open_lane(struct lane *lane);
void flush_close_lane(struct lane *lane);
bool flush_open_stream(struct stream *stream);
void flush_close_stream(struct stream *stream);

/* These three take the lanes' locks themselves. flush_end must follow flush_begin. */
void flush_begin(struct flush *flush, struct context *context, parcel_peer peer,
                 bool awaits_fetches);
bool flush_is_over(struct flush *flush);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int flush_end(struct flush *flush, parcel_error *error);

/* Of one guest or all: one with which this port still has calls, transfers, kept parcels or
 * unacknowledged packets; or PARCEL_NO_PEER. It takes the lanes' locks itself. */
parcel_peer flush_first_busy_guest(struct context *context, parcel_peer guest);

bool flush_take_control(struct stream *stream, const struct wire_control *control);

/* Tells the peer how far its parcels have got, if it has asked. */
void flush_report(struct stream *stream);
void flush_abandon(struct stream *stream);
