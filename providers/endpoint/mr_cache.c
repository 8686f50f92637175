/* Keeps registrations of ordinary memory for its next transfer. A registration holds pages and not
 * addresses, so one must go before its addresses can be used for other pages. */
#include "base/unmaps.h"
#include "endpoint/endpoint.h"

#include <search.h>

enum { MOST_CACHED = 4096 };

/* Transfers that are using it go on. */
static void evict(struct endpoint *endpoint, struct mr *mr)
{
    struct mr_cache *cache = &endpoint->mr_cache;
    tdelete(mr, &cache->by_address, mr_compare);
    list_remove(&mr->in_cache);
    cache->bytes -= mr->size;
    cache->count--;
    endpoint_deregister(endpoint, mr);
}

static void evict_range(void *arg, uintptr_t start, uintptr_t end)
{
    struct endpoint *endpoint = arg;
    for (struct mr *mr; (mr = mr_overlapping(&endpoint->mr_cache.by_address, start, end - start));)
        evict(endpoint, mr);
}

bool mr_cache_empty(struct endpoint *endpoint)
{
    bool had_any = endpoint->mr_cache.count > 0;
    evict_range(endpoint, 0, UINTPTR_MAX);
    return had_any;
}

bool mr_cache_review(struct endpoint *endpoint)
{
    struct mr_cache *cache = &endpoint->mr_cache;
    return unmaps_catch_up(cache->unmaps, &cache->unmaps_seen, evict_range, endpoint);
}

struct mr *mr_cache_find(struct endpoint *endpoint, const void *data, size_t size, unsigned access)
{
    struct mr_cache *cache = &endpoint->mr_cache;
    struct mr *mr = mr_overlapping(&cache->by_address, (uintptr_t)data, 1);
    if (!mr_covers(mr, data, size, access) || !mr_cache_review(endpoint) ||
        (mr = mr_overlapping(&cache->by_address, (uintptr_t)data, 1)) == NULL)
        return NULL;
    list_remove(&mr->in_cache);
    list_append(&cache->by_use, &mr->in_cache);
    return mr;
}

/* A new one takes the place of those that it overlaps, so that two uses do not evict each other in
 * turn. */
static struct mr widen(const struct mr_cache *cache, struct mr wanted)
{
    const struct mr *ends[] = {mr_overlapping(&cache->by_address, wanted.base, 1),
                               mr_overlapping(&cache->by_address, wanted.base + wanted.size - 1, 1),
                               mr_overlapping(&cache->by_address, wanted.base, wanted.size)};
    struct mr wide = wanted;
    for (size_t i = 0; i < count_of(ends); i++) {
        if (!ends[i])
            continue;
        uintptr_t end = max_u64(wide.base + wide.size, ends[i]->base + ends[i]->size);
        wide.base = min_u64(wide.base, ends[i]->base);
        wide.size = end - wide.base;
        wide.access |= ends[i]->access;
    }
    return wide.size <= cache->most_bytes / 2 ? wide : wanted;
}

static void note_if_unmapped(void *arg, uintptr_t start, uintptr_t end)
{
    struct mr *range = arg;
    if (start < range->base + range->size && end > range->base)
        range->size = 0;
}

static void insert(struct endpoint *endpoint, struct mr *mr)
{
    struct mr_cache *cache = &endpoint->mr_cache;
    evict_range(endpoint, mr->base, mr->base + mr->size);
    while (cache->count == MOST_CACHED || cache->bytes + mr->size > cache->most_bytes)
        evict(endpoint, container_of(cache->by_use.next, struct mr, in_cache));
    if (!tsearch(mr, &cache->by_address, mr_compare))
        return;
    mr->users++;
    list_append(&cache->by_use, &mr->in_cache);
    cache->bytes += mr->size;
    cache->count++;
}

bool mr_cache_register(struct endpoint *endpoint, const void *data, size_t size, unsigned access,
                       bool has_gaps, struct mr **mr)
{
    struct mr_cache *cache = &endpoint->mr_cache;
    if (!cache->unmaps && (cache->unmaps = unmaps_open()) == NULL)
        cache->most_bytes = 0;
    if (size > cache->most_bytes || !mr_cache_review(endpoint) ||
        (has_gaps && unmaps_may_be_dropping(cache->unmaps, (uintptr_t)data, size)))
        return false;
    uint64_t seen = cache->unmaps_seen;
    endpoint->leave_lock(endpoint->link->lane);
    bool is_watched = unmaps_watch(cache->unmaps, (uintptr_t)data, size);
    endpoint->take_lock(endpoint->link->lane);
    if (!is_watched || !mr_cache_review(endpoint))
        return false;
    struct mr range =
        widen(cache, (struct mr){.base = (uintptr_t)data, .size = size, .access = access});
    if (endpoint_register_alone(endpoint, (void *)range.base, // NOLINT(*-int-to-ptr)
                                range.size, range.access, 0, mr) < 0)
        return false;
    /* The part that is not the caller's may have changed while the lock was left. */
    unmaps_catch_up(cache->unmaps, &seen, note_if_unmapped, &range);
    if (range.size > 0)
        insert(endpoint, *mr);
    return true;
}
