/* Starts the ranks of a job on this host, serves their store, and waits for them. */
#pragma once

#include <stdbool.h>

struct launch {
    const char *name; /* for messages */
    const char *program;
    char *const *argv;
    unsigned ranks;
    unsigned cores_per_rank; /* at most; 0 leaves the ranks unbound */
    bool keeps_going;        /* the other ranks run on when one fails */
};

/* Returns 0, or the exit status of the first rank to fail (128 + the signal, if it was killed). */
int launch_job(const struct launch *launch);
