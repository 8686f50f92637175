/* The pool: blocks in power-of-two size classes, from arenas that links can register whole.
 *
 * One range of addresses is reserved at the start, and used in arenas of doubling size:
 *
 *     | 0 | 1 |   2   |       3       |               4               | ...
 *
 * Within an arena, freed blocks merge with their buddies, so memory moves between size classes
 * without ever being deregistered. Lanes put a cache (cache.h) in front of the pool's lock. */
#pragma once

#include "base/list.h"
#include "base/lock.h"

enum { POOL_MIN_ORDER = 6, POOL_MAX_ORDER = 36, POOL_MAX_ARENAS = 20 };

struct pool {
    unsigned char *base;
    size_t size;
    int file;        /* that it is a mapping of, if peers may map it too; or -1 */
    uint8_t *orders; /* for the first 64 bytes of each block: its order, and whether it is free */
    unsigned first_order, arena_count;
    atomic_size_t owners;
    _Alignas(CACHE_LINE) struct lock lock;
    struct arena *arenas[POOL_MAX_ARENAS]; /* NULL until first needed */
    size_t open_bytes, used_bytes;
};

struct span {
    unsigned char *base;
    size_t size;
};

/* `most` is rounded down to a power of two, and must be at least a page. NULL if
 * memory is short. */
struct pool *pool_create(size_t most, bool is_shared);
/* A detached parcel holds the pool, so that it can outlive its port. */
void pool_hold(struct pool *pool);
void pool_drop(struct pool *pool);

/* NULL when no arena can hold such a block. */
void *pool_take(struct pool *pool, size_t size);
/* Takes the heap's blocks too, since the heap stands in for a full pool. */
void pool_give(struct pool *pool, void *block);

struct span pool_arena_of(const struct pool *pool, const void *address);
unsigned pool_arena_index(const struct pool *pool, const void *address);
void pool_usage(struct pool *pool, uint64_t *open_bytes, uint64_t *used_bytes);

static inline bool pool_contains(const struct pool *pool, const void *address)
{
    return (uintptr_t)address - (uintptr_t)pool->base < pool->size;
}

static inline unsigned pool_order_for(size_t size)
{
    return size <= (size_t)1 << POOL_MIN_ORDER ? POOL_MIN_ORDER : log2_ceil(size);
}

/* What a request really takes. */
static inline size_t pool_block_size(size_t size)
{
    return (size_t)1 << pool_order_for(size);
}

/* The memory that it costs. The rest of a large block is never touched, or goes back untouched. */
static inline size_t pool_cost(size_t size)
{
    return size <= MIB ? pool_block_size(size) : round_up(size, 64 * KIB);
}

static inline unsigned pool_order_of(const struct pool *pool, const void *block)
{
    return pool->orders[(size_t)((const unsigned char *)block - pool->base) >> POOL_MIN_ORDER];
}

/* Whether `address` is the start of a block that has been handed out. */
static inline bool pool_is_block(const struct pool *pool, const void *address)
{
    if (!pool_contains(pool, address) || (uintptr_t)address % (1U << POOL_MIN_ORDER))
        return false;
    unsigned order = pool_order_of(pool, address);
    return order >= POOL_MIN_ORDER && order <= POOL_MAX_ORDER;
}
