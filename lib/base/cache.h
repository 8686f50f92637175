/* A lane's cache of pool blocks: a stack for each small size class, under the lane's lock. */
#pragma once

#include "base/poison.h"
#include "base/pool.h"

enum { CACHE_MAX_ORDER = 17 };

struct cached_block {
    struct cached_block *next;
};

struct cache {
    struct pool *pool;
    struct cached_block *stacks[CACHE_MAX_ORDER + 1];
    size_t bytes, most;
    uint64_t misses;
};

void cache_init(struct cache *cache, struct pool *pool, unsigned sharers);
/* Returns every cached block to the pool. */
void cache_empty(struct cache *cache);
void *cache_take_slowly(struct cache *cache, size_t size);

/* A cached block, or NULL. */
static inline void *cache_pop(struct cache *cache, size_t size)
{
    unsigned order = pool_order_for(size);
    if (order > CACHE_MAX_ORDER || !cache->stacks[order])
        return NULL;
    struct cached_block *block = cache->stacks[order];
    unpoison(block, (size_t)1 << order);
    cache->stacks[order] = block->next;
    cache->bytes -= (size_t)1 << order;
    return block;
}

/* From the pool, or from the heap when that is full. NULL only if the heap is out too. */
static inline void *cache_take(struct cache *cache, size_t size)
{
    void *block = cache_pop(cache, size);
    return likely(block) ? block : cache_take_slowly(cache, size);
}

static inline void cache_push(struct cache *cache, void *memory, unsigned order)
{
    if (unlikely(!pool_contains(cache->pool, memory) || order > CACHE_MAX_ORDER ||
                 cache->bytes + ((size_t)1 << order) > cache->most)) {
        pool_give(cache->pool, memory);
        return;
    }
    struct cached_block *block = memory;
    block->next = cache->stacks[order];
    cache->stacks[order] = block;
    cache->bytes += (size_t)1 << order;
    poison(block, (size_t)1 << order);
}

/* NULL is ignored. */
static inline void cache_give(struct cache *cache, void *memory)
{
    if (memory)
        cache_push(cache, memory,
                   pool_contains(cache->pool, memory) ? pool_order_of(cache->pool, memory) : 0);
}
