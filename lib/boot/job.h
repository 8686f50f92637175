/* A port's job: the ranks meet in a store, learn whether they span hosts, and exchange address
 * records. */
#pragma once

#include "boot/hosts.h"
#include "boot/job_info.h"
#include "store/client.h"

struct job {
    struct job_info info;
    struct store_server *server; /* if this port serves the store */
    parcel_store *store;         /* until the address records have been exchanged */
    struct wait_limit limit;     /* of the start */
    struct host_search hosts;
    uint64_t host_id; /* in place of host_id(): equal for just those ranks that share a host */
    uint64_t user;    /* host_user() */
    bool mixes_users; /* on its one host, so the local link cannot join all its ranks */
    bool has_met, spans_hosts;
    union net_address address; /* if so, ours on the way to the others; or AF_UNSPEC */
};

/* A rank's value has arrived. A negative result ends the exchange. */
typedef int job_receiver(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                         parcel_error *error);

/* Returns once every rank has come. job_end_start must follow, even after a failure. A process's
 * nth start meets the nth of each other rank. */
int job_meet(struct job *job, const struct given_job *given, uint64_t deadline,
             parcel_error *error);
/* Gives `value` to every rank and theirs to `receive`, our own included. */
int job_exchange(struct job *job, const void *value, size_t size, job_receiver *receive, void *arg,
                 parcel_error *error);
/* Instead of an exchange: tells the others why this rank cannot start. */
void job_withdraw(struct job *job, const parcel_error *why);
void job_end_start(struct job *job, bool has_succeeded);

/* A new connection to the job's store. A job of one gets its store now. */
int job_open_store(struct job *job, uint64_t deadline, parcel_store **store, parcel_error *error);
/* If this port serves the store, it waits for the other processes' clients to leave. */
void job_leave(struct job *job, uint64_t deadline);
