/* In a large job, a thread fetches a rank's address from the store at first contact. Parcels for it
 * wait in their stream meanwhile, so no send blocks. */
#pragma once

#include "base/lock.h"
#include "boot/job.h"
#include "peers/peers.h"

#include <pthread.h>
#include <semaphore.h>

/* All zeroes is one that has not been started. */
struct lookup {
    struct job *job;
    struct peers *peers;
    job_receiver *receive;
    void *arg;
    struct lock lock; /* for adding to `ranks` */
    uint32_t *ranks;  /* each comes once at most */
    size_t count;
    sem_t waiting;
    atomic_bool is_running;
    pthread_t thread;
};

/* The first four fields must be set. */
int lookup_start(struct lookup *lookup, parcel_error *error);
void lookup_request(struct lookup *lookup, uint32_t rank);
/* Later requests are ignored. */
void lookup_stop(struct lookup *lookup);
