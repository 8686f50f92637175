/* The store's part in finding NICs that lead nowhere. Those who try theirs stand in a ring, and
 * each takes its neighbours, so the work for each is the same in a job of any size. */
#include "base/error.h"
#include "job/boot/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These are claims, and so leave nothing behind. */
#define TRIAL "parcel/trial/%016" PRIx64 "/"

/* To each side. Several in a row may be of one host. */
enum { NEIGHBOURS = 8, KEY_SIZE = 256 };

bool job_volunteer_for_trial(struct job *job, const char *nics)
{
    char key[KEY_SIZE];
    snprintf(key, sizeof key, TRIAL "host/%016" PRIx64 "/%s", job->plan.id, job->host_id, nics);
    return job->spans_hosts && job_claim(job, key, "", 0, NULL) == 0;
}

int job_offer_for_trial(struct job *job, const struct bytes *record, parcel_error *error)
{
    char key[KEY_SIZE];
    int status = parcel_store_add(job->store, JOB_TRIAL_SIZE, 1, &job->trial_place,
                                  job_time_left(job), error);
    snprintf(key, sizeof key, TRIAL "record/%" PRId64, job->plan.id, job->trial_place);
    return status < 0 ? status : job_claim(job, key, record->data, record->size, error);
}

int job_visit_trial_partners(struct job *job, parcel_store_visitor *visit, void *arg,
                             parcel_error *error)
{
    int64_t size = job->trial_size;
    int status = 0;
    for (int64_t step = 1; status == 0 && step < size; step++) {
        char key[KEY_SIZE];
        void *record = NULL;
        size_t record_size = 0;
        if (step > NEIGHBOURS && step < size - NEIGHBOURS)
            step = size - NEIGHBOURS;
        snprintf(key, sizeof key, TRIAL "record/%" PRId64, job->plan.id,
                 (job->trial_place - 1 + step) % size + 1);
        status =
            parcel_store_get(job->store, key, &record, &record_size, job_time_left(job), error);
        if (status == 0)
            visit(key, record, record_size, arg);
        free(record);
        status = status == PARCEL_ENOENT ? 0 : status; /* of a rank that has failed */
    }
    return status;
}

int job_report_dead_nic(struct job *job, const char *protocol, size_t place, const char *why,
                        parcel_error *error)
{
    char key[KEY_SIZE];
    snprintf(key, sizeof key, TRIAL "dead/%s/%zu", job->plan.id, protocol, place);
    int status = job_claim(job, key, why, strlen(why), error);
    return status == PARCEL_EEXIST ? 0 : status;
}

struct verdict {
    struct job *job;
    const char *prefix;
    uint32_t dead;
    parcel_error *why;
};

/* Any dead NIC may leave some rank with none, so all must agree on the fallback again. */
static void take_dead_nic(const char *key, const void *why, size_t size, void *arg)
{
    struct verdict *verdict = arg;
    size_t length = strlen(verdict->prefix);
    verdict->job->agreement = NEEDS_FALLBACK_BARRIER;
    if (strncmp(key, verdict->prefix, length) != 0)
        return;
    verdict->dead |= UINT32_C(1) << strtoul(key + length, NULL, 10) % 32;
    fail(verdict->why, PARCEL_EFABRIC, "%.*s", (int)size, (const char *)why);
}

int job_agree_on_nics(struct job *job, const char *protocol, uint32_t *dead, parcel_error *why,
                      parcel_error *error)
{
    char all[KEY_SIZE];
    char ours[KEY_SIZE];
    struct verdict verdict = {job, ours, 0, why};
    snprintf(all, sizeof all, TRIAL "dead/", job->plan.id);
    snprintf(ours, sizeof ours, TRIAL "dead/%s/", job->plan.id, protocol);
    job->agreement = HAS_AGREED_ON_FABRIC;
    int status = job_barrier(job, "parcel/tried", error);
    if (status == 0)
        status =
            parcel_store_list(job->store, all, take_dead_nic, &verdict, job_time_left(job), error);
    *dead = verdict.dead;
    return status;
}
