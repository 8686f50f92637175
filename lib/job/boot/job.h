/* A port's job: the ranks meet in a store, learn whether they span hosts, and exchange address
 * records. */
#pragma once

#include "job/boot/job_info.h"
#include "job/store/client.h"

/* What rank 0 decides for all. */
struct job_plan {
    uint64_t id;
    uint64_t secret;  /* that the ranks' incarnations are made from */
    uint64_t origin;  /* the time of day that traces count from */
    uint64_t is_lazy; /* ranks on other hosts are looked up at first contact */
    uint64_t nonce;   /* in the names of this start's sockets and claims; 0 if it has no sockets */
    uint64_t host_id, user; /* rank 0's own */
};

struct job_record {
    const void *bytes;
    size_t size;
    uint64_t shape; /* a hash of all in it that is not an address */
};

struct job {
    struct job_plan plan;
    struct job_info info;
    struct credentials *credentials; /* NULL while a job of one has no store */
    struct digest fabric_secret;     /* if it encrypts; see keyring.h */
    struct store_server *server;     /* if this port serves the store */
    parcel_error why_not_serving;    /* if rank 0 has tried */
    parcel_store *store;             /* during the start */
    struct wait_limit limit;         /* of the start */
    int host_sockets[2]; /* while there is a `store`; only the first rank on a host has them */
    uint64_t host_id;    /* in place of host_id(): equal for just those ranks that share a host */
    uint64_t user;       /* host_user() */
    bool mixes_users;    /* on its one host, so the local link cannot join all its ranks */
    bool has_met, spans_hosts;
    enum { NEEDS_FALLBACK_BARRIER, NEEDS_TRIAL_BARRIER, HAS_AGREED_ON_FABRIC } agreement;
    unsigned fallback_rounds;
    int64_t trial_place, trial_size; /* from 1, among the ranks that try their NICs */
    union net_address address;       /* if so, ours on the way to the others; or AF_UNSPEC */
};

/* A rank's value has arrived. A negative result ends the exchange. */
typedef int job_receiver(void *arg, parcel_peer rank, const unsigned char *value, size_t size,
                         parcel_error *error);

/* Returns once every rank has come. job_end_start must follow, even after a failure. A process's
 * nth start meets the nth of each other rank. */
int job_meet(struct job *job, const struct given_job *given, uint64_t deadline,
             parcel_error *error);
/* Before the exchange, every rank calls this and job_agree_on_nics in turn, for as long as
 * `agreement` says. `why` has a text if this rank is on tcp for want of anything better, and gets
 * one if any rank is. */
int job_agree_on_fallback(struct job *job, parcel_error *why, parcel_error *error);

/* ---- nic_trial.c. One rank for each host and set of NICs tries them against a few others. ---- */

/* Whether this rank is that one. If so, it offers its record before job_agree_on_fallback. */
bool job_volunteer_for_trial(struct job *job, const char *nics);
int job_offer_for_trial(struct job *job, const struct bytes *record, parcel_error *error);
/* Visits the records of those that it should try. They try it in turn. */
int job_visit_trial_partners(struct job *job, parcel_store_visitor *visit, void *arg,
                             parcel_error *error);
int job_report_dead_nic(struct job *job, const char *protocol, size_t place, const char *why,
                        parcel_error *error);
/* Gives a bit for each place that any rank has reported for the protocol, and one's reason. */
int job_agree_on_nics(struct job *job, const char *protocol, uint32_t *dead, parcel_error *why,
                      parcel_error *error);

/* ---- exchange.c ---- */

/* Counts `lanes` among this host's users of some NICs, and returns how many came before them. */
size_t job_take_turns(struct job *job, const char *nics, size_t lanes);
/* Gives our record to every rank and theirs to `receive`, our own included. If the plan is still
 * lazy afterwards, that was only those of this host, and job_look_up may fetch others. */
int job_exchange(struct job *job, const struct job_record *record, job_receiver *receive, void *arg,
                 parcel_error *error);
int job_look_up(struct job *job, parcel_peer rank, job_receiver *receive, void *arg,
                parcel_error *error);
/* The last barrier. A rank's claims end with its start, so it must wait until all have been read.
 */
int job_agree_to_run(struct job *job, parcel_error *error);
/* Instead of an exchange: tells the others why this rank cannot start. */
void job_withdraw(struct job *job, const parcel_error *why);
void job_end_start(struct job *job, bool has_succeeded);

/* A new connection to the job's store. A job of one gets its store now. */
int job_open_store(struct job *job, uint64_t deadline, parcel_store **store, parcel_error *error);
/* If this port serves the store, it waits for the other processes' clients to leave. */
void job_leave(struct job *job, uint64_t deadline);

/* ---- For the steps of a start ---- */

#define JOB_MIXES_SHAPES "parcel/shapes" /* set by a rank whose options are not the first one's */
#define JOB_FALLBACK "parcel/fallback"   /* why some rank is on tcp */
#define JOB_TRIAL_SIZE "parcel/trial"    /* how many ranks try their NICs */
#define JOB_FAILURE "parcel/excuse"      /* why a rank could not start */

static inline int job_time_left(const struct job *job)
{
    return milliseconds_until(job->limit.deadline);
}

static inline int job_barrier(struct job *job, const char *name, parcel_error *error)
{
    return store_barrier(job->store, name, job->info.rank, job->info.ranks, STORE_NEEDS_SERVER,
                         job->limit.deadline, error);
}

static inline int job_set(struct job *job, const char *key, const void *value, size_t size,
                          parcel_error *error)
{
    return parcel_store_set(job->store, key, value, size, job_time_left(job), error);
}

static inline int job_claim(struct job *job, const char *key, const void *value, size_t size,
                            parcel_error *error)
{
    return parcel_store_claim(job->store, key, value, size, job_time_left(job), error);
}

/* Leaves `value` alone, and returns ENOENT, if the key is absent or of another size. */
int job_get(struct job *job, const char *key, void *value, size_t size, parcel_error *error);

/* The three steps that find `host_id`, with a barrier after each of the first two. Only rank 0
 * takes the first, and only the others take the second. They fail as the store does. */
int host_search_lead(struct job *job, parcel_error *error);
int host_search_join(struct job *job, bool *is_with_rank_zero, parcel_error *error);
int host_search_settle(struct job *job, parcel_error *error);
