/* The public memory functions: the pool, and registered regions. */
#include "base/error.h"
#include "port/port.h"

#include <stdlib.h>

struct parcel_region {
    struct list in_port;
    unsigned char *base;
    size_t size;
    unsigned access;
};

/* The lane of the thread's own channel, whose cache no other thread should need. */
static struct lane *nearby_lane(parcel_port *port)
{
    return lane_of_channel(&port->context, port->context.lane_count == 1 ? 0 : thread_hint());
}

/* So that no send has to. Should a lane refuse, it registers each transfer by itself. */
static void register_arena_everywhere(struct context *context, const void *block)
{
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        for (enum transport transport = 0; transport < TRANSPORT_SELF; transport++)
            endpoint_add_arena(&lane->endpoints[transport], block);
        lane_unlock(lane);
    }
}

static void empty_caches(struct context *context)
{
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        cache_empty(&lane->cache);
        lane_unlock(lane);
    }
}

void *parcel_alloc(parcel_port *port, size_t size)
{
    struct context *context = &port->context;
    if (!port_is_running(port) || size > context->pool->size)
        return NULL;
    struct lane *lane = nearby_lane(port);
    lane_lock(lane);
    void *block = cache_pop(&lane->cache, size);
    lane_unlock(lane);
    if (!block && (block = pool_take(context->pool, size)) == NULL) {
        empty_caches(context);
        block = pool_take(context->pool, size);
    }
    if (!block)
        return NULL;
    uint64_t arena = UINT64_C(1) << pool_arena_index(context->pool, block);
    if (!(atomic_load(&port->registered_arenas) & arena)) {
        register_arena_everywhere(context, block);
        atomic_fetch_or(&port->registered_arenas, arena);
    }
    return block;
}

void parcel_free(parcel_port *port, void *memory)
{
    if (!memory || port->state == PORT_INHERITED)
        return;
    assert(pool_is_block(port->context.pool, memory) &&
           "it must come from this port's parcel_alloc");
    struct lane *lane = nearby_lane(port);
    lane_lock(lane);
    cache_give(&lane->cache, memory);
    lane_unlock(lane);
}

static void remove_from_lanes(struct context *context, const parcel_region *region)
{
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        for (enum transport transport = 0; transport < TRANSPORT_SELF; transport++)
            endpoint_remove_region(&lane->endpoints[transport], region->base, region->size);
        lane_unlock(lane);
    }
}

static int add_to_lanes(struct context *context, enum transport transport,
                        const parcel_region *region, parcel_error *error)
{
    int status = 0;
    for (unsigned index = 0; status == 0 && index < context->lane_count; index++) {
        struct lane *lane = &context->lanes[index];
        lane_lock(lane);
        status = endpoint_add_region(&lane->endpoints[transport], region->base, region->size,
                                     region->access);
        if (status < 0)
            fail(error, status, "%s", lane->endpoints[transport].link->trouble.text);
        lane_unlock(lane);
    }
    return status;
}

int port_register_regions(parcel_port *port, enum transport transport, parcel_error *error)
{
    int status = 0;
    list_each (parcel_region, region, &port->regions, in_port)
        if (status == 0)
            status = add_to_lanes(&port->context, transport, region, error);
    return status;
}

int parcel_register(parcel_port *port, void *memory, size_t size, uint64_t flags,
                    parcel_region **region, parcel_error *error)
{
    if (region)
        *region = NULL;
    int status = port_check_running(port, error);
    if (status < 0)
        return status;
    if ((!memory && size > 0) || size > UINTPTR_MAX - (uintptr_t)memory || !region ||
        flags & ~PARCEL_READ_ONLY)
        return fail(error, PARCEL_EINVAL,
                    "a region needs memory of its size, a place for its handle, and known flags");
    const struct pool *pool = port->context.pool;
    if (size > 0 &&
        (pool_contains(pool, memory) || (uintptr_t)pool->base - (uintptr_t)memory < size))
        return fail(error, PARCEL_EEXIST, "pool memory is registered already");
    parcel_region *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    *made = (parcel_region){.base = memory,
                            .size = size,
                            .access = LINK_SOURCE | (flags & PARCEL_READ_ONLY ? 0U : LINK_TARGET)};
    lock_acquire(&port->lock);
    for (enum transport transport = 0; status == 0 && transport < TRANSPORT_SELF; transport++)
        status = add_to_lanes(&port->context, transport, made, error);
    if (status == 0)
        list_append(&port->regions, &made->in_port);
    else if (status != PARCEL_EEXIST) /* an overlap is found first, and may be at the same base */
        remove_from_lanes(&port->context, made);
    lock_release(&port->lock);
    if (status < 0)
        free(made);
    else
        *region = made;
    return status;
}

void parcel_deregister(parcel_port *port, parcel_region *region)
{
    if (!region || port->state == PORT_INHERITED)
        return;
    lock_acquire(&port->lock);
    remove_from_lanes(&port->context, region);
    list_remove(&region->in_port);
    lock_release(&port->lock);
    free(region);
}

void port_free_regions(parcel_port *port)
{
    list_each (parcel_region, region, &port->regions, in_port)
        free(region);
}
