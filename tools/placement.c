/* Chooses a rank's cores with hwloc. */
#include "placement.h"

#include "base/util.h"

#include <hwloc.h>

static bool bind_within(hwloc_topology_t machine, hwloc_bitmap_t cpus, unsigned rank,
                        unsigned ranks, unsigned most_cores)
{
    if (hwloc_topology_load(machine) != 0 ||
        hwloc_get_cpubind(machine, cpus, HWLOC_CPUBIND_PROCESS) != 0 ||
        hwloc_topology_restrict(machine, cpus, 0) != 0)
        return false;
    int depth = hwloc_get_type_or_below_depth(machine, HWLOC_OBJ_CORE);
    unsigned cores = hwloc_get_nbobjs_by_depth(machine, depth);
    unsigned share = (unsigned)min_u64(max_u64(cores / ranks, 1), most_cores);
    hwloc_bitmap_zero(cpus);
    for (unsigned i = 0; i < share; i++)
        hwloc_bitmap_or(cpus, cpus,
                        hwloc_get_obj_by_depth(machine, depth, (rank * share + i) % cores)->cpuset);
    return hwloc_set_cpubind(machine, cpus, HWLOC_CPUBIND_PROCESS) == 0;
}

bool placement_bind(unsigned rank, unsigned ranks, unsigned most_cores)
{
    hwloc_topology_t machine;
    if (hwloc_topology_init(&machine) != 0)
        return false;
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    bool bound = cpus && bind_within(machine, cpus, rank, ranks, most_cores);
    hwloc_bitmap_free(cpus);
    hwloc_topology_destroy(machine);
    return bound;
}
