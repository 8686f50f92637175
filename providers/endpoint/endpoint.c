/* Finds or makes the registration for a transfer. */
#include "endpoint/endpoint.h"

#include "base/error.h"

#include <search.h>
#include <stdlib.h>

void endpoint_track(struct endpoint *endpoint, struct posted *posted, unsigned *user_count)
{
    list_append(&endpoint->posted, &posted->in_endpoint);
    posted->endpoint = endpoint;
    posted->user_count = user_count;
    endpoint->posted_count++;
    ++*user_count;
}

void endpoint_end(struct link_op *op, int status)
{
    struct posted *posted = container_of(op, struct posted, op);
    list_remove(&posted->in_endpoint);
    posted->endpoint->posted_count--;
    --*posted->user_count;
    posted->ended(posted, status);
}

void endpoint_close(struct endpoint *endpoint)
{
    if (endpoint->link)
        endpoint->link->methods->close(endpoint->link);
    endpoint->link = NULL;
    while (!list_empty(&endpoint->posted))
        endpoint_end(&container_of(endpoint->posted.next, struct posted, in_endpoint)->op,
                     PARCEL_ECLOSED);
}

/* Ranges that overlap are equal. */
static int by_address(const void *a, const void *b)
{
    const struct mr *left = a;
    const struct mr *right = b;
    return left->base + left->size <= right->base ? -1 : right->base + right->size <= left->base;
}

static struct mr *overlapping_region(const struct endpoint *endpoint, const void *data, size_t size)
{
    struct mr **found = endpoint->regions
                            ? tfind(&(struct mr){.base = (uintptr_t)data, .size = size},
                                    &endpoint->regions, by_address)
                            : NULL;
    return found ? *found : NULL;
}

static void remove_region(struct endpoint *endpoint, struct mr *mr)
{
    tdelete(mr, &endpoint->regions, by_address);
    endpoint_deregister(endpoint, mr);
}

void endpoint_destroy(struct endpoint *endpoint)
{
    for (size_t i = 0; i < POOL_MAX_ARENAS; i++)
        endpoint_deregister(endpoint, endpoint->arenas[i]);
    while (endpoint->regions)
        remove_region(endpoint, *(struct mr **)endpoint->regions);
}

static bool has_mrs(const struct endpoint *endpoint)
{
    return endpoint->link && endpoint->link->methods->register_memory;
}

/* Takes over the memory at `mr`, which may be NULL. */
static int make_mr(struct endpoint *endpoint, struct mr *mr, const void *base, size_t size,
                   unsigned access, uint64_t guest, struct mr **made)
{
    struct link *link = endpoint->link;
    if (!mr) {
        fail_plainly(&link->trouble, PARCEL_ENOMEM);
        return PARCEL_ENOMEM;
    }
    *mr = (struct mr){
        .link.guest = guest, .base = (uintptr_t)base, .size = size, .access = access, .users = 1};
    int status = link->methods->register_memory(link, without_const(base), size, access, &mr->link);
    if (status < 0) {
        cache_give(endpoint->cache, mr);
        return status;
    }
    link->counters->of[REGISTRATIONS]++;
    *made = mr;
    return 0;
}

void endpoint_deregister(struct endpoint *endpoint, struct mr *mr)
{
    if (!mr || --mr->users > 0)
        return;
    if (endpoint->latest == mr)
        endpoint->latest = NULL;
    if (endpoint->link)
        endpoint->link->methods->deregister_memory(endpoint->link, &mr->link);
    cache_give(endpoint->cache, mr);
}

static size_t arena_of(const struct endpoint *endpoint, const void *block)
{
    return pool_arena_index(endpoint->cache->pool, block);
}

static struct mr *covering(const struct endpoint *endpoint, const void *data, size_t size,
                           unsigned access)
{
    struct mr *mr = pool_contains(endpoint->cache->pool, data)
                        ? endpoint->arenas[arena_of(endpoint, data)]
                        : overlapping_region(endpoint, data, 1);
    return mr && (uintptr_t)data + size <= mr->base + mr->size && (mr->access & access) == access
               ? mr
               : NULL;
}

