/* Asks the kernel and hwloc about the machine, always within the process's own cpuset. */
#include "port/topology.h"

#include "base/error.h"
#include "base/files.h"
#include "base/host.h"

#include <dirent.h>
#include <hwloc.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CPU_WORDS = 128 }; /* the kernel's own limit is 8,192 cpus */

static void add_cpus_of(pid_t thread, unsigned long all[MOST_CPU_WORDS])
{
    unsigned long own[MOST_CPU_WORDS] = {0};
    sched_getaffinity(thread, sizeof own, (cpu_set_t *)own);
    for (size_t word = 0; word < MOST_CPU_WORDS; word++)
        all[word] |= own[word];
}

/* Those of any thread, since a runtime may have pinned each to one. */
static void find_cpus(unsigned long all[MOST_CPU_WORDS])
{
    add_cpus_of(0, all);
    DIR *threads = opendir("/proc/self/task");
    for (const struct dirent *entry; threads && (entry = readdir(threads)) != NULL;)
        if (entry->d_name[0] != '.')
            add_cpus_of((pid_t)strtol(entry->d_name, NULL, 10), all);
    if (threads)
        closedir(threads);
}

/* False if it cannot be read. hwloc and its plug-ins take longer than all the rest of a start, and
 * the PCI bus longer again, so each waits until there is something to place. */
static bool load_once(hwloc_topology_t *machine, bool with_devices)
{
    hwloc_topology_t loaded = NULL;
    if (*machine || hwloc_topology_init(&loaded) != 0)
        return *machine != NULL;

#if HWLOC_API_VERSION >= 0x00020500
    hwloc_topology_set_flags(loaded, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
#endif

    if (with_devices)
        hwloc_topology_set_type_filter(loaded, HWLOC_OBJ_PCI_DEVICE,
                                       HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc_topology_load(loaded) == 0)
        *machine = loaded;
    else
        hwloc_topology_destroy(loaded);
    return *machine != NULL;
}

int topology_load(struct topology *topology, unsigned pollers, parcel_error *error)
{
    unsigned long cpus[MOST_CPU_WORDS] = {0};
    find_cpus(cpus);
    *topology = (struct topology){.cpus = hwloc_bitmap_alloc(), .load = 1 + pollers};
    if (!topology->cpus || hwloc_bitmap_from_ulongs(topology->cpus, MOST_CPU_WORDS, cpus) != 0)
        return fail_plainly(error, PARCEL_ENOMEM);
    topology->footprint = (struct footprint){.host = host_kernel(), .threads = 1 + pollers};
    for (size_t word = 0; word < MOST_CPU_WORDS; word++)
        topology->footprint.cpus[word % FOOTPRINT_WORDS] |= cpus[word];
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

unsigned topology_cpu_count(const struct topology *topology)
{
    return (unsigned)hwloc_bitmap_weight(topology->cpus);
}

bool topology_is_oversubscribed(const struct topology *topology)
{
    return topology->load > hwloc_bitmap_weight(topology->cpus) + 0.01;
}

int topology_nearness(void *arg, unsigned domain, unsigned bus, unsigned device, unsigned function)
{
    struct topology *topology = arg;
    hwloc_obj_t nic =
        load_once(&topology->devices, true)
            ? hwloc_get_pcidev_by_busid(topology->devices, domain, bus, device, function)
            : NULL;
    if (!nic)
        return 0;
    hwloc_const_cpuset_t beside = hwloc_get_non_io_ancestor_obj(topology->devices, nic)->cpuset;
    int near = 0;
    for (int cpu = hwloc_bitmap_first(topology->cpus); cpu >= 0;
         cpu = hwloc_bitmap_next(topology->cpus, cpu))
        near += hwloc_bitmap_isset(beside, (unsigned)cpu);
    return near == 0 ? 0 : 100 * near / hwloc_bitmap_weight(topology->cpus);
}

static bool has_several_nodes(void)
{
    char nodes[64];
    return file_read_text("/sys/devices/system/node/online", nodes, sizeof nodes) &&
           strpbrk(nodes, "-,");
}

/* A process that spans the machine is left to first touch. Refusal only costs speed. */
void topology_place_memory(struct topology *topology, void *base, size_t size)
{
    if (has_several_nodes() && load_once(&topology->machine, false) &&
        !hwloc_bitmap_isequal(topology->cpus, hwloc_topology_get_allowed_cpuset(topology->machine)))
        hwloc_set_area_membind(topology->machine, base, size, topology->cpus, HWLOC_MEMBIND_BIND,
                               0);
}

/* Cores are taken from the top, since runtimes put their own threads from the bottom. */
int topology_bind_poller(struct topology *topology, pthread_t thread, unsigned index)
{
    if (topology_is_oversubscribed(topology) || !load_once(&topology->machine, false))
        return -1;
    hwloc_topology_t machine = topology->machine;
    int cores = hwloc_get_nbobjs_inside_cpuset_by_type(machine, topology->cpus, HWLOC_OBJ_CORE);
    int place = cores - 1 - (int)(topology->earlier_pollers + index);
    if (place < 1)
        return -1;
    hwloc_obj_t core = hwloc_get_obj_inside_cpuset_by_type(machine, topology->cpus, HWLOC_OBJ_CORE,
                                                           (unsigned)place);
    return hwloc_set_thread_cpubind(machine, thread, core->cpuset, 0) == 0
               ? (int)core->logical_index
               : -1;
}

void topology_report(const struct topology *topology, FILE *out)
{
    hwloc_topology_t machine = NULL;
    char cpus[256];
    hwloc_bitmap_list_snprintf(cpus, sizeof cpus, topology->cpus);
    if (load_once(&machine, false)) {
        fprintf(out, "  packages %d, NUMA nodes %d, cores %d, hardware threads %d\n",
                hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PACKAGE),
                hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_NUMANODE),
                hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_CORE),
                hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PU));
        hwloc_topology_destroy(machine);
    } else {
        fputs("  hwloc cannot read this machine, so nothing is placed\n", out);
    }
    fprintf(out, "  this process may use cpus %s; the job puts %.1f threads on them%s\n", cpus,
            topology->load,
            topology_is_oversubscribed(topology) ? ", so they are oversubscribed" : "");
}
