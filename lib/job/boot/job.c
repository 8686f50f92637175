/* The meeting in the store. Its barriers also keep one start's keys apart from the next's. */
#include "job/boot/job.h"

#include "base/error.h"
#include "base/files.h"
#include "base/host.h"
#include "base/interfaces.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SPANS_HOSTS "parcel/spread" /* where a rank on another host reached the store */
#define PLAN "parcel/plan"          /* rank 0's struct job_plan */
#define MIXES_USERS "parcel/users"  /* set by a rank of another user on rank 0's host */
#define FABRIC_SECRET "parcel/secret/%016" PRIx64 /* a claim, so it ends with the start */
#define TIME_TO_REPORT_FAILURE SECOND

/* ---- Reaching the store ---- */

/* The job that serves at one of several addresses. A later one of this process must use its store,
 * and not take the next address. */
static struct job *_Atomic first_host_server;

static void stop_serving(struct job *job, uint64_t deadline)
{
    atomic_compare_exchange_strong(&first_host_server, &(struct job *){job}, NULL);
    store_server_close(job->server, deadline);
    job->server = NULL;
}

static int open_at_first_free(struct job *job, parcel_error *error)
{
    char list[STORE_ADDRESS_SIZE];
    char *rest = memcpy(list, job->info.serve_at, sizeof list);
    if (strchr(list, ',') && first_host_server)
        return fail(error, PARCEL_EEXIST, "has another port that serves it");
    int status;
    do
        status = job_info_open_server(&job->info, strsep(&rest, ","), &job->server, error);
    while (status == PARCEL_EEXIST && rest && rest[0]);
    if (status == 0 && rest)
        first_host_server = job;
    return status;
}

/* If the address is in use, or is not this host's, the store is somebody else's to serve. That may
 * change, since names and interfaces can come late. */
static int serve_if_ours(struct connect_request *request, parcel_error *error)
{
    struct job *job = request->arg;
    if (job->server)
        return 0;
    int status = open_at_first_free(job, &job->why_not_serving);
    if (status == PARCEL_ESYSTEM || status == PARCEL_ENOMEM)
        return fail(error, status, "rank 0 could not serve the job's store: %s",
                    job->why_not_serving.text);
    request->is_of_server = status == 0;
    if (status == 0)
        files_make_room(job->info.ranks);
    if (status == 0 || status == PARCEL_EAGAIN) /* the client names an unknown host too */
        job->why_not_serving.code = 0;
    return 0;
}

int job_open_store(struct job *job, uint64_t deadline, parcel_store **store, parcel_error *error)
{
    struct job_info *info = &job->info;
    if (info->store[0] == '\0' && job_info_invent(info, error) < 0)
        return PARCEL_ESYSTEM;
    if (info->store[0] == '.' && info->directory != file_identity("."))
        return fail(error, PARCEL_EINVAL,
                    "the store at %.200s is relative to a directory that this process has left, "
                    "and whose own path cannot be part of an address",
                    info->store);
    int status = job->credentials ? 0 : job_info_credentials(info, &job->credentials, error);
    if (status < 0)
        return status;
    struct connect_request request = {.addresses = info->store,
                                      .credentials = job->credentials,
                                      .limit = {deadline, job->limit.is_aborted},
                                      .is_of_server = job->server,
                                      .was_there = job->has_met,
                                      .needs_room = !job->has_met,
                                      .before_round =
                                          info->rank == 0 && !job->has_met ? serve_if_ours : NULL,
                                      .arg = job};
    if (job->server && !job->has_met)
        files_make_room(info->ranks);
    status = store_open(&request, store, error);
    if (status == PARCEL_ETIMEDOUT && request.before_round && job->why_not_serving.code != 0)
        error_append(error, "; and rank 0 %s", job->why_not_serving.text);
    return status;
}

int job_get(struct job *job, const char *key, void *value, size_t size, parcel_error *error)
{
    void *found = NULL;
    size_t found_size = 0;
    int status = parcel_store_get(job->store, key, &found, &found_size, job_time_left(job), error);
    if (status == 0 && found_size != size)
        status = fail(error, PARCEL_ENOENT, "the store's key \"%s\" is not the job's", key);
    if (status == 0)
        memcpy(value, found, size);
    free(found);
    return status;
}

/* Not before every rank has finished its search for its host. */
static void leave_store(struct job *job)
{
    for (size_t i = 0; job->store && i < count_of(job->host_sockets); i++)
        close_if_open(job->host_sockets[i]);
    store_free(job->store);
    job->store = NULL;
}

/* A rank that finds none does not encrypt as rank 0 does, and is refused by name later. */
static int share_fabric_secret(struct job *job, parcel_error *error)
{
    char key[64];
    struct digest *secret = &job->fabric_secret;
    snprintf(key, sizeof key, FABRIC_SECRET, job->plan.id);
    if (!job->info.given->encrypts)
        return 0;
    if (job->info.rank == 0)
        return job_claim(job, key, secret, sizeof *secret, error);
    int status = job_get(job, key, secret, sizeof *secret, error);
    return status == PARCEL_ENOENT ? 0 : status;
}

