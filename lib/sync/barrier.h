/* Barrier and drain: waves that go up a tree of the ranks and down again, in O(log N) steps.
 *
 * A barrier is one wave. A drain's waves add up the work begun and the work ended on every rank.
 * When one wave's "ended" equals the next wave's "begun", nothing was under way between the two,
 * and so nothing can start again. The state lives under the lock of lane 0, which carries the
 * control messages. */
#pragma once

#include "reliable/types.h"

/* A close is a drain of its own kind, so that it is never taken for one that timed out. */
enum collective_kind { COLLECTIVE_BARRIER, COLLECTIVE_DRAIN, COLLECTIVE_CLOSE, COLLECTIVE_KINDS };

/* This layer's part of a context. False if memory is short. */
bool collectives_open(struct context *context);
void collectives_close(struct context *context);

/* All but the last two of these take the lanes' locks themselves. */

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

bool collective_take_control(struct stream *stream, const struct wire_control *control);
/* Returns whether a drain is under way, as far as this rank knows. */
bool collectives_diagnose(struct context *context, struct causes *causes);
