/* Finds out which ranks share a host. host_id can be wrong both ways: clones of a virtual machine
 * have one boot id, and containers on one host may hide it or make up their own. So the first rank
 * on each host binds an abstract socket, which only the ranks beside it can see.
 *
 * A host's first rank is the one that binds "@parcel-host-NONCE-0". It takes an id that no other
 * host has, lists it in the store, and binds "@parcel-host-NONCE-ID" for its neighbours to find. */
#include "base/files.h"
#include "base/fork.h"
#include "base/random.h"
#include "job/boot/job.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define HOSTS "parcel/hosts/%016" PRIx64 "/" /* with the nonce; and then each host's id */

static struct store_address socket_name(const struct job *job, uint64_t id)
{
    char text[64];
    struct store_address address;
    snprintf(text, sizeof text, "@parcel-host-%016" PRIx64 "-%" PRIx64, job->plan.nonce, id);
    store_address_parse(text, &address, NULL);
    return address;
}

/* Returns the socket, or -1 with errno set. */
static int bind_name(const struct job *job, uint64_t id)
{
    struct store_address name = socket_name(job, id);
    int bound = socket_closed_on_fork(AF_UNIX, SOCK_DGRAM);
    if (bound >= 0 && bind(bound, &name.any, name.size) == 0)
        return bound;
    close_if_open(bound);
    return -1;
}

/* Connecting a datagram socket sends nothing. Where a sandbox forbids it, host_id decides. */
static bool is_this_host(const struct job *job, uint64_t id)
{
    struct store_address name = socket_name(job, id);
    int probe = job->plan.nonce ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    bool is_found = probe >= 0 && connect(probe, &name.any, name.size) == 0;
    bool is_absent = probe >= 0 && !is_found && errno == ECONNREFUSED;
    close_if_open(probe);
    return is_found || (!is_absent && id == job->host_id);
}

/* The keys are claims, so that they go when the start ends. */
static int claim_id(struct job *job, parcel_error *error)
{
    for (;;) {
        char key[64];
        snprintf(key, sizeof key, HOSTS "%" PRIx64, job->plan.nonce, job->host_id);
        int status = job_claim(job, key, "", 0, error);
        if (status != PARCEL_EEXIST)
            return status;
        if (random_fill(&job->host_id, sizeof job->host_id, error) < 0)
            return PARCEL_ESYSTEM;
        job->host_id |= 1;
    }
}

static int lead_if_first(struct job *job, parcel_error *error)
{
    job->host_sockets[0] = bind_name(job, 0);
    if (job->host_sockets[0] < 0)
        return 0;
    int status = claim_id(job, error);
    if (status == 0 && (job->host_sockets[1] = bind_name(job, job->host_id)) < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make a socket for this host's ranks");
    return status;
}

int host_search_lead(struct job *job, parcel_error *error)
{
    int status = lead_if_first(job, error);
    if (job->host_sockets[0] < 0)
        job->plan.nonce = 0;
    return status;
}

int host_search_join(struct job *job, bool *is_with_rank_zero, parcel_error *error)
{
    *is_with_rank_zero = is_this_host(job, job->plan.host_id);
    if (*is_with_rank_zero)
        job->host_id = job->plan.host_id;
    return *is_with_rank_zero || !job->plan.nonce ? 0 : lead_if_first(job, error);
}

static void adopt_if_here(const char *key, const void *value, size_t size, void *arg)
{
    (void)value, (void)size;
    struct job *job = arg;
    uint64_t id = strtoull(strrchr(key, '/') + 1, NULL, 16);
    if (id != 0 && is_this_host(job, id))
        job->host_id = id;
}

int host_search_settle(struct job *job, parcel_error *error)
{
    char prefix[64];
    if (is_this_host(job, job->host_id))
        return 0;
    snprintf(prefix, sizeof prefix, HOSTS, job->plan.nonce);
    return parcel_store_list(job->store, prefix, adopt_if_here, job, job_time_left(job), error);
}
