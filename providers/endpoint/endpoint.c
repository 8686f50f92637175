/* Finds or makes the registration for a transfer. */
#include "endpoint/endpoint.h"

#include "base/error.h"
#include "base/unmaps.h"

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

int mr_compare(const void *a, const void *b)
{
    const struct mr *left = a;
    const struct mr *right = b;
    return left->base + left->size <= right->base ? -1 : right->base + right->size <= left->base;
}

struct mr *mr_overlapping(void *const *tree, uintptr_t base, size_t size)
{
    struct mr **found =
        *tree ? tfind(&(struct mr){.base = base, .size = size}, tree, mr_compare) : NULL;
    return found ? *found : NULL;
}

static struct mr *overlapping_region(const struct endpoint *endpoint, const void *data, size_t size)
{
    return mr_overlapping(&endpoint->regions, (uintptr_t)data, size);
}

static void remove_region(struct endpoint *endpoint, struct mr *mr)
{
    tdelete(mr, &endpoint->regions, mr_compare);
    endpoint_deregister(endpoint, mr);
}

void endpoint_destroy(struct endpoint *endpoint)
{
    for (size_t i = 0; i < POOL_MAX_ARENAS; i++)
        endpoint_deregister(endpoint, endpoint->arenas[i]);
    while (endpoint->regions)
        remove_region(endpoint, *(struct mr **)endpoint->regions);
    mr_cache_empty(endpoint);
    unmaps_close(endpoint->mr_cache.unmaps);
}

static bool has_mrs(const struct endpoint *endpoint)
{
    return endpoint->link && endpoint->link->methods->register_memory;
}

static IN_LINE int call_link(struct endpoint *endpoint, struct mr *mr, bool leaves_lock)
{
    struct link *link = endpoint->link;
    parcel_error error;
    if (leaves_lock)
        endpoint->leave_lock(link->lane);
    int status = link->methods->register_memory(link, (void *)mr->base, // NOLINT(*-int-to-ptr)
                                                mr->size, mr->access, &mr->link, &error);
    if (leaves_lock)
        endpoint->take_lock(link->lane);
    if (status < 0)
        link->trouble = error;
    return status;
}

