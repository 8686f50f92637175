/* Finds the job that this process belongs to, and swaps cards with its other ranks. */
#pragma once

#include "store/protocol.h"

#include <parcel/parcel.h>

enum { JOB_MAX_RANKS = 1 << 20 };

struct job {
    parcel_peer rank;
    size_t ranks;
    char store[128]; /* empty for a program started alone */
    char key[STORE_MAX_KEY];
};

/* A rank's value has arrived. A negative result ends the exchange. */
typedef int job_receiver(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                         parcel_error *error);

/* Reads PARCEL_RANK and its kin. Fails with EJOB if only some are set. */
int job_find(struct job *job, parcel_error *error);

/* Gives `value` to every rank and theirs to `receive`, our own included. A process's nth exchange
 * meets the nth of each other rank, so ports must be started in the same order everywhere. */
int job_exchange(const struct job *job, const void *value, size_t size, uint64_t deadline,
                 job_receiver *receive, void *arg, parcel_error *error);
