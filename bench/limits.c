/* What the hardware allows: pingpong bounces one cache line between two cores, and stream is memcpy
 * on one. The flags and the output are parcel-bench's. */
#include "results.h"

#include "base/clock.h"
#include "placement.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char usage[] = "usage: parcel-bench-limits pingpong|stream [--sizes LIST] [--iters N] "
                            "[--seconds S] [--json]\n";

enum { SLICES = 15 };

struct copy {
    void *from, *to;
    size_t size;
};

static uint64_t bounce(void *line, uint64_t iterations)
{
    _Atomic uint64_t *ball = line;
    uint64_t start = clock_now();
    for (uint64_t count = *ball; iterations > 0; iterations--, count += 2) {
        atomic_store_explicit(ball, count + 1, memory_order_release);
        while (atomic_load_explicit(ball, memory_order_acquire) != count + 2)
            continue;
    }
    return clock_now() - start;
}

static _Noreturn void return_the_ball(_Atomic uint64_t *ball)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    placement_bind(1, 2, 1);
    for (uint64_t count = 1;; count += 2) {
        while (atomic_load_explicit(ball, memory_order_acquire) != count)
            continue;
        atomic_store_explicit(ball, count + 1, memory_order_release);
    }
}

static void measure_line(const struct settings *settings, struct result result)
{
    void *line = mmap(NULL, CACHE_LINE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t other = line == MAP_FAILED ? -1 : fork();
    if (other < 0)
        tool_fail(1, "cannot start a second process");
    if (other == 0)
        return_the_ball(line);
    placement_bind(0, 2, 1);
    uint64_t iterations = max_u64(settings_warm_up(settings, bounce, line) / SLICES, 1);
    uint32_t samples[SLICES]; /* their median is not spoilt by losing the core for a while */
    for (size_t slice = 0; slice < SLICES; slice++) {
        uint64_t took = bounce(line, iterations);
        samples[slice] = (uint32_t)(took / iterations);
        result.nanoseconds += took;
    }
    results_count(&result, 2 * iterations * SLICES, sizeof(uint64_t));
    result.samples_ns = samples;
    result.sample_count = SLICES;
    results_print(settings, &result, true);
    kill(other, SIGKILL);
    waitpid(other, NULL, 0);
}

static uint64_t copy_often(void *arg, uint64_t iterations)
{
    const struct copy *copy = arg;
    uint64_t start = clock_now();
    for (; iterations > 0; iterations--) {
        memcpy(copy->to, copy->from, copy->size);
        __asm__ volatile("" ::: "memory"); /* so that every copy is made */
    }
    return clock_now() - start;
}

int main(int argc, char **argv)
{
    struct settings settings;
    struct result result = {.provider = "hardware", .fabric = "none", .ranks = 2};
    settings_parse(&settings, argc, argv, usage);
    if (settings.test > TEST_STREAM)
        usage_exit(usage, false);
    if (settings.test == TEST_PINGPONG) {
        measure_line(&settings, result);
        return 0;
    }
    placement_bind(0, 2, 1);
    for (size_t index = 0; index < settings.size_count; index++) {
        size_t room = round_up(settings.sizes[index] + 1, CACHE_LINE);
        struct copy copy = {aligned_alloc(CACHE_LINE, room), aligned_alloc(CACHE_LINE, room),
                            settings.sizes[index]};
        if (!copy.from || !copy.to)
            tool_fail(1, "out of memory");
        memset(copy.from, 1, room);
        result.parcels = settings_warm_up(&settings, copy_often, &copy);
        result.nanoseconds = copy_often(&copy, result.parcels);
        results_count(&result, result.parcels, copy.size);
        results_print(&settings, &result, index == 0);
        free(copy.from);
        free(copy.to);
    }
    return 0;
}