/* One that may last is from the heap, since it would keep a whole arena from merging. */
static IN_LINE int make_mr(struct endpoint *endpoint, const struct mr *wanted, bool may_leave_lock,
                           bool may_last, struct mr **made)
{
    struct link *link = endpoint->link;
    struct mr *mr = may_last ? malloc(sizeof *mr) : cache_take(endpoint->cache, sizeof *mr);
    if (!mr) {
        fail_plainly(&link->trouble, PARCEL_ENOMEM);
        return PARCEL_ENOMEM;
    }
    *mr = *wanted;
    mr->users = 1;
    bool leaves_lock = may_leave_lock && link->traits.mrs_lock_pages;
    int status = call_link(endpoint, mr, leaves_lock);
    if (status == PARCEL_ENOMEM && mr_cache_empty(endpoint))
        status = call_link(endpoint, mr, leaves_lock);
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

static IN_LINE struct mr *covering(const struct endpoint *endpoint, const void *data, size_t size,
                                   unsigned access)
{
    struct mr *mr = pool_contains(endpoint->cache->pool, data)
                        ? endpoint->arenas[arena_of(endpoint, data)]
                        : overlapping_region(endpoint, data, 1);
    return mr_covers(mr, data, size, access) ? mr : NULL;
}

static int make_lasting_mr(struct endpoint *endpoint, void *base, size_t size, unsigned access,
                           struct mr **made)
{
    return make_mr(endpoint,
                   &(struct mr){.base = (uintptr_t)base,
                                .size = size,
                                .access = access | endpoint->lasting_access},
                   true, true, made);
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
    if (status < 0 || tsearch(mr, &endpoint->regions, mr_compare))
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

/* A refusal is slow and likely to repeat, so such an arena is used like the heap from then on. */
static bool lacks_arena(const struct endpoint *endpoint, size_t index)
{
    return !endpoint->arenas[index] && !(endpoint->refused_arenas >> index & 1);
}

int endpoint_add_arena(struct endpoint *endpoint, const void *block)
{
    size_t index = arena_of(endpoint, block);
    if (!has_mrs(endpoint) || !lacks_arena(endpoint, index))
        return endpoint->refused_arenas >> index & 1 ? PARCEL_ENOMEM : 0;
    struct span arena = pool_arena_of(endpoint->cache->pool, block);
    struct mr *mr = NULL;
    int status = make_lasting_mr(endpoint, arena.base, arena.size, LINK_SOURCE | LINK_TARGET, &mr);
    if (endpoint->arenas[index]) { /* by another thread meanwhile */
        endpoint_deregister(endpoint, mr);
        return 0;
    }
    endpoint->arenas[index] = mr;
    if (status < 0) {
        endpoint->refused_arenas |= UINT64_C(1) << index;
        log_line(endpoint->log, LOG_LEVEL_WARN, "part of the pool stays unregistered: %s",
                 endpoint->link->trouble.text);
    }
    return status;
}

void endpoint_add_wanted_arenas(struct endpoint *endpoint)
{
    const struct pool *pool = endpoint->cache->pool;
    for (const unsigned char *at = pool->base; endpoint->wanted_arenas && pool_contains(pool, at);
         at += pool_arena_of(pool, at).size) {
        uint64_t bit = UINT64_C(1) << arena_of(endpoint, at);
        if (endpoint->wanted_arenas & bit)
            endpoint_add_arena(endpoint, at);
        endpoint->wanted_arenas &= ~bit;
    }
}

static IN_LINE int register_on_demand(struct endpoint *endpoint, const struct mr *wanted,
                                      bool may_leave_lock, struct mr **mr)
{
    int status =
        make_mr(endpoint, wanted, may_leave_lock, endpoint->link->traits.mrs_lock_pages, mr);
    endpoint->link->counters->of[REGISTRATIONS_ON_DEMAND] += status == 0;
    return status;
}

int endpoint_register_alone(struct endpoint *endpoint, const void *data, size_t size,
                            unsigned access, uint64_t guest, struct mr **mr)
{
    struct mr wanted = {{.guest = guest}, (uintptr_t)data, size, .access = access};
    *mr = NULL;
    return has_mrs(endpoint) ? register_on_demand(endpoint, &wanted, true, mr) : 0;
}

static IN_LINE struct mr *find(struct endpoint *endpoint, const void *data, size_t size,
                               unsigned access)
{
    struct mr *mr = covering(endpoint, data, size, access);
    /* Memory that is lent now cannot have been remapped, so its registration still holds. */
    const struct mr *latest = endpoint->latest;
    if (!mr && latest && latest->base == (uintptr_t)data && latest->size == size &&
        latest->access == access)
        mr = endpoint->latest;
    if (!mr && endpoint->mr_cache.count > 0)
        mr = mr_cache_find(endpoint, data, size, access);
    if (mr)
        mr->users++;
    return mr;
}

struct mr *endpoint_find(struct endpoint *endpoint, const void *data, size_t size, unsigned access)
{
    return find(endpoint, data, size, access);
}

static bool is_in_new_arena(const struct endpoint *endpoint, const void *data)
{
    return pool_contains(endpoint->cache->pool, data) &&
           lacks_arena(endpoint, arena_of(endpoint, data));
}

int endpoint_register(struct endpoint *endpoint, const void *data, size_t size, unsigned access,
                      struct mr **mr)
{
    *mr = NULL;
    if (!has_mrs(endpoint))
        return 0;
    bool has_gaps = access & MR_HAS_GAPS;
    access &= ~(unsigned)MR_HAS_GAPS;
    if (unlikely(is_in_new_arena(endpoint, data)))
        endpoint_add_arena(endpoint, data);
    if ((*mr = find(endpoint, data, size, access)) != NULL ||
        (endpoint->mr_cache.most_bytes > 0 &&
         mr_cache_register(endpoint, data, size, access, has_gaps, mr)))
        return 0;
    int status = register_on_demand(
        endpoint, &(struct mr){.base = (uintptr_t)data, .size = size, .access = access}, true, mr);
    endpoint->latest = has_gaps ? NULL : *mr;
    return status;
}

bool endpoint_would_pin(const struct endpoint *endpoint, const void *data, size_t size)
{
    return endpoint->link->traits.mrs_lock_pages && !pool_contains(endpoint->cache->pool, data) &&
           !covering(endpoint, data, size, LINK_SOURCE);
}

/* Only the heap that stands in for a full pool is pinned under the lock. */
int endpoint_register_local(struct endpoint *endpoint, const void *data, size_t size,
                            unsigned access, struct mr **mr)
{
    const struct link_traits *traits = &endpoint->link->traits;
    *mr = NULL;
    if (!traits->needs_local_mr || !traits->mrs_lock_pages)
        return traits->needs_local_mr ? endpoint_register(endpoint, data, size, access, mr) : 0;
    if (likely((*mr = find(endpoint, data, size, access)) != NULL))
        return 0;
    if (!is_in_new_arena(endpoint, data))
        return register_on_demand(
            endpoint, &(struct mr){.base = (uintptr_t)data, .size = size, .access = access}, false,
            mr);
    endpoint->wanted_arenas |= UINT64_C(1) << arena_of(endpoint, data);
    return PARCEL_EAGAIN;
}
