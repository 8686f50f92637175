/* What the two halves of a start share. Only this directory may include it. */
#pragma once

#include "base/clock.h"
#include "boot/job.h"
#include "store/client.h"

#define FAILURE "parcel/excuse" /* why a rank could not start */

static inline int time_left(const struct job *job)
{
    return milliseconds_until(job->limit.deadline);
}

static inline int barrier(struct job *job, const char *name, parcel_error *error)
{
    return store_barrier(job->store, name, job->info.rank, job->info.ranks, STORE_NEEDS_SERVER,
                         job->limit.deadline, error);
}
