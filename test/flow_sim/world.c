/* Sets a schedule's world up, and takes it down. */
#include "world.h"

#include "support/setting.h"

#include <sched.h>

void world_begin(uint64_t seed)
{
    threads_begin(seed);
    world.traces = setting("TEST_TRACE", 0);
    world.refusal = below(2) ? 0 : (unsigned)below(400);
    for (size_t index = 0; index < MOST_PORTS; index++)
        port_open(index);
}

void world_end(void)
{
    for (size_t index = 0; index < MOST_PORTS; index++)
        port_close(&world.ports[index]);
    store_clear();
}

parcel_flow *world_join(parcel_port *port, const char *member)
{
    parcel_flow *flow = NULL;
    parcel_error error;
    MUST(
        parcel_flow_open(port, (parcel_store *)port, "sim", member, &flow, PARCEL_FOREVER, &error));
    return flow;
}

pthread_t world_spawn(void *(*run)(void *), size_t port)
{
    pthread_t thread;
    threads_give_next_to(&world.ports[port]);
    REQUIRE(pthread_create(&thread, NULL, run, &world.ports[port]) == 0, "no thread");
    return thread;
}

uint64_t world_run(void (*schedule)(uint64_t seed), uint64_t usual)
{
    uint64_t count = setting("TEST_SCHEDULES", quick_or_thorough(usual, usual * 100 / 3));
    cpu_set_t one_core; /* passing the baton is several times faster there */
    CPU_ZERO(&one_core);
    CPU_SET((size_t)sched_getcpu(), &one_core);
    sched_setaffinity(0, sizeof one_core, &one_core);
    for (uint64_t seed = test_seed(); seed < test_seed() + count; seed++)
        schedule(seed);
    return count;
}
