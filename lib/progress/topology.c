/* Asks hwloc about the machine, always within the process's own cpuset. */
#include "progress/topology.h"

#include "base/error.h"
#include "base/host.h"

#include <hwloc.h>

int topology_load(struct topology *topology, unsigned pollers, parcel_error *error)
{
    *topology = (struct topology){.cpus = hwloc_bitmap_alloc(), .load = 1 + pollers};
    if (!topology->cpus || hwloc_topology_init(&topology->machine) != 0)
        return fail_plainly(error, PARCEL_ENOMEM);
    hwloc_topology_t machine = topology->machine;
    hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (hwloc_topology_load(machine) != 0)
        return fail_errno(error, PARCEL_ESYSTEM, "hwloc cannot read this machine's topology");
    if (hwloc_get_cpubind(machine, topology->cpus, HWLOC_CPUBIND_PROCESS) != 0)
        hwloc_bitmap_fill(topology->cpus);
    hwloc_bitmap_and(topology->cpus, topology->cpus, hwloc_topology_get_allowed_cpuset(machine));

    topology->footprint = (struct footprint){.host = host_kernel(), .threads = 1 + pollers};
    for (int cpu = hwloc_bitmap_first(topology->cpus); cpu >= 0;
         cpu = hwloc_bitmap_next(topology->cpus, cpu))
        topology->footprint.cpus[cpu / 64 % FOOTPRINT_WORDS] |= UINT64_C(1) << cpu % 64;
    return 0;
}

void topology_destroy(struct topology *topology)
{
    hwloc_bitmap_free(topology->cpus);
    if (topology->machine)
        hwloc_topology_destroy(topology->machine);
    if (topology->devices)
        hwloc_topology_destroy(topology->devices);
    *topology = (struct topology){0};
}

static int cpus_in_both(const struct footprint *a, const struct footprint *b)
{
    int count = 0;
    for (int word = 0; word < FOOTPRINT_WORDS; word++)
        count += __builtin_popcountll(a->cpus[word] & b->cpus[word]);
    return count;
}

/* A rank's threads are taken to spread evenly over its cpus. */
void topology_add_rank(struct topology *topology, const struct footprint *other, bool is_earlier)
{
    int shared = cpus_in_both(&topology->footprint, other);
    if (other->host != topology->footprint.host || shared == 0)
        return;
    topology->load += (double)other->threads * shared / cpus_in_both(other, other);
    if (is_earlier)
        topology->earlier_pollers += (unsigned)(other->threads - 1);
}

bool topology_is_oversubscribed(const struct topology *topology)
{
    return topology->load > hwloc_bitmap_weight(topology->cpus) + 0.01;
}

/* Reading the PCI bus takes longer than all the rest of a start, so it waits for a NIC to judge. */
static bool load_devices(struct topology *topology)
{
    hwloc_topology_t devices = NULL;
    if (topology->devices || hwloc_topology_init(&devices) != 0)
        return topology->devices != NULL;
    hwloc_topology_set_flags(devices, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    hwloc_topology_set_type_filter(devices, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc_topology_load(devices) == 0)
        topology->devices = devices;
    else
        hwloc_topology_destroy(devices);
    return topology->devices != NULL;
}

int topology_nearness(struct topology *topology, unsigned domain, unsigned bus, unsigned device,
                      unsigned function)
{
    hwloc_obj_t nic = load_devices(topology) ? hwloc_get_pcidev_by_busid(topology->devices, domain,
                                                                         bus, device, function)
                                             : NULL;
    if (!nic)
        return 0;
    /* The share of our cpus that sit beside it, in percent. */
    hwloc_const_cpuset_t beside = hwloc_get_non_io_ancestor_obj(topology->devices, nic)->cpuset;
    int near = 0;
    for (int cpu = hwloc_bitmap_first(topology->cpus); cpu >= 0;
         cpu = hwloc_bitmap_next(topology->cpus, cpu))
        near += hwloc_bitmap_isset(beside, (unsigned)cpu);
    return near == 0 ? 0 : 100 * near / hwloc_bitmap_weight(topology->cpus);
}

/* A process that spans the machine is left to first touch. Refusal only costs speed. */
void topology_place_memory(const struct topology *topology, void *base, size_t size)
{
    if (hwloc_get_nbobjs_by_type(topology->machine, HWLOC_OBJ_NUMANODE) > 1 &&
        !hwloc_bitmap_isequal(topology->cpus, hwloc_topology_get_allowed_cpuset(topology->machine)))
        hwloc_set_area_membind(topology->machine, base, size, topology->cpus, HWLOC_MEMBIND_BIND,
                               0);
}

/* Cores are taken from the top, since runtimes put their own threads from the bottom. */
int topology_bind_poller(const struct topology *topology, pthread_t thread, unsigned index)
{
    hwloc_topology_t machine = topology->machine;
    int cores = hwloc_get_nbobjs_inside_cpuset_by_type(machine, topology->cpus, HWLOC_OBJ_CORE);
    int place = cores - 1 - (int)(topology->earlier_pollers + index);
    if (place < 1 || topology_is_oversubscribed(topology))
        return -1;
    hwloc_obj_t core = hwloc_get_obj_inside_cpuset_by_type(machine, topology->cpus, HWLOC_OBJ_CORE,
                                                           (unsigned)place);
    return hwloc_set_thread_cpubind(machine, thread, core->cpuset, 0) == 0
               ? (int)core->logical_index
               : -1;
}

void topology_report(const struct topology *topology, FILE *out)
{
    hwloc_topology_t machine = topology->machine;
    char cpus[256];
    hwloc_bitmap_list_snprintf(cpus, sizeof cpus, topology->cpus);
    fprintf(out, "  packages %d, NUMA nodes %d, cores %d, hardware threads %d\n",
            hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PACKAGE),
            hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_NUMANODE),
            hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_CORE),
            hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PU));
    fprintf(out, "  this process may use cpus %s; the job puts %.1f threads on them%s\n", cpus,
            topology->load,
            topology_is_oversubscribed(topology) ? ", so they are oversubscribed" : "");
}
