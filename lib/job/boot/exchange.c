/* What the ranks tell each other once they have met: how they open the fabric, and then their
 * address records, of which a large job reads only the nearest. */
#include "base/error.h"
#include "job/boot/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORDS "parcel/records/" /* and the rank: its address record */
/* These are claims, under this start's own name, and so leave nothing behind. */
#define LOOKUP "parcel/lookup/%016" PRIx64 "/"

enum { KEY_SIZE = 96 };

/* Leaves `reason` alone if no rank has given one. */
static int get_reason(struct job *job, const char *key, parcel_error *reason, parcel_error *error)
{
    void *text = NULL;
    int status = parcel_store_get(job->store, key, &text, NULL, job_time_left(job), error);
    if (status == 0)
        fail(reason, 0, "%s", (const char *)text);
    free(text);
    return status == PARCEL_ENOENT ? 0 : status;
}

int job_agree_on_fallback(struct job *job, parcel_error *why, parcel_error *error)
{
    job->agreement = HAS_AGREED_ON_FABRIC;
    if (!job->spans_hosts && !job->mixes_users)
        return 0;
    bool is_first = job->fallback_rounds++ == 0;
    parcel_error size = {0};
    int status = why->text[0] ? job_set(job, JOB_FALLBACK, why->text, strlen(why->text), error) : 0;
    if (status < 0 ||
        (status = job_barrier(job, is_first ? "parcel/fabric" : "parcel/fallback", error)) < 0 ||
        (is_first && (status = get_reason(job, JOB_TRIAL_SIZE, &size, error)) < 0))
        return status;
    if ((job->trial_size = strtoll(size.text, NULL, 10)) > 1)
        job->agreement = NEEDS_TRIAL_BARRIER;
    return why->text[0] ? 0 : get_reason(job, JOB_FALLBACK, why, error);
}

/* Ranks are placed on hosts in too many ways for their numbers to tell. A port with no job around
 * it goes by its pid. */
size_t job_take_turns(struct job *job, const char *nics, size_t lanes)
{
    char key[192];
    int64_t total = 0;
    snprintf(key, sizeof key, "parcel/nics/%016" PRIx64 "/%s", job->host_id, nics);
    if (!job->store ||
        parcel_store_add(job->store, key, (int64_t)lanes, &total, job_time_left(job), NULL) < 0)
        return (size_t)getpid();
    return (size_t)total - lanes;
}

struct collection {
    const struct job *job;
    const char *prefix;
    job_receiver *receive;
    void *arg;
    parcel_error *error;
    size_t count;
    int status;
};

static void collect(const char *key, const void *value, size_t size, void *arg)
{
    struct collection *collection = arg;
    char canonical[KEY_SIZE];
    uint64_t rank = strtoull(key + strlen(collection->prefix), NULL, 10);
    snprintf(canonical, sizeof canonical, "%s%" PRIu64, collection->prefix, rank);
    /* A larger job may have used this store before. */
    if (collection->status < 0 || rank >= collection->job->info.ranks ||
        strcmp(key, canonical) != 0)
        return;
    collection->status = collection->receive(collection->arg, rank, value, size, collection->error);
    collection->count++;
}

/* Until a rank is looked up, it is taken to be like ourselves. So each says if it is not. */
static int offer_for_lookup(struct job *job, const struct job_record *record,
                            const char *neighbours, parcel_error *error)
{
    char key[KEY_SIZE];
    uint64_t first_shape = record->shape;
    snprintf(key, sizeof key, "%.70s%" PRIu64, neighbours, job->info.rank);
    int status = job_claim(job, key, record->bytes, record->size, error);
    if (status < 0)
        return status;
    snprintf(key, sizeof key, LOOKUP "shape", job->plan.nonce);
    if ((status = job_claim(job, key, &record->shape, sizeof record->shape, error)) ==
        PARCEL_EEXIST)
        status = job_get(job, key, &first_shape, sizeof first_shape, error);
    if (status < 0 || first_shape == record->shape)
        return status;
    return job_set(job, JOB_MIXES_SHAPES, "y", 1, error);
}

int job_exchange(struct job *job, const struct job_record *record, job_receiver *receive, void *arg,
                 parcel_error *error)
{
    char key[KEY_SIZE];
    char neighbours[KEY_SIZE];
    parcel_error failure = {0};
    if (wait_is_aborted(job->limit))
        return fail_aborted(error);
    if (job->info.ranks == 1)
        return receive(arg, 0, record->bytes, record->size, error);
    snprintf(key, sizeof key, RECORDS "%" PRIu64, job->info.rank);
    snprintf(neighbours, sizeof neighbours, LOOKUP "%016" PRIx64 "/", job->plan.nonce,
             job->host_id);
    int status = job_set(job, key, record->bytes, record->size, error);
    if (status < 0 ||
        (job->plan.is_lazy && (status = offer_for_lookup(job, record, neighbours, error)) < 0) ||
        (status = job_barrier(job, "parcel/records", error)) < 0 ||
        (status = get_reason(job, JOB_FAILURE, &failure, error)) < 0)
        return status;
    if (failure.text[0])
        return fail(error, PARCEL_EJOB, "%s", failure.text);
    if (job->plan.is_lazy && (status = job_get(job, JOB_MIXES_SHAPES, &(char){0}, 1, error)) == 0)
        job->plan.is_lazy = false;
    if (status < 0 && status != PARCEL_ENOENT)
        return status;
    struct collection collection = {
        job, job->plan.is_lazy ? neighbours : RECORDS, receive, arg, error, 0, 0};
    if ((status = parcel_store_list(job->store, collection.prefix, collect, &collection,
                                    job_time_left(job), error)) < 0)
        return status;
    if (collection.status == 0 && collection.count < (job->plan.is_lazy ? 1 : job->info.ranks))
        return fail(error, PARCEL_EJOB, "something has deleted the job's keys from its store");
    return collection.status;
}

int job_look_up(struct job *job, parcel_peer rank, job_receiver *receive, void *arg,
                parcel_error *error)
{
    char key[KEY_SIZE];
    void *value = NULL;
    size_t size = 0;
    snprintf(key, sizeof key, RECORDS "%" PRIu64, rank);
    int status = parcel_store_get(job->store, key, &value, &size, job_time_left(job), error);
    if (status == 0)
        status = receive(arg, rank, value, size, error);
    free(value);
    return status;
}

int job_agree_to_run(struct job *job, parcel_error *error)
{
    return job_barrier(job, "parcel/ready", error);
}

void job_withdraw(struct job *job, const parcel_error *why)
{
    parcel_error failure;
    fail(&failure, 0, "rank %" PRIu64 " could not start: %s", job->info.rank, why->text);
    int status = job->store ? job_set(job, JOB_FAILURE, failure.text, strlen(failure.text), NULL)
                            : PARCEL_ESTORE;
    while (status == 0 && job->agreement != HAS_AGREED_ON_FABRIC)
        status = job->agreement == NEEDS_FALLBACK_BARRIER
                     ? job_agree_on_fallback(job, &(parcel_error){0}, NULL)
                     : job_agree_on_nics(job, "", &(uint32_t){0}, &failure, NULL);
    if (status == 0)
        job_barrier(job, "parcel/records", NULL);
}
