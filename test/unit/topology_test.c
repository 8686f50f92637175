/* Placement, on a described machine with two packages and a NIC beside each. */
#include "port/topology.h"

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

static void *wait_at(void *barrier)
{
    pthread_barrier_wait(barrier);
    return NULL;
}

static int count_our_cpus(void)
{
    struct topology topology;
    cr_assert_eq(topology_load(&topology, 0, NULL), 0);
    int count = hwloc_bitmap_weight(topology.cpus);
    topology_destroy(&topology);
    return count;
}

Test(topology, the_cpus_are_those_of_any_thread)
{
    cpu_set_t given, one;
    pthread_t other;
    pthread_barrier_t barrier;
    cr_assert_eq(sched_getaffinity(0, sizeof given, &given), 0);
    if (CPU_COUNT(&given) < 2)
        cr_skip_test("with one cpu, every thread has the same");
    pthread_barrier_init(&barrier, NULL, 2);
    cr_assert_eq(pthread_create(&other, NULL, wait_at, &barrier), 0);
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
    cr_assert_eq(count_our_cpus(), CPU_COUNT(&given));
    pthread_barrier_wait(&barrier);
    pthread_join(other, NULL);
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
