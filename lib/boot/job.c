/* The meeting in the store. Its three barriers also keep one start's keys apart from the next's. */
#include "boot/job.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/host.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* Every release uses these keys, and the barriers' names, so that one can refuse another by name.
 */
#define FIRST_HOST "parcel/home"    /* rank 0's host id */
#define SPANS_HOSTS "parcel/spread" /* where a rank on another host reached the store */
#define RECORDS "parcel/cards/"     /* and the rank: its address record */
#define FAILURE "parcel/excuse"     /* why a rank could not start */
#define TIME_TO_REPORT_FAILURE SECOND

static int time_left(const struct job *job)
{
    return milliseconds_until(job->limit.deadline);
}

static int barrier(struct job *job, const char *name, parcel_error *error)
{
    return store_barrier(job->store, name, job->info.rank, job->info.ranks, STORE_NEEDS_SERVER,
                         job->limit.deadline, error);
}

/* ---- Reaching the store ---- */

/* Every rank holds a connection at once, which the usual soft limit of 1,024 would not allow. */
static void make_room_for_clients(size_t ranks)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0 || ranks < files.rlim_cur / 2)
        return;
    files.rlim_cur = min_u64(files.rlim_cur + ranks, files.rlim_max);
    setrlimit(RLIMIT_NOFILE, &files);
}

static int serve(struct job *job, parcel_error *error)
{
    int status = job_info_open_server(&job->info, job->info.serve_at, &job->server, error);
    if (status == 0 && (status = store_server_start(job->server, error)) < 0)
        job_leave(job, 0);
    return status;
}

int job_open_store(struct job *job, uint64_t deadline, parcel_store **store, parcel_error *error)
{
    struct job_info *info = &job->info;
    parcel_error not_served = {0};
    if (info->store[0] == '\0' && job_info_invent(info, error) < 0)
        return PARCEL_ESYSTEM;
    /* If the address is in use, or is not this host's, the store is somebody else's to serve. */
    if (info->rank == 0 && !job->server && !job->has_met)
        serve(job, &not_served);
    if (job->server && !job->has_met)
        make_room_for_clients(info->ranks);
    int status = store_open(&(struct connect_request){.addresses = info->store,
                                                      .access_key = info->key,
                                                      .is_of_server = job->server,
                                                      .limit = {deadline, job->limit.is_aborted},
                                                      .was_there = job->has_met},
                            store, error);
    if (status == PARCEL_ETIMEDOUT && not_served.code != 0)
        error_append(error, "; and rank 0 %s", not_served.text);
    return status;
}

static int reset_keys(struct job *job, parcel_error *error)
{
    static const char *const stale[] = {SPANS_HOSTS, FAILURE};
    uint64_t host = host_id();
    int status =
        parcel_store_set(job->store, FIRST_HOST, &host, sizeof host, time_left(job), error);
    for (size_t i = 0; status == 0 && i < count_of(stale); i++)
        if ((status = parcel_store_delete(job->store, stale[i], time_left(job), error)) ==
            PARCEL_ENOENT)
            status = 0;
    return status;
}

static void hint_at_loopback(const struct job *job, parcel_error *error)
{
    const struct store_address *reached = &job->store->reached;
    if (job->server && reached->any.sa_family != AF_UNIX && net_is_loopback(&reached->ip))
        error_append(error, " (the store is at %s, which other hosts cannot reach)",
                     job->store->address);
}

/* EAGAIN means that we reached the store of rank 0's last port, which is closing. */
static int arrive(struct job *job, parcel_error *error)
{
    int status;
    do {
        store_free(job->store);
        status = job_open_store(job, job->limit.deadline, &job->store, error);
        if (status == 0 && job->info.rank == 0)
            status = reset_keys(job, error);
        if (status == 0 && (status = barrier(job, "parcel/start", error)) == PARCEL_ETIMEDOUT)
            hint_at_loopback(job, error);
    } while (status == PARCEL_EAGAIN);
    return status;
}

/* ---- Learning whether the job spans hosts ---- */

/* Leaves `value` alone, and returns ENOENT, if the key is absent or of another size. */
static int get_fixed(struct job *job, const char *key, void *value, size_t size,
                     parcel_error *error)
{
    void *found = NULL;
    size_t found_size = 0;
    int status = parcel_store_get(job->store, key, &found, &found_size, time_left(job), error);
    if (status == 0 && found_size != size)
        status = fail(error, PARCEL_ENOENT, "the store's key \"%s\" is not the job's", key);
    if (status == 0)
        memcpy(value, found, size);
    free(found);
    return status;
}

