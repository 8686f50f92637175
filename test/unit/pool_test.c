/* Properties of the pool and its caches, over seeded random use. */
#include "base/cache.h"
#include "base/ids.h"
#include "pattern.h"
#include "support/setting.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <parcel/parcel.h>

enum { SLOTS = 300 };
#define POOL_SIZE (4 * MIB)

struct held {
    unsigned char *block;
    size_t size;
};

static bool lies_in_one_arena(const struct pool *pool, struct held held)
{
    struct span arena = pool_arena_of(pool, held.block);
    return held.block >= arena.base && held.block + held.size <= arena.base + arena.size;
}

/* Every block is filled when taken and checked when given back, so an overlap would show. */
Test(pool, blocks_never_overlap_and_all_merge_back)
{
    static struct held slots[SLOTS];
    struct pool *pool = pool_create(POOL_SIZE, true);
    struct cache caches[2];
    uint64_t state = test_seed();
    uint64_t open;
    uint64_t used;
    cache_init(&caches[0], pool, 2);
    cache_init(&caches[1], pool, 2);
    for (int step = 0; step < 60000 + SLOTS; step++) {
        size_t slot = step < 60000 ? pattern_below(&state, SLOTS) : (size_t)step - 60000;
        struct held *held = &slots[slot];
        struct cache *cache = &caches[pattern_below(&state, 2)];
        bool is_sound = true;
        if (held->block) {
            is_sound = pattern_holds(held->block, held->size, slot);
            cache_give(cache, held->block);
            held->block = NULL;
        } else if (step < 60000) {
            held->size = pattern_size(&state, 19);
            held->block = cache_take(cache, held->size);
            pattern_fill(held->block, held->size, slot);
            is_sound = (uintptr_t)held->block % PARCEL_ALIGNMENT == 0 &&
                       (!pool_contains(pool, held->block) ||
                        (pool_is_block(pool, held->block) && lies_in_one_arena(pool, *held)));
        }
        if (!is_sound || cache->bytes > cache->most)
            cr_assert_fail("step %d of TEST_SEED=%" PRIu64, step, test_seed());
    }
    cr_assert_gt(caches[0].misses, 0, "the pool must have run out, so that the heap stood in");
    cache_empty(&caches[0]);
    cache_empty(&caches[1]);
    pool_usage(pool, &open, &used);
    cr_assert(used == 0 && open == POOL_SIZE);
    for (size_t size = POOL_SIZE / 2; size >= 256 * KIB; size /= 2)
        cr_assert_not_null(pool_take(pool, size));
    cr_assert_not_null(pool_take(pool, 256 * KIB));
    cr_assert_null(pool_take(pool, 1));
    pool_drop(pool);
}

Test(pool, grows_only_as_needed)
{
    struct pool *pool = pool_create(GIB + 12345, true);
    uint64_t open;
    uint64_t used;
    unsigned char *small = pool_take(pool, 100);
    pool_usage(pool, &open, &used);
    cr_assert(open == 256 * KIB && used == 128 && pool->size == GIB);
    cr_assert(pool_is_block(pool, small) && !pool_is_block(pool, small + 64) &&
              !pool_is_block(pool, small + 128) && !pool_is_block(pool, &open));
    cr_assert_not_null(pool_take(pool, 64 * MIB));
    pool_usage(pool, &open, &used);
    cr_assert_eq(open, 64 * MIB + 256 * KIB);
    cr_assert_null(pool_take(pool, GIB / 2 + 1));
    cr_assert_null(pool_take(pool, SIZE_MAX));
    pool_drop(pool);
}

Test(ids, stale_and_forged_ids_find_nothing)
{
    struct ids ids = {0};
    int objects[100];
    uint64_t given[100];
    for (int i = 0; i < 100; i++)
        given[i] = ids_add(&ids, &objects[i]);
    ids_remove(&ids, given[7]);
    uint64_t reused = ids_add(&ids, &objects[0]);
    cr_assert((uint32_t)reused == (uint32_t)given[7] && ids_find(&ids, reused) == &objects[0]);
    cr_assert(!ids_find(&ids, given[7]) && !ids_find(&ids, 0) && !ids_find(&ids, UINT64_MAX) &&
              !ids_find(&ids, given[99] + 1));
    cr_assert_eq(ids_find(&ids, given[99]), &objects[99]);
    ids_destroy(&ids);
}