/* From the heap, since one lasting block would keep a whole arena from merging. */
static int make_lasting_mr(struct endpoint *endpoint, void *base, size_t size, unsigned access,
                           struct mr **made)
{
    return make_mr(endpoint, malloc(sizeof **made), base, size, access | endpoint->lasting_access,
                   0, made);
}

int endpoint_add_region(struct endpoint *endpoint, void *base, size_t size, unsigned access)
{
    struct mr *mr = NULL;
    if (!has_mrs(endpoint) || size == 0)
        return 0;
    if (overlapping_region(endpoint, base, size))
        return fail(&endpoint->link->trouble, PARCEL_EEXIST,
                    "the memory overlaps a registered region");
    int status = make_lasting_mr(endpoint, base, size, access, &mr);
    if (status < 0 || tsearch(mr, &endpoint->regions, by_address))
        return status;
    endpoint_deregister(endpoint, mr);
    return fail_plainly(&endpoint->link->trouble, PARCEL_ENOMEM);
}

void endpoint_remove_region(struct endpoint *endpoint, const void *base, size_t size)
{
    struct mr *mr = size > 0 ? overlapping_region(endpoint, base, 1) : NULL;
    if (mr && mr->base == (uintptr_t)base)
        remove_region(endpoint, mr);
}

int endpoint_add_arena(struct endpoint *endpoint, const void *block)
{
    size_t index = arena_of(endpoint, block);
    if (!has_mrs(endpoint) || endpoint->arenas[index])
        return 0;
    /* A refusal is slow and likely to repeat, so such an arena is used like the heap
     * from then on. */
    if (endpoint->refused_arenas >> index & 1)
        return PARCEL_ENOMEM;
    struct span arena = pool_arena_of(endpoint->cache->pool, block);
    int status = make_lasting_mr(endpoint, arena.base, arena.size, LINK_SOURCE | LINK_TARGET,
                                 &endpoint->arenas[index]);
    if (status < 0) {
        endpoint->refused_arenas |= UINT64_C(1) << index;
        log_line(endpoint->log, LOG_LEVEL_WARN, "part of the pool stays unregistered: %s",
                 endpoint->link->trouble.text);
    }
    return status;
}

static int register_on_demand(struct endpoint *endpoint, const void *data, size_t size,
                              unsigned access, uint64_t guest, struct mr **mr)
{
    int status =
        make_mr(endpoint, cache_take(endpoint->cache, sizeof **mr), data, size, access, guest, mr);
    endpoint->link->counters->of[REGISTRATIONS_ON_DEMAND] += status == 0;
    return status;
}

int endpoint_register_for_guest(struct endpoint *endpoint, const void *data, size_t size,
                                uint64_t guest, struct mr **mr)
{
    *mr = NULL;
    return has_mrs(endpoint)
               ? register_on_demand(endpoint, data, size, LINK_SOURCE | LINK_FOR_GUEST, guest, mr)
               : 0;
}

int endpoint_register(struct endpoint *endpoint, const void *data, size_t size, unsigned access,
                      struct mr **mr)
{
    *mr = NULL;
    if (!has_mrs(endpoint))
        return 0;
    *mr = covering(endpoint, data, size, access);
    if (!*mr && pool_contains(endpoint->cache->pool, data) &&
        endpoint_add_arena(endpoint, data) == 0)
        *mr = covering(endpoint, data, size, access);
    /* Memory that is lent now cannot have been remapped, so its registration still holds. */
    const struct mr *latest = endpoint->latest;
    if (!*mr && latest && latest->base == (uintptr_t)data && latest->size == size &&
        latest->access == access)
        *mr = endpoint->latest;
    if (*mr) {
        (*mr)->users++;
        return 0;
    }
    int status = register_on_demand(endpoint, data, size, access, 0, mr);
    endpoint->latest = *mr;
    return status;
}

bool endpoint_would_pin(const struct endpoint *endpoint, const void *data, size_t size)
{
    return endpoint->link->traits.mrs_lock_pages && !pool_contains(endpoint->cache->pool, data) &&
           !covering(endpoint, data, size, LINK_SOURCE);
}

int endpoint_register_local(struct endpoint *endpoint, const void *data, size_t size,
                            unsigned access, struct mr **mr)
{
    *mr = NULL;
    return endpoint->link->traits.needs_local_mr
               ? endpoint_register(endpoint, data, size, access, mr)
               : 0;
}
