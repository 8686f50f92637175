/* A buddy allocator over arenas that are opened as they are needed. */
#include "base/pool.h"

#include "base/files.h"
#include "base/poison.h"

#include <assert.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    FIRST_ARENA_ORDER = 18,
    FREE_MARK = 0x80, /* in pool->orders */
};

struct arena {
    unsigned order;
    uint64_t stocked;   /* a bit for each order with a free block */
    struct list free[]; /* by order; a free block's first bytes are its node */
};

static void *reserve(size_t size, int protection)
{
    void *range = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED)
        return NULL;
    madvise(range, size, MADV_DONTDUMP);
    return range;
}

static struct span arena_span(const struct pool *pool, unsigned index)
{
    size_t size = (size_t)1 << (pool->first_order + (index > 0 ? index - 1 : 0));
    return (struct span){pool->base + (index > 0 ? size : 0), size};
}

unsigned pool_arena_index(const struct pool *pool, const void *address)
{
    size_t units = (size_t)((const unsigned char *)address - pool->base) >> pool->first_order;
    return units == 0 ? 0 : log2_floor(units) + 1;
}

struct span pool_arena_of(const struct pool *pool, const void *address)
{
    return arena_span(pool, pool_arena_index(pool, address));
}

void pool_drop(struct pool *pool)
{
    if (atomic_fetch_sub(&pool->owners, 1) > 1)
        return;
    for (unsigned index = 0; index < pool->arena_count; index++) {
        if (pool->arenas[index])
            unpoison(arena_span(pool, index).base, arena_span(pool, index).size);
        free(pool->arenas[index]);
    }
    if (pool->base)
        munmap(pool->base, pool->size);
    if (pool->orders)
        munmap(pool->orders, pool->size >> POOL_MIN_ORDER);
    close_if_open(pool->file);
    free(pool);
}

/* Peers can map it only for reading. NULL if the system will not have it. */
static void *reserve_shared(struct pool *pool)
{
    void *range = shared_file_create("parcel-pool", pool->size, &pool->file);
    if (range) {
        fcntl(pool->file, F_ADD_SEALS, F_SEAL_FUTURE_WRITE);
        mprotect(range, pool->size, PROT_NONE);
    }
    return range;
}

struct pool *pool_create(size_t most, bool is_shared)
{
    struct pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    if (!pool)
        return NULL;
    unsigned order = (unsigned)min_u64(log2_floor(most), POOL_MAX_ORDER);
    *pool = (struct pool){.size = (size_t)1 << order,
                          .file = -1,
                          .first_order = (unsigned)min_u64(order, FIRST_ARENA_ORDER),
                          .owners = 1};
    pool->arena_count = order - pool->first_order + 1;
    pool->base = is_shared ? reserve_shared(pool) : NULL;
    if (!pool->base)
        pool->base = reserve(pool->size, PROT_NONE);
    pool->orders = reserve(pool->size >> POOL_MIN_ORDER, PROT_READ | PROT_WRITE);
    if (!pool->base || !pool->orders) {
        pool_drop(pool);
        return NULL;
    }
    return pool;
}

void pool_hold(struct pool *pool)
{
    atomic_fetch_add(&pool->owners, 1);
}

static uint8_t *mark_of(const struct pool *pool, const unsigned char *block)
{
    return &pool->orders[(size_t)(block - pool->base) >> POOL_MIN_ORDER];
}

static void stock(struct pool *pool, struct arena *arena, unsigned char *block, unsigned order)
{
    unpoison(block, sizeof(struct list));
    list_prepend(&arena->free[order], (void *)block);
    arena->stocked |= UINT64_C(1) << order;
    *mark_of(pool, block) = (uint8_t)(order | FREE_MARK);
}

static void unstock(struct pool *pool, struct arena *arena, unsigned char *block, unsigned order)
{
    list_remove((void *)block);
    poison(block, sizeof(struct list));
    if (list_empty(&arena->free[order]))
        arena->stocked &= ~(UINT64_C(1) << order);
    *mark_of(pool, block) = 0;
}

static struct arena *open_arena(struct pool *pool, unsigned index)
{
    struct span span = arena_span(pool, index);
    unsigned order = log2_floor(span.size);
    struct arena *arena = malloc(sizeof *arena + (order + 1) * sizeof arena->free[0]);
    if (!arena || mprotect(span.base, span.size, PROT_READ | PROT_WRITE) != 0) {
        free(arena);
        return NULL;
    }
    *arena = (struct arena){.order = order};
    for (unsigned i = 0; i <= order; i++)
        list_init(&arena->free[i]);
    stock(pool, arena, span.base, order);
    pool->open_bytes += span.size;
    pool->arenas[index] = arena;
    return arena;
}

/* Low arenas are preferred, so that the large ones stay whole and untouched. */
static struct arena *arena_with_room(struct pool *pool, unsigned order)
{
    for (unsigned index = 0; index < pool->arena_count; index++)
        if (pool->arenas[index] && pool->arenas[index]->stocked >> order)
            return pool->arenas[index];
    for (unsigned index = 0; index < pool->arena_count; index++)
        if (!pool->arenas[index] && arena_span(pool, index).size >> order)
            return open_arena(pool, index);
    return NULL;
}

static void *carve(struct pool *pool, struct arena *arena, unsigned order)
{
    unsigned found = order + (unsigned)__builtin_ctzll(arena->stocked >> order);
    unsigned char *block = (void *)arena->free[found].next;
    assert(block);
    unstock(pool, arena, block, found);
    while (found-- > order)
        stock(pool, arena, block + ((size_t)1 << found), found);
    *mark_of(pool, block) = (uint8_t)order;
    pool->used_bytes += (size_t)1 << order;
    unpoison(block, (size_t)1 << order);
    return block;
}

void *pool_take(struct pool *pool, size_t size)
{
    if (size > pool->size)
        return NULL;
    unsigned order = pool_order_for(size);
    lock_acquire(&pool->lock);
    struct arena *arena = arena_with_room(pool, order);
    void *block = arena ? carve(pool, arena, order) : NULL;
    lock_release(&pool->lock);
    return block;
}

void pool_give(struct pool *pool, void *block)
{
    if (!pool_contains(pool, block)) {
        free(block);
        return;
    }
    lock_acquire(&pool->lock);
    assert(pool_is_block(pool, block));
    struct arena *arena = pool->arenas[pool_arena_index(pool, block)];
    size_t offset = (size_t)((unsigned char *)block - pool->base);
    unsigned order = pool_order_of(pool, block);
    poison(block, (size_t)1 << order);
    pool->used_bytes -= (size_t)1 << order;
    *mark_of(pool, block) = 0;
    for (; order < arena->order; order++) {
        unsigned char *buddy = pool->base + (offset ^ (size_t)1 << order);
        if (*mark_of(pool, buddy) != (order | FREE_MARK))
            break;
        unstock(pool, arena, buddy, order);
        offset &= ~((size_t)1 << order);
    }
    stock(pool, arena, pool->base + offset, order);
    lock_release(&pool->lock);
}

void pool_usage(struct pool *pool, uint64_t *open_bytes, uint64_t *used_bytes)
{
    lock_acquire(&pool->lock);
    *open_bytes = pool->open_bytes;
    *used_bytes = pool->used_bytes;
    lock_release(&pool->lock);
}
