/* Flush, barrier and drain: what a caller waits for, built on the core's counts and control
 * messages. These never block, and take the lanes' locks themselves unless they say otherwise. */
#pragma once

#include "base/causes.h"
#include "core/core.h"

/* ---- flush.c ---- */

#define FLUSH_ALL_GUESTS (PARCEL_NO_PEER - 1)
#define FLUSH_ALL_RANKS (PARCEL_NO_PEER - 2)

/* One caller's flush. */
struct flush {
    parcel_peer peer;
    bool awaits_fetches; /* as well as handlers */
    struct flush_goal *goals;
    size_t goal_count;
    parcel_error failure; /* the first; its code is 0 while there is none */
};

/* flush_end must follow. */
void flush_begin(struct flush *flush, struct context *context, parcel_peer peer,
                 bool awaits_fetches);
bool flush_is_over(struct flush *flush);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int flush_end(struct flush *flush, parcel_error *error);
/* Of one guest or all: one with which this port still has calls, transfers, kept parcels or
 * undelivered packets; or PARCEL_NO_PEER. */
parcel_peer flush_first_busy_guest(struct context *context, parcel_peer guest);

/* ---- barrier.c ---- */

/* A close is a drain of its own kind, so that it is never taken for one that timed out. */
enum collective_kind { COLLECTIVE_BARRIER, COLLECTIVE_DRAIN, COLLECTIVE_CLOSE, COLLECTIVE_KINDS };

/* False if memory is short. */
bool collectives_open(struct context *context);
/* Enters one, or goes back into one that timed out. Fails with ESTATE if a caller is in it. */
int collective_begin(struct context *context, enum collective_kind kind, parcel_error *error);
/* Moves it along, and a close moves those that timed out too. Nothing else does, so a wave waits at
 * a rank whose caller has left. */
bool collective_is_over(struct context *context, enum collective_kind kind);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int collective_end(struct context *context, enum collective_kind kind, parcel_error *error);

/* After the last drain, a closing port must stay until its result has reached its children. */
enum goodbye {
    GOODBYE_NEEDED,    /* a child has not confirmed, or our own goodbye has not been posted */
    GOODBYE_COURTEOUS, /* only the parent's acknowledgement is missing, and it may have gone */
    GOODBYE_OVER,
};

enum goodbye collective_say_goodbye(struct context *context);
/* It needs the lock of lane 0. Returns whether a drain is under way, as far as this rank knows. */
bool collectives_diagnose(struct context *context, struct causes *causes);
