/* Opens and closes the simulated ports, and runs their lanes as threads would. */
#include "sim.h"

#include "base/clock.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

struct world world;
static int64_t blocks_before;

static uint64_t host_now(struct host *host)
{
    (void)host;
    return world.now;
}

static void host_wake(struct host *host)
{
    container_of(host, struct sim_port, host)->is_asleep = false;
}

static void open_port(size_t rank, void (*configure)(struct sim_port *port))
{
    struct sim_port *port = &world.ports[rank];
    struct link *links[count_of(port->links)];
    parcel_error error;
    port->host = (struct host){.now = host_now, .wake = host_wake};
    REQUIRE(context_init(&port->context, &port->host), "no memory");
    configure(port);
    for (unsigned lane = 0; lane < port->context.options.lanes; lane++) {
        port->links[lane] = sim_link_open(rank, lane);
        links[lane] = sim_link_wrapped(port->links[lane]);
    }
    struct context_setup setup = {rank, world.port_count, below(UINT64_MAX), false};
    REQUIRE(context_open(&port->context, &setup, &error) == 0 &&
                context_add_fabric(&port->context, links, "simulated", &error) == 0,
            "%s", error.text);
    port->is_open = true;
}

void world_open(uint64_t seed, size_t port_count, void (*configure)(struct sim_port *port))
{
    parcel_error error;
    blocks_before = allocations.blocks;
    world.seed = seed;
    world.now = 0;
    world.port_count = port_count;
    world.ports = sim_allocate(port_count * sizeof *world.ports);
    for (size_t rank = 0; rank < port_count; rank++)
        open_port(rank, configure);
    struct bytes *records = sim_allocate(port_count * sizeof *records);
    for (size_t rank = 0; rank < port_count; rank++)
        REQUIRE(lanes_write_address(&world.ports[rank].context, &records[rank]), "no memory");
    for (size_t rank = 0; rank < port_count; rank++)
        for (size_t other = 0; other < port_count; other++)
            REQUIRE(peers_introduce(world.ports[rank].context.peers, other, records[other].data,
                                    records[other].size, &error) == 0,
                    "%s", error.text);
    for (size_t rank = 0; rank < port_count; rank++)
        bytes_clear(&records[rank]);
    free(records);
}

void world_close_port(struct sim_port *port)
{
    struct pool *pool = port->context.pool;
    struct counters counters;
    uint64_t open;
    uint64_t used;
    context_read_counters(&port->context, &counters);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        world.totals.of[counter] += counters.of[counter];
    port->is_open = false;
    pool_hold(pool);
    context_destroy(&port->context);
    pool_usage(pool, &open, &used);
    REQUIRE(used == 0 || pool->owners > 1, "%" PRIu64 " bytes of the pool have leaked", used);
    pool_drop(pool);
}

void world_close(void)
{
    free(world.ports);
    REQUIRE(allocations.blocks == blocks_before, "%" PRId64 " heap blocks have leaked",
            allocations.blocks - blocks_before);
}

bool port_pass(struct sim_port *port, unsigned lane_index)
{
    struct lane *lane = &port->context.lanes[lane_index];
    bool was_inside = inside_callback; /* a pass within a callback stands for another thread's */
    inside_callback = false;
    lane_lock(lane);
    bool got_on = pass_run(lane);
    lane_unlock(lane);
    inside_callback = was_inside;
    return got_on;
}

bool port_pass_all(struct sim_port *port)
{
    bool got_on = false;
    for (unsigned lane = 0; lane < port->context.lane_count; lane++)
        got_on |= port_pass(port, lane);
    return got_on;
}

void port_try_to_sleep(struct sim_port *port)
{
    struct rest rest = {.until = NEVER};
    port->is_asleep = true;
    for (struct lane *lane = port->context.lanes;
         lane < port->context.lanes + port->context.lane_count; lane++)
        if (!lane_arm(lane, &rest))
            port->is_asleep = false;
    port->wakes_at = rest.needs_naps
                         ? min_u64(rest.until, world.now + 20 * MICROSECOND + world.now / 64)
                         : rest.until;
}

uint64_t port_due(const struct sim_port *port)
{
    if (!port->is_open)
        return NEVER;
    uint64_t due = port->is_asleep ? port->wakes_at : world.now;
    for (unsigned lane = 0; lane < port->context.lane_count; lane++)
        due = min_u64(due, sim_link_due(port->links[lane]));
    return max_u64(due, port->stalled_until);
}
