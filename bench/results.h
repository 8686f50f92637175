/* Prints results, as a table or as JSON Lines. */
#pragma once

#include "base/clock.h"
#include "settings.h"

struct result {
    const char *provider; /* as users name it */
    const char *fabric;   /* in libfabric's terms */
    size_t ranks;
    uint64_t size;
    uint64_t parcels, bytes, nanoseconds;
    uint64_t processor_ns; /* for the idle test */
    double one_way_ns;     /* the mean, where it does not follow from the rate */
    /* For a ping-pong: whole round trips, which results_print sorts. */
    uint32_t *samples_ns;
    size_t sample_count;
    /* Whatever else a test measures. The list ends at a NULL name. */
    struct {
        const char *name;
        double value;
    } extras[4];
};

enum { MAX_SAMPLES = 200000 };

static inline void results_count(struct result *result, uint64_t parcels, uint64_t size)
{
    result->size = size;
    result->parcels = parcels;
    result->bytes = parcels * size;
}

/* A sample: the time since *last, which becomes now. */
static inline uint32_t results_lap(uint64_t *last)
{
    uint64_t earlier = *last;
    *last = clock_now();
    return (uint32_t)min_u64(*last - earlier, UINT32_MAX);
}

void results_print(const struct settings *settings, const struct result *result, bool is_first);
