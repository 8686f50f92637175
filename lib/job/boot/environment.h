/* What a process's environment says of its job. */
#pragma once

#include "job/store/address.h"

enum launcher {
    LAUNCHER_NONE,      /* a job of one */
    LAUNCHER_VARIABLES, /* the rank, the size, a store and a key are all known */
    LAUNCHER_PMI,
    LAUNCHER_PMIX,
    LAUNCHER_CRAY, /* through its PMI-2 library */
};

struct environment {
    enum launcher launcher;
    const char *marker; /* the variable that decided it */
    parcel_peer rank;   /* these two are not known under PMIx or Cray's library */
    size_t ranks;
    const char *store, *key; /* the key is empty if a key file stands in for it */
    bool has_key_file, is_key_the_launchers;
    int pmi_socket;
    bool may_be_alone; /* if Cray's library is missing */

    /* These are for a store on the first host. */
    struct port_range ports;
    char first_host[STORE_ADDRESS_SIZE]; /* a list, which `store` may point to */
    char serve_at[64];                   /* empty if it is the same */
    uint64_t job; /* tells the store from another job's on one of those ports */
};

/* parcel-run sets this if it is inside no other launcher, so that one inside it can be told. */
#define OUTERMOST_VARIABLE "LIBPARCEL_RUN_IS_OUTERMOST"

/* docs/launching.md gives the precedence. Fails with EJOB if only part of a set is there. */
int environment_read(struct environment *environment, bool has_key_file, struct port_range ports,
                     parcel_error *error);
/* These fill in the last three fields. They are false if the launcher's variables do not say. */
bool first_host_of_torchrun(struct environment *environment);
bool first_host_of_slurm(struct environment *environment);
