/* Polling threads. Each serves its share of the lanes, and sleeps when they are idle. */
#pragma once

#include "port/topology.h"
#include "port/wait.h"

/* All zeroes is none. */
struct pollers {
    struct poller *threads;
    unsigned count;
    atomic_bool must_stop;
};

/* pollers_stop must follow, even after a failure. */
int pollers_start(struct pollers *pollers, struct waiting *waiting, struct topology *topology,
                  parcel_error *error);
void pollers_stop(struct pollers *pollers, struct waiting *waiting);