static int survey(struct job *job, parcel_error *error)
{
    const struct store_address *reached = &job->store->reached;
    union net_address store = {.v6 = {0}};
    uint64_t home = 0;
    if (reached->any.sa_family != AF_UNIX)
        store = reached->ip;
    int status = get_fixed(job, FIRST_HOST, &home, sizeof home, error);
    if (status == 0 && home != host_id())
        status =
            parcel_store_set(job->store, SPANS_HOSTS, &store, sizeof store, time_left(job), error);
    if (status < 0 || (status = barrier(job, "parcel/survey", error)) < 0)
        return status;
    union net_address seen_from_afar = {.v6 = {0}};
    status = get_fixed(job, SPANS_HOSTS, &seen_from_afar, sizeof seen_from_afar, error);
    job->spans_hosts = status == 0;
    /* Beside the store any interface leads to it, so the one that ranks elsewhere came
     * by is used. */
    if (job->spans_hosts && !(home == host_id() && net_route_to(&seen_from_afar, &job->address)))
        net_route_to(&store, &job->address);
    return status == PARCEL_ENOENT ? 0 : status;
}

int job_meet(struct job *job, const struct given_job *given, uint64_t deadline, parcel_error *error)
{
    *job = (struct job){.limit = {deadline, given->is_aborted}};
    if (wait_is_aborted(job->limit))
        return fail_aborted(error);
    int status = job_info_obtain(given, deadline, &job->info, &job->server, error);
    if (status < 0 || job->info.ranks == 1)
        return status;
    status = arrive(job, error);
    if (status < 0)
        return status;
    job->has_met = true;
    memcpy(job->info.store, job->store->address, sizeof job->info.store);
    return survey(job, error);
}

/* ---- Exchanging address records ---- */

struct collection {
    const struct job *job;
    job_receiver *receive;
    void *arg;
    parcel_error *error;
    size_t count;
    int status;
};

static void collect(const char *key, const void *value, size_t size, void *arg)
{
    struct collection *collection = arg;
    char canonical[64];
    uint64_t rank = strtoull(key + strlen(RECORDS), NULL, 10);
    snprintf(canonical, sizeof canonical, RECORDS "%" PRIu64, rank);
    /* A larger job may have used this store before. */
    if (collection->status < 0 || rank >= collection->job->info.ranks ||
        strcmp(key, canonical) != 0)
        return;
    collection->status = collection->receive(collection->arg, rank, value, size, collection->error);
    collection->count++;
}

static int check_for_failure(struct job *job, parcel_error *error)
{
    void *failure = NULL;
    int status = parcel_store_get(job->store, FAILURE, &failure, NULL, time_left(job), error);
    if (status == 0)
        status = fail(error, PARCEL_EJOB, "%s", (const char *)failure);
    free(failure);
    return status == PARCEL_ENOENT ? 0 : status;
}

int job_exchange(struct job *job, const void *value, size_t size, job_receiver *receive, void *arg,
                 parcel_error *error)
{
    struct collection collection = {job, receive, arg, error, 0, 0};
    char key[64];
    if (wait_is_aborted(job->limit))
        return fail_aborted(error);
    if (job->info.ranks == 1)
        return receive(arg, 0, value, size, error);
    snprintf(key, sizeof key, RECORDS "%" PRIu64, job->info.rank);
    int status = parcel_store_set(job->store, key, value, size, time_left(job), error);
    if (status < 0 || (status = barrier(job, "parcel/cards", error)) < 0 ||
        (status = check_for_failure(job, error)) < 0 ||
        (status = parcel_store_list(job->store, RECORDS, collect, &collection, time_left(job),
                                    error)) < 0)
        return status;
    if (collection.status == 0 && collection.count < job->info.ranks)
        return fail(error, PARCEL_EJOB, "something has deleted the job's keys from its store");
    return collection.status;
}

void job_withdraw(struct job *job, const parcel_error *why)
{
    parcel_error failure;
    fail(&failure, 0, "rank %" PRIu64 " could not start: %s", job->info.rank, why->text);
    if (job->store && parcel_store_set(job->store, FAILURE, failure.text, strlen(failure.text),
                                       time_left(job), NULL) == 0)
        barrier(job, "parcel/cards", NULL);
}

void job_end_start(struct job *job, bool has_succeeded)
{
    store_free(job->store);
    job->store = NULL;
    if (!has_succeeded)
        job_leave(job, clock_now() + (wait_is_aborted(job->limit) ? 0 : TIME_TO_REPORT_FAILURE));
    job->limit.is_aborted = NULL;
}

void job_leave(struct job *job, uint64_t deadline)
{
    store_server_close(job->server, deadline);
    job->server = NULL;
}
