/* The public memory functions: the pool, and registered regions. */
#include "base/error.h"
#include "port/port.h"

#include <sched.h>
#include <stdlib.h>

struct parcel_region {
    struct list in_port;
    unsigned char *base;
    size_t size;
};

/* Threads on different cores use different lanes' caches. */
static struct lane *nearby_lane(parcel_port *port)
{
    return lane_of_channel(&port->engine,
                           port->engine.lane_count == 1 ? 0 : (uint32_t)sched_getcpu());
}

/* So that no send has to. Should a lane refuse, it registers each transfer by itself. */
static void register_arena_everywhere(struct engine *engine, const void *block)
{
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        lane_lock(lane);
        rail_add_arena(&lane->rails[RAIL_FABRIC], block);
        lane_unlock(lane);
    }
}

static void empty_caches(struct engine *engine)
{
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        lane_lock(lane);
        cache_empty(&lane->cache);
        lane_unlock(lane);
    }
}

void *parcel_alloc(parcel_port *port, size_t size)
{
    struct engine *engine = &port->engine;
    if (!port_is_running(port) || size > engine->pool->size)
        return NULL;
    struct lane *lane = nearby_lane(port);
    lane_lock(lane);
    void *block = cache_pop(&lane->cache, size);
    lane_unlock(lane);
    if (!block && (block = pool_take(engine->pool, size)) == NULL) {
        empty_caches(engine);
        block = pool_take(engine->pool, size);
    }
    if (!block)
        return NULL;
    uint64_t arena = pool_arena_bit(engine->pool, block);
    if (!(atomic_load(&port->registered_arenas) & arena)) {
        register_arena_everywhere(engine, block);
        atomic_fetch_or(&port->registered_arenas, arena);
    }
    return block;
}

void parcel_free(parcel_port *port, void *memory)
{
    if (!memory)
        return;
    assert(pool_is_block(port->engine.pool, memory) &&
           "it must come from this port's parcel_alloc");
    struct lane *lane = nearby_lane(port);
    lane_lock(lane);
    cache_give(&lane->cache, memory);
    lane_unlock(lane);
}

static void remove_from_lanes(struct engine *engine, const parcel_region *region,
                              unsigned lane_count)
{
    for (struct lane *lane = engine->lanes; lane < engine->lanes + lane_count; lane++) {
        lane_lock(lane);
        rail_remove_region(&lane->rails[RAIL_FABRIC], region->base);
        lane_unlock(lane);
    }
}

static int add_to_lanes(struct engine *engine, const parcel_region *region, unsigned access,
                        parcel_error *error)
{
    for (unsigned index = 0; index < engine->lane_count; index++) {
        struct lane *lane = &engine->lanes[index];
        struct rail *rail = &lane->rails[RAIL_FABRIC];
        lane_lock(lane);
        int status = rail_add_region(rail, region->base, region->size, access);
        if (status < 0)
            fail(error, status, "%s", rail->link->trouble.text);
        lane_unlock(lane);
        if (status < 0) {
            remove_from_lanes(engine, region, index);
            return status;
        }
    }
    return 0;
}

int parcel_register(parcel_port *port, void *memory, size_t size, uint64_t flags,
                    parcel_region **region, parcel_error *error)
{
    int status = port_check_running(port, error);
    if (status < 0)
        return status;
    if (!memory || size == 0 || size > UINTPTR_MAX - (uintptr_t)memory || !region ||
        flags & ~(uint64_t)PARCEL_READ_ONLY)
        return fail(error, PARCEL_EINVAL,
                    "a region needs memory, a size, a place for its handle, and known flags");
    const struct pool *pool = port->engine.pool;
    if (pool_contains(pool, memory) || (uintptr_t)pool->base - (uintptr_t)memory < size)
        return fail(error, PARCEL_EEXIST, "pool memory is registered already");
    parcel_region *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    *made = (parcel_region){.base = memory, .size = size};
    lock_acquire(&port->lock);
    status = add_to_lanes(&port->engine, made,
                          LINK_SOURCE | (flags & PARCEL_READ_ONLY ? 0U : LINK_TARGET), error);
    if (status == 0)
        list_append(&port->regions, &made->in_port);
    lock_release(&port->lock);
    if (status < 0)
        free(made);
    *region = status < 0 ? NULL : made;
    return status;
}

void parcel_deregister(parcel_port *port, parcel_region *region)
{
    if (!region)
        return;
    lock_acquire(&port->lock);
    remove_from_lanes(&port->engine, region, port->engine.lane_count);
    list_remove(&region->in_port);
    lock_release(&port->lock);
    free(region);
}

void port_free_regions(parcel_port *port)
{
    list_each (node, &port->regions)
        free(container_of(node, parcel_region, in_port));
}
