/* Placement, on a described machine with two packages and a NIC beside each. */
#include "progress/topology.h"

#include <criterion/criterion.h>
#include <hwloc.h>
#include <stdlib.h>

static struct topology on_cpus(const char *cpus, unsigned pollers)
{
    struct topology topology;
    setenv("HWLOC_XMLFILE", SOURCE_DIRECTORY "/unit/two_packages.xml", 1);
    cr_assert_eq(topology_load(&topology, pollers, NULL), 0);
    hwloc_bitmap_list_sscanf(topology.cpus, cpus);
    topology.footprint.cpus[0] = hwloc_bitmap_to_ulong(topology.cpus);
    return topology;
}

Test(topology, the_nic_beside_our_cores_is_nearest)
{
    struct topology topology = on_cpus("2-3", 0);
    cr_assert_gt(topology_nearness(&topology, 0, 0x81, 0, 0),
                 topology_nearness(&topology, 0, 0x01, 0, 0));
    cr_assert_eq(topology_nearness(&topology, 0, 0x42, 0, 0), 0);
    topology_destroy(&topology);
    topology = on_cpus("0-2", 0);
    cr_assert_gt(topology_nearness(&topology, 0, 0x01, 0, 0),
                 topology_nearness(&topology, 0, 0x81, 0, 0));
    topology_destroy(&topology);
}

Test(topology, pollers_take_spare_cores_within_the_cpuset)
{
    struct topology topology = on_cpus("0-2", 2);
    cr_assert_eq(topology_bind_poller(&topology, pthread_self(), 0), 2);
    cr_assert_eq(topology_bind_poller(&topology, pthread_self(), 1), 1);
    topology_destroy(&topology);
    topology = on_cpus("3", 1);
    cr_assert(topology_is_oversubscribed(&topology));
    cr_assert_eq(topology_bind_poller(&topology, pthread_self(), 0), -1);
    topology_destroy(&topology);
}

Test(topology, only_ranks_on_our_cpus_compete)
{
    struct topology topology = on_cpus("0-3", 1);
    struct footprint same_cpus = topology.footprint;
    struct footprint other_host = {same_cpus.host + 1, 9, {0xf}};
    struct footprint other_cpus = {same_cpus.host, 9, {0xf0}};
    topology_add_rank(&topology, &other_host, true);
    topology_add_rank(&topology, &other_cpus, true);
    topology_add_rank(&topology, &same_cpus, true);
    cr_assert_not(topology_is_oversubscribed(&topology));
    cr_assert_eq(topology_bind_poller(&topology, pthread_self(), 0), 2,
                 "the earlier rank's poller has core 3");
    topology_add_rank(&topology, &same_cpus, false);
    cr_assert(topology_is_oversubscribed(&topology));
    topology_destroy(&topology);
}
