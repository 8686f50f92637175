/* What a job's ranks settle among themselves as they open the fabric. */
#include "base/error.h"
#include "job/boot/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int job_agree_on_fallback(struct job *job, parcel_error *why, parcel_error *error)
{
    void *text = NULL;
    if (job->has_agreed_on_fallback || !(job->spans_hosts || job->mixes_users))
        return 0;
    job->has_agreed_on_fallback = true;
    int status = why->text[0] ? job_set(job, JOB_FALLBACK, why->text, strlen(why->text), error) : 0;
    if (status < 0 || (status = job_barrier(job, "parcel/fabric", error)) < 0 || why->text[0])
        return status;
    status = parcel_store_get(job->store, JOB_FALLBACK, &text, NULL, job_time_left(job), error);
    if (status == 0)
        fail(why, 0, "%s", (const char *)text);
    free(text);
    return status == PARCEL_ENOENT ? 0 : status;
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
