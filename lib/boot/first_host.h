/* Launchers that pass no bytes between ranks may still name rank 0's host, and so a store's. */
#pragma once

#include "store/address.h"

struct first_host {
    char store[STORE_ADDRESS_SIZE];
    char serve_at[32]; /* empty if it is the same */
};

/* These are false if the launcher's variables do not say. */
bool first_host_of_torchrun(struct first_host *found);
bool first_host_of_slurm(struct first_host *found);
