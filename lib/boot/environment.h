/* What a process's environment says of its job. */
#pragma once

#include <parcel/parcel.h>

enum launcher {
    LAUNCHER_NONE,      /* a job of one */
    LAUNCHER_VARIABLES, /* the rank, the size, PARCEL_STORE and PARCEL_KEY are all given */
    LAUNCHER_PMI,
    LAUNCHER_PMIX,
};

struct environment {
    enum launcher launcher;
    const char *marker; /* the variable that decided it */
    parcel_peer rank;   /* these two are not known under PMIx */
    size_t ranks;
    const char *store, *key;
    int pmi_socket;
};

/* docs/launching.md gives the precedence. Fails with EJOB if only part of a set is there. */
int environment_read(struct environment *environment, parcel_error *error);