static int reset_keys(struct job *job, parcel_error *error)
{
    static const char *const stale[] = {SPANS_HOSTS,  MIXES_USERS,    JOB_MIXES_SHAPES,
                                        JOB_FALLBACK, JOB_TRIAL_SIZE, JOB_FAILURE};
    int status = host_search_lead(job, error);
    job->plan.is_lazy &= job->plan.nonce != 0;
    job->plan.host_id = job->host_id;
    job->plan.user = job->user;
    if (status == 0)
        status = job_set(job, PLAN, &job->plan, sizeof job->plan, error);
    for (size_t i = 0; status == 0 && i < count_of(stale); i++)
        if ((status = parcel_store_delete(job->store, stale[i], job_time_left(job), error)) ==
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
        leave_store(job);
        status = job_open_store(job, job->limit.deadline, &job->store, error);
        job->host_id = host_id();
        job->host_sockets[0] = job->host_sockets[1] = -1;
        if (status == 0 && job->info.rank == 0)
            status = reset_keys(job, error);
        if (status == 0 && (status = job_barrier(job, "parcel/start", error)) == PARCEL_ETIMEDOUT)
            hint_at_loopback(job, error);
    } while (status == PARCEL_EAGAIN);
    return status;
}

/* ---- Learning whether the job spans hosts ---- */

/* Beside the store any interface leads to it, so the one that ranks elsewhere came by is used. */
static void find_own_address(struct job *job, const union net_address *store,
                             union net_address *seen_from_afar)
{
    if (seen_from_afar)
        interfaces_correct_scope(seen_from_afar);
    if (!seen_from_afar || !net_route_to(seen_from_afar, &job->address))
        net_route_to(store, &job->address);
}

/* Tells the others how this rank differs from rank 0. */
static int report_place(struct job *job, const union net_address *store, bool *is_with_rank_zero,
                        parcel_error *error)
{
    int status = job_get(job, PLAN, &job->plan, sizeof job->plan, error);
    if (status < 0 || (status = host_search_join(job, is_with_rank_zero, error)) < 0)
        return status;
    if (!*is_with_rank_zero)
        return job_set(job, SPANS_HOSTS, store, sizeof *store, error);
    return job->plan.user == job->user ? 0 : job_set(job, MIXES_USERS, "y", 1, error);
}

static int survey(struct job *job, parcel_error *error)
{
    const struct store_address *reached = &job->store->reached;
    union net_address store = {.v6 = {0}};
    union net_address seen_from_afar = {.v6 = {0}};
    bool is_with_rank_zero = true;
    if (reached->any.sa_family != AF_UNIX)
        store = reached->ip;
    int status = job->info.rank == 0 ? 0 : report_place(job, &store, &is_with_rank_zero, error);
    if (status < 0 || (job->info.rank == 0 && (status = share_fabric_secret(job, error)) < 0) ||
        (status = job_barrier(job, "parcel/survey", error)) < 0 ||
        (job->info.rank > 0 && (status = share_fabric_secret(job, error)) < 0) ||
        (status = host_search_settle(job, error)) < 0)
        return status;
    status = job_get(job, SPANS_HOSTS, &seen_from_afar, sizeof seen_from_afar, error);
    job->spans_hosts = status == 0;
    if (job->spans_hosts) {
        find_own_address(job, &store, is_with_rank_zero ? &seen_from_afar : NULL);
    } else if (status == PARCEL_ENOENT) {
        status = job_get(job, MIXES_USERS, &(char){0}, 1, error);
        job->mixes_users = status == 0;
    }
    return status == PARCEL_ENOENT ? 0 : status;
}

/* The store can be reached by a link-local address, since each rank gives its own interface with
 * it. An address record cannot hold one. */
static int replace_link_local(struct job *job, bool names_network, parcel_error *error)
{
    if (interfaces_list_routable(job->address.v6.sin6_scope_id, &job->address, 1) > 0)
        return 0;
    job->address = (union net_address){.v6 = {0}};
    if (names_network && interfaces_list_routable(0, &(union net_address){.v6 = {0}}, 1) > 0)
        return 0;
    return fail(error, PARCEL_EJOB,
                "the interface that leads to the store at %s has only a link-local address, which "
                "other hosts cannot use: give it a routable one, or set the interface option to "
                "one that has",
                job->store->address);
}

int job_meet(struct job *job, const struct given_job *given, uint64_t deadline, parcel_error *error)
{
    *job = (struct job){
        .limit = {deadline, given->is_aborted}, .host_id = host_id(), .user = host_user()};
    if (wait_is_aborted(job->limit))
        return fail_aborted(error);
    if (random_fill(&job->fabric_secret, sizeof job->fabric_secret, error) < 0 ||
        random_fill(&job->plan, sizeof job->plan, error) < 0)
        return PARCEL_ESYSTEM;
    /* Early enough for a host whose clock is a little behind. */
    job->plan.origin = clock_time_of_day() - 10 * SECOND;
    int status = job_info_obtain(given, deadline, &job->info, &job->server, error);
    job->plan.is_lazy = job->info.ranks > 1 && job->info.ranks >= given->lazy_ranks;
    if (status < 0 || job->info.ranks == 1 || (status = arrive(job, error)) < 0)
        return status;
    job->has_met = true;
    memcpy(job->info.store, job->store->address, sizeof job->info.store);
    if ((status = survey(job, error)) == 0 && net_is_link_local(&job->address) &&
        (status = replace_link_local(job, given->names_network, error)) < 0)
        job_withdraw(job, error);
    return status;
}

void job_end_start(struct job *job, bool has_succeeded)
{
    leave_store(job);
    if (!has_succeeded)
        stop_serving(job, clock_now() + (wait_is_aborted(job->limit) ? 0 : TIME_TO_REPORT_FAILURE));
    job->limit.is_aborted = NULL;
}

void job_leave(struct job *job, uint64_t deadline)
{
    stop_serving(job, deadline);
    credentials_drop(job->credentials);
    explicit_bzero(job, sizeof *job);
}
