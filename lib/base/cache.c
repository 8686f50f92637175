/* The cache's slow paths. */
#include "base/cache.h"

#include <stdlib.h>

void cache_init(struct cache *cache, struct pool *pool, unsigned sharers)
{
    *cache = (struct cache){.pool = pool, .most = min_u64(2 * MIB, pool->size / 4 / sharers)};
}

void cache_empty(struct cache *cache)
{
    for (unsigned order = POOL_MIN_ORDER; order <= CACHE_MAX_ORDER; order++)
        while (cache->stacks[order])
            pool_give(cache->pool, cache_pop(cache, (size_t)1 << order));
}

void *cache_take_slowly(struct cache *cache, size_t size)
{
    /* A cache filled by other size classes would turn this one away for good. */
    if (pool_order_for(size) <= CACHE_MAX_ORDER &&
        cache->bytes + pool_block_size(size) > cache->most)
        cache_empty(cache);
    void *block = pool_take(cache->pool, size);
    if (block)
        return block;
    cache->misses++;
    return malloc(max_u64(size, 1));
}
