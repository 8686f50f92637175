/* A host's first rank is the one that binds "@parcel-host-NONCE-0". It takes an id that no other
 * host has, lists it in the store, and binds "@parcel-host-NONCE-ID" for its neighbours to find. */
#include "job/boot/hosts.h"

#include "base/files.h"
#include "base/fork.h"
#include "base/host.h"
#include "base/random.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_HOST "parcel/home" /* rank 0's host id */
#define NONCE "parcel/nonce"
#define HOSTS "parcel/hosts/%016" PRIx64 "/" /* with the nonce; and then each host's id */

static int time_left(const struct host_search *search)
{
    return milliseconds_until(search->deadline);
}

static struct store_address socket_name(const struct host_search *search, uint64_t id)
{
    char text[64];
    struct store_address address;
    snprintf(text, sizeof text, "@parcel-host-%016" PRIx64 "-%" PRIx64, search->nonce, id);
    store_address_parse(text, &address, NULL);
    return address;
}

/* Returns the socket, or -1 with errno set. */
static int bind_name(const struct host_search *search, uint64_t id)
{
    struct store_address name = socket_name(search, id);
    int bound = socket_closed_on_fork(AF_UNIX, SOCK_DGRAM);
    if (bound >= 0 && bind(bound, &name.any, name.size) == 0)
        return bound;
    close_if_open(bound);
    return -1;
}

/* Connecting a datagram socket sends nothing. Where a sandbox forbids it, host_id decides. */
static bool is_this_host(const struct host_search *search, uint64_t id)
{
    struct store_address name = socket_name(search, id);
    int probe = search->nonce ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    bool is_found = probe >= 0 && connect(probe, &name.any, name.size) == 0;
    bool is_absent = probe >= 0 && !is_found && errno == ECONNREFUSED;
    close_if_open(probe);
    return is_found || (!is_absent && id == search->id);
}

/* The keys are claims, so that they go when the start ends. */
static int claim_id(struct host_search *search, parcel_error *error)
{
    for (;;) {
        char key[64];
        snprintf(key, sizeof key, HOSTS "%" PRIx64, search->nonce, search->id);
        int status = parcel_store_claim(search->store, key, "", 0, time_left(search), error);
        if (status != PARCEL_EEXIST)
            return status;
        if (random_take(&(struct random){0}, &search->id, error) < 0)
            return PARCEL_ESYSTEM;
        search->id |= 1;
    }
}

static int lead_if_first(struct host_search *search, parcel_error *error)
{
    search->sockets[0] = bind_name(search, 0);
    if (search->sockets[0] < 0)
        return 0;
    int status = claim_id(search, error);
    if (status == 0 && (search->sockets[1] = bind_name(search, search->id)) < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make a socket for this host's ranks");
    return status;
}

struct host_search host_search_begin(parcel_store *store, uint64_t deadline)
{
    return (struct host_search){store, deadline, .id = host_id(), .sockets = {-1, -1}};
}

int host_search_lead(struct host_search *search, parcel_error *error)
{
    int status = random_take(&(struct random){0}, &search->nonce, error);
    if (status < 0 || (status = lead_if_first(search, error)) < 0)
        return status;
    if (search->sockets[0] < 0)
        search->nonce = 0;
    status = parcel_store_set(search->store, NONCE, &search->nonce, sizeof search->nonce,
                              time_left(search), error);
    return status < 0 ? status
                      : parcel_store_set(search->store, FIRST_HOST, &search->id, sizeof search->id,
                                         time_left(search), error);
}

int host_search_join(struct host_search *search, bool *is_with_rank_zero, parcel_error *error)
{
    uint64_t first = 0;
    int status = store_get_fixed(search->store, NONCE, &search->nonce, sizeof search->nonce,
                                 search->deadline, error);
    if (status == 0)
        status = store_get_fixed(search->store, FIRST_HOST, &first, sizeof first, search->deadline,
                                 error);
    if (status < 0)
        return status;
    *is_with_rank_zero = is_this_host(search, first);
    if (*is_with_rank_zero)
        search->id = first;
    return *is_with_rank_zero || !search->nonce ? 0 : lead_if_first(search, error);
}

static void adopt_if_here(const char *key, const void *value, size_t size, void *arg)
{
    (void)value, (void)size;
    struct host_search *search = arg;
    uint64_t id = strtoull(strrchr(key, '/') + 1, NULL, 16);
    if (id != 0 && is_this_host(search, id))
        search->id = id;
}

int host_search_settle(struct host_search *search, parcel_error *error)
{
    char prefix[64];
    if (is_this_host(search, search->id))
        return 0;
    snprintf(prefix, sizeof prefix, HOSTS, search->nonce);
    return parcel_store_list(search->store, prefix, adopt_if_here, search, time_left(search),
                             error);
}

void host_search_end(struct host_search *search)
{
    for (size_t i = 0; search->store && i < count_of(search->sockets); i++)
        close_if_open(search->sockets[i]);
    search->store = NULL;
}
