/* Waits that end at a deadline, or soon after another thread sets a flag. */
#pragma once

#include "base/clock.h"
#include "base/util.h"

#include <parcel/parcel.h>
#include <stdatomic.h>

struct wait_limit {
    uint64_t deadline;
    const atomic_bool *is_aborted; /* or NULL */
};

static inline bool wait_is_aborted(struct wait_limit limit)
{
    return limit.is_aborted && atomic_load(limit.is_aborted);
}

/* The same limit, but ending by `deadline`. */
static inline struct wait_limit wait_at_most_until(struct wait_limit limit, uint64_t deadline)
{
    return (struct wait_limit){min_u64(limit.deadline, deadline), limit.is_aborted};
}

/* When a sleeper must next look at the limit. Nothing wakes it for the flag. */
static inline uint64_t wait_next_check(struct wait_limit limit)
{
    return min_u64(limit.deadline,
                   clock_now() + (limit.is_aborted ? 25 * MILLISECOND : 3600 * SECOND));
}

/* 0 while the wait may go on; or else EABORTED or ETIMEDOUT. */
int wait_status(struct wait_limit limit);
/* Returns 0 once poll() has any of `events`, or else as wait_status. -1 is never ready. Signals do
 * not end it. */
int await_descriptor(int descriptor, short events, struct wait_limit limit);
int fail_aborted(parcel_error *error);
