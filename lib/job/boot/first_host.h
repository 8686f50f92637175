/* Launchers that pass no bytes between ranks may still name rank 0's host, and so a store's. Nobody
 * has reserved a port for it, so it takes the first free one of a few that every rank knows. */
#pragma once

#include "job/store/address.h"

struct first_host {
    char store[STORE_ADDRESS_SIZE]; /* these two are lists */
    char serve_at[64];              /* empty if it is the same */
    uint64_t job;                   /* tells the store from another job's on one of those ports */
};

/* These are false if the launcher's variables do not say. */
bool first_host_of_torchrun(struct port_range ports, struct first_host *found);
bool first_host_of_slurm(struct port_range ports, struct first_host *found);
