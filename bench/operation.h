/* Times one-sided operations and allreduces in the same way for libparcel and for MPI. */
#pragma once

#include "pattern.h"
#include "results.h"

/* Many operations at a time go to random places in a window, which has room for at least this. */
#define LEAST_WINDOW MIB
enum { OPERATIONS_PER_FLUSH = 1024 };

struct operations {
    const struct settings *settings;
    /* One operation, and the wait until all are complete at their target. */
    void (*start)(size_t size, size_t offset);
    void (*flush)(void);
    /* Rank 0's value, on every rank. */
    uint64_t (*agree)(uint64_t value);
    bool takes_part;
    size_t size, depth;
    uint32_t *samples;
};

static inline size_t operations_window(const struct settings *settings)
{
    size_t size = LEAST_WINDOW;
    for (size_t index = 0; index < settings->size_count; index++)
        size = max_u64(size, round_up(settings->sizes[index], CACHE_LINE));
    return size;
}

static inline uint64_t operations_round(void *arg, uint64_t iterations)
{
    const struct operations *operations = arg;
    size_t size = operations->size;
    size_t stride = round_up(max_u64(size, 1), 8);
    uint64_t places = max_u64(LEAST_WINDOW / stride, 1);
    uint64_t start = clock_now();
    uint64_t last = start;
    for (uint64_t i = 0; i < iterations && operations->takes_part;) {
        for (uint64_t end = min_u64(i + operations->depth, iterations); i < end; i++)
            operations->start(size, operations->depth > 1 ? (pattern_mix(i, 0) >> 32) * places /
                                                                (UINT64_C(1) << 32) * stride
                                                          : 0);
        operations->flush();
        if (operations->samples)
            operations->samples[i - 1] =
                2 * (uint32_t)min_u64(results_lap(&last),
                                      INT32_MAX); /* samples are halved, as round trips */
    }
    return operations->agree(clock_now() - start);
}

/* The latency is that of one operation at a time, and the rate that of many. */
static inline void operations_measure(struct operations *operations, size_t size,
                                      struct result *result)
{
    static uint32_t samples[MAX_SAMPLES];
    const struct settings *settings = operations->settings;
    operations->size = size;
    operations->depth = 1;
    uint64_t iterations = settings_warm_up(settings, operations_round, operations);
    result->nanoseconds = operations_round(operations, iterations);
    result->one_way_ns = (double)result->nanoseconds / (double)iterations;
    result->samples_ns = operations->samples = samples;
    operations_round(operations, result->sample_count = min_u64(iterations, MAX_SAMPLES));
    operations->samples = NULL;
    operations->depth = min_u64(LEAST_WINDOW / max_u64(size, 1), OPERATIONS_PER_FLUSH);
    if (settings->test != TEST_ALLREDUCE && operations->depth > 1) {
        iterations = settings_warm_up(settings, operations_round, operations);
        result->nanoseconds = operations_round(operations, iterations);
    }
    results_count(result, iterations, size);
}
