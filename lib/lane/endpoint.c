/* Finds or makes the registration for a transfer. */
#include "lane/endpoint.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

void endpoint_init(struct endpoint *endpoint, struct cache *cache, const struct log *log)
{
    *endpoint = (struct endpoint){.cache = cache, .log = log};
    list_init(&endpoint->posted);
}

void endpoint_close(struct endpoint *endpoint)
{
    if (endpoint->link)
        endpoint->link->methods->close(endpoint->link);
    endpoint->link = NULL;
    while (!list_empty(&endpoint->posted))
        endpoint_end(endpoint, &container_of(endpoint->posted.next, struct posted, in_endpoint)->op,
                     PARCEL_ECLOSED);
}

void endpoint_destroy(struct endpoint *endpoint)
{
    for (size_t i = 0; i < endpoint->lasting_count; i++)
        endpoint_deregister(endpoint, endpoint->lasting[i]);
    free(endpoint->lasting);
}

static bool has_mrs(const struct endpoint *endpoint)
{
    return endpoint->link && endpoint->link->methods->register_memory;
}

/* Takes over the memory at `mr`, which may be NULL. */
static int make_mr(struct endpoint *endpoint, struct mr *mr, const void *base, size_t size,
                   unsigned access, struct mr **made)
{
    struct link *link = endpoint->link;
    if (!mr) {
        fail_plainly(&link->trouble, PARCEL_ENOMEM);
        return PARCEL_ENOMEM;
    }
    *mr = (struct mr){.base = (uintptr_t)base, .size = size, .access = access, .users = 1};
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

/* The index of the first lasting registration that ends after `address`. */
static size_t place_of(const struct endpoint *endpoint, const void *address)
{
    size_t low = 0;
    size_t high = endpoint->lasting_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (endpoint->lasting[middle]->base + endpoint->lasting[middle]->size <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct mr *covering(const struct endpoint *endpoint, const void *data, size_t size,
                           unsigned access)
{
    size_t place = place_of(endpoint, data);
    struct mr *mr = place < endpoint->lasting_count ? endpoint->lasting[place] : NULL;
    bool covers =
        mr && mr->base <= (uintptr_t)data && (uintptr_t)data + size <= mr->base + mr->size;
    return covers && (mr->access & access) == access ? mr : NULL;
}

int endpoint_add_region(struct endpoint *endpoint, void *base, size_t size, unsigned access)
{
    if (!has_mrs(endpoint))
        return 0;
    size_t place = place_of(endpoint, base);
    if (place < endpoint->lasting_count && endpoint->lasting[place]->base < (uintptr_t)base + size)
        return fail(&endpoint->link->trouble, PARCEL_EEXIST,
                    "the memory overlaps a registered region");
    struct mr **lasting =
        realloc(endpoint->lasting, (endpoint->lasting_count + 1) * sizeof(struct mr *));
    if (!lasting)
        return fail_plainly(&endpoint->link->trouble, PARCEL_ENOMEM);
    endpoint->lasting = lasting;
    struct mr *mr = NULL;
    /* From the heap, since one lasting block would keep a whole arena from merging. */
    int status = make_mr(endpoint, malloc(sizeof *mr), base, size, access, &mr);
    if (status < 0)
        return status;
    memmove(&lasting[place + 1], &lasting[place],
            (endpoint->lasting_count++ - place) * sizeof(struct mr *));
    lasting[place] = mr;
    return 0;
}

void endpoint_remove_region(struct endpoint *endpoint, const void *base)
{
    size_t place = place_of(endpoint, base);
    if (place == endpoint->lasting_count || endpoint->lasting[place]->base != (uintptr_t)base)
        return;
    endpoint_deregister(endpoint, endpoint->lasting[place]);
    memmove(&endpoint->lasting[place], &endpoint->lasting[place + 1],
            (--endpoint->lasting_count - place) * sizeof(struct mr *));
}

int endpoint_add_arena(struct endpoint *endpoint, const void *block)
{
    struct span arena = pool_arena_of(endpoint->cache->pool, block);
    uint64_t bit = pool_arena_bit(endpoint->cache->pool, block);
    if (covering(endpoint, block, 1, LINK_SOURCE))
        return 0;
    /* A refusal is slow and likely to repeat, so such an arena is used like the heap
     * from then on. */
    if (endpoint->refused_arenas & bit)
        return PARCEL_ENOMEM;
    int status = endpoint_add_region(endpoint, arena.base, arena.size, LINK_SOURCE | LINK_TARGET);
    if (status < 0) {
        endpoint->refused_arenas |= bit;
        log_line(endpoint->log, LOG_LEVEL_WARN, "part of the pool stays unregistered: %s",
                 endpoint->link->trouble.text);
    }
    return status;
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
    int status =
        make_mr(endpoint, cache_take(endpoint->cache, sizeof **mr), data, size, access, mr);
    endpoint->link->counters->of[REGISTRATIONS_ON_DEMAND] += status == 0;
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
