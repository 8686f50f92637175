/* Starts the ranks of a job on this host, serves their store, and waits for them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct launch {
    const char *name; /* for messages */
    const char *program;
    char *const *argv;
    unsigned ranks;
    unsigned cores_per_rank; /* at most; 0 leaves the ranks unbound */
    bool keeps_going;        /* the other ranks run on when one fails */
    bool reports;            /* on every rank, at the time-out */
    bool labels;             /* each line of output with its rank */
    uint64_t timeout, grace; /* in nanoseconds; 0 is none, and the usual */
};

enum {
    STATUS_TIMED_OUT = 124,
    STATUS_CANNOT_LAUNCH = 125,
    STATUS_CANNOT_RUN = 126,
    STATUS_NOT_FOUND = 127,
    STATUS_SIGNALLED = 128 /* plus the signal */
};

/* Returns 0, or the status of the first rank to fail, or one of those above. */
int launch_job(const struct launch *launch);
/* Whether any launcher has started this process, or seems to have. */
bool launch_has_happened(void);
