/* Flush: asks receivers how many parcels they have handled, until that is all that we had sent. */
#pragma once

#include "wire/format.h"

#include <parcel/parcel.h>

struct engine;
struct stream;

#define FLUSH_ALL_GUESTS (PARCEL_NO_PEER - 1)
#define FLUSH_ALL_RANKS (PARCEL_NO_PEER - 2)

struct flush_state {
    uint64_t asked, confirmed; /* of the parcels that we sent */
    uint64_t wanted, reported; /* of the parcels that we receive */
    uint64_t unhandled;        /* ours that met no handler */
    uint32_t probed;           /* the packets sent when a parting last asked what had arrived */
    parcel_action unknown_action;
    bool has_unreported; /* no completion reported it, so the next flush must */
};

struct flush_goal {
    struct stream *stream;
    uint64_t parcels;
};

/* One caller's flush. */
struct flush {
    parcel_peer peer;
    struct flush_goal *goals;
    size_t goal_count;
    parcel_error failure; /* the first; its code is 0 while there is none */
};

/* These three take the lanes' locks themselves. flush_end must follow flush_begin. */
void flush_begin(struct flush *flush, struct engine *engine, parcel_peer peer);
bool flush_is_over(struct flush *flush);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int flush_end(struct flush *flush, parcel_error *error);

/* Of one guest or all: one with which this port still has calls, transfers, kept parcels or
 * unacknowledged packets; or PARCEL_NO_PEER. It takes the lanes' locks itself. */
parcel_peer flush_first_busy_guest(struct engine *engine, parcel_peer guest);

bool flush_take_control(struct stream *stream, const struct wire_control *control);
void flush_count_unhandled(struct stream *stream, parcel_action action, bool has_completion);
/* Tells the peer how far its parcels have got, if it has asked. */
void flush_report(struct stream *stream);
void flush_abandon(struct stream *stream);
