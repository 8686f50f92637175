/* idle: the processor time that a port uses while its polling threads have nothing to do. */
#include "bench.h"

#include "base/clock.h"

static uint64_t processor_time(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * SECOND + (uint64_t)used.tv_nsec;
}

void idle_run(struct bench *bench)
{
    bench_start(bench);
    bench_drain(bench); /* so that the ranks are connected */
    struct result result = bench_result(bench);
    struct timespec left = timespec_of(bench->settings.duration_ns);
    uint64_t used_before = processor_time();
    uint64_t start = clock_now();
    while (nanosleep(&left, &left) != 0)
        continue;
    result.nanoseconds = clock_now() - start;
    result.processor_ns = processor_time() - used_before;
    if (bench->rank == 0)
        results_print(&bench->settings, &result, true);
}
