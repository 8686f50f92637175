/* Start-up under parcel-run: the environment names a store, and the ranks meet there. */
#include "boot/job.h"

#include "base/error.h"
#include "base/text.h"
#include "store/client.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS_NAMED = 16 };

int job_find(struct job *job, parcel_error *error)
{
    enum { RANK, SIZE, STORE, KEY, VARIABLES };
    static const char *const names[VARIABLES] = {"PARCEL_RANK", "PARCEL_SIZE", "PARCEL_STORE",
                                                 "PARCEL_KEY"};
    const char *values[VARIABLES];
    const char *set = NULL;
    const char *unset = NULL;
    for (int i = VARIABLES - 1; i >= 0; i--) {
        values[i] = getenv(names[i]);
        *(values[i] && values[i][0] ? &set : &unset) = names[i];
    }
    *job = (struct job){.ranks = 1};
    if (!set)
        return 0;
    if (unset)
        return fail(
            error, PARCEL_EJOB,
            "%s is set but %s is not: start the job with parcel-run, or unset it for a job of one",
            set, unset);
    uint64_t ranks;
    if (!text_parse_count(values[SIZE], &ranks) || ranks < 1 || ranks > JOB_MAX_RANKS)
        return fail(error, PARCEL_EJOB,
                    "PARCEL_SIZE cannot be \"%.40s\": it takes a number from 1 to %d", values[SIZE],
                    JOB_MAX_RANKS);
    if (!text_parse_count(values[RANK], &job->rank) || job->rank >= ranks)
        return fail(error, PARCEL_EJOB,
                    "PARCEL_RANK cannot be \"%.40s\": it takes a number from 0 to %" PRIu64,
                    values[RANK], ranks - 1);
    if (!text_trim(values[STORE], job->store, sizeof job->store) ||
        !text_trim(values[KEY], job->key, sizeof job->key))
        return fail(error, PARCEL_EJOB, "PARCEL_STORE or PARCEL_KEY is too long");
    job->ranks = ranks;
    return 0;
}

struct exchange {
    const struct job *job;
    struct store_client client;
    struct store_reply reply;
    bool heard[];
};

static int name_missing_ranks(const struct exchange *exchange, parcel_error *error)
{
    size_t missing = 0;
    for (size_t rank = 0; rank < exchange->job->ranks; rank++) {
        if (exchange->heard[rank])
            continue;
        if (missing == 0)
            fail_peer(error, PARCEL_ETIMEDOUT, rank,
                      "timed out waiting for these ranks to start: %zu", rank);
        else if (missing < MOST_RANKS_NAMED)
            error_append(error, ", %zu", rank);
        missing++;
    }
    if (missing > MOST_RANKS_NAMED)
        error_append(error, " and %zu more", missing - MOST_RANKS_NAMED);
    return PARCEL_ETIMEDOUT;
}

/* The store counts each rank's starts, since the library keeps no state between ports. */
static int publish_and_ask(struct exchange *exchange, const void *value, size_t size,
                           parcel_error *error)
{
    struct store_client *client = &exchange->client;
    char key[64];
    uint64_t round = 0;
    snprintf(key, sizeof key, "parcel/starts/%" PRIu64, exchange->job->rank);
    int status = store_request(client, STORE_COUNT, 0, key, NULL, 0, error);
    if (status < 0 || (status = store_receive(client, &exchange->reply, error)) < 0)
        return status;
    memcpy(&round, exchange->reply.value, min_u64(exchange->reply.size, sizeof round));
    for (size_t step = 0; status == 0 && step < exchange->job->ranks; step++) {
        size_t rank = (exchange->job->rank + step) % exchange->job->ranks;
        snprintf(key, sizeof key, "parcel/card/%" PRIu64 "/%zu", round, rank);
        if (step == 0)
            status = store_request(client, STORE_SET, 0, key, value, size, error);
        if (status == 0)
            status = store_request(client, STORE_WAIT, (uint32_t)rank, key, NULL, 0, error);
    }
    return status;
}

static int collect(struct exchange *exchange, job_receiver *receive, void *arg, parcel_error *error)
{
    const struct store_reply *reply = &exchange->reply;
    for (size_t count = 0; count < exchange->job->ranks; count++) {
        int status = store_receive(&exchange->client, &exchange->reply, error);
        if (status < 0)
            return status == PARCEL_ETIMEDOUT ? name_missing_ranks(exchange, error) : status;
        if (reply->tag >= exchange->job->ranks || exchange->heard[reply->tag])
            return fail(error, PARCEL_EJOB,
                        "the job's store answered a question that was not asked");
        exchange->heard[reply->tag] = true;
        status = receive(arg, reply->tag, reply->value, reply->size, error);
        if (status < 0)
            return status;
    }
    return 0;
}

int job_exchange(const struct job *job, const void *value, size_t size, uint64_t deadline,
                 job_receiver *receive, void *arg, parcel_error *error)
{
    if (job->ranks == 1)
        return receive(arg, 0, value, size, error);
    struct exchange *exchange = calloc(1, sizeof *exchange + job->ranks * sizeof(bool));
    if (!exchange)
        return fail_plainly(error, PARCEL_ENOMEM);
    exchange->job = job;
    int status = store_connect(&exchange->client, job->store, job->key, deadline, error);
    if (status == 0)
        status = publish_and_ask(exchange, value, size, error);
    if (status == 0)
        status = collect(exchange, receive, arg, error);
    store_disconnect(&exchange->client);
    free(exchange);
    return status;
}
