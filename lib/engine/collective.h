/* Barrier and drain: waves that go up a tree of the ranks and down again, in O(log N) steps.
 *
 * A barrier is one wave. A drain's waves add up the work begun and the work ended on every rank.
 * When one wave's "ended" equals the next wave's "begun", nothing was under way between the two,
 * and so nothing can start again. The state lives under the lock of lane 0, which carries the
 * control messages. */
#pragma once

#include "wire/format.h"

#include <parcel/parcel.h>
#include <stdatomic.h>

struct engine;
struct stream;

/* A close is a drain of its own kind, so that it is never taken for one that timed out. */
enum collective_kind { COLLECTIVE_BARRIER, COLLECTIVE_DRAIN, COLLECTIVE_CLOSE, COLLECTIVE_KINDS };

enum collective_phase {
    COLLECTIVE_IDLE,
    COLLECTIVE_GATHERING, /* waiting for the children, and in a drain for this rank's own work */
    COLLECTIVE_REPORTED,  /* waiting for the parent's result */
    COLLECTIVE_DECIDED,   /* the result has yet to go to the children */
    COLLECTIVE_LEAVING,   /* its control messages have yet to be posted */
};

struct wave {
    uint64_t begun, ended;
    uint64_t lost; /* a lost rank + 1, or 0 */
};

struct collective {
    atomic_bool is_awaited; /* a caller is in it */
    enum collective_phase phase;
    uint32_t round;
    unsigned heard, told, left; /* a bit for each child */
    struct wave gathered, result;
    bool has_earlier_wave;
    uint64_t ended_earlier;
    bool said_goodbye;
};

/* All but the last take the lanes' locks themselves. */

/* Enters one, or goes back into one that timed out. Fails with ESTATE if a caller is in it. */
int collective_begin(struct engine *engine, enum collective_kind kind, parcel_error *error);
/* Moves it along, and a close moves those that timed out too. Nothing else does, so a wave waits at
 * a rank whose caller has left. */
bool collective_is_over(struct engine *engine, enum collective_kind kind);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int collective_end(struct engine *engine, enum collective_kind kind, parcel_error *error);

/* After the last drain, a closing port must stay until its result has reached its children. */
enum goodbye {
    GOODBYE_NEEDED,    /* a child has not confirmed, or our own goodbye has not been posted */
    GOODBYE_COURTEOUS, /* only the parent's acknowledgement is missing, and it may have gone */
    GOODBYE_OVER,
};
enum goodbye collective_say_goodbye(struct engine *engine);

bool collective_take_control(struct stream *stream, const struct wire_control *control);
