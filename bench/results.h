/* Prints results, as a table or as JSON Lines. */
#pragma once

#include "settings.h"

struct result {
    const char *provider; /* as users name it */
    const char *fabric;   /* in libfabric's terms */
    size_t ranks;
    uint64_t size;
    uint64_t parcels, bytes, nanoseconds;
    uint64_t processor_ns; /* for the idle test */
    /* For a ping-pong: whole round trips, which results_print sorts. */
    double one_way_ns; /* the mean, where it does not follow from the rate */
    uint32_t *samples_ns;
    size_t sample_count;
};

enum { MAX_SAMPLES = 200000 };

static inline void results_count(struct result *result, uint64_t parcels, uint64_t size)
{
    result->size = size;
    result->parcels = parcels;
    result->bytes = parcels * size;
}

void results_print(const struct settings *settings, const struct result *result, bool is_first);
