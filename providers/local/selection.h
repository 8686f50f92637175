/* Whether a middling piece is better copied through the ring, or read where it lies. That depends
 * on whether the two cores share a cache, which the scheduler can change. So the consumer times
 * both ways, and the producer takes its advice. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

#define SMALLEST_MIDDLING (4 * KIB)
#define LARGEST_MIDDLING (64 * KIB)
enum { SIZE_CLASSES = 5 }; /* each is twice the last */

/* The consumer's. Costs are in nanoseconds for a kibibyte, and 0 until known. */
struct selection {
    uint32_t copy_cost, read_costs[SIZE_CLASSES];
    uint32_t advice; /* a bit for each class that is better read */
};

static inline bool is_middling(size_t size)
{
    return size >= SMALLEST_MIDDLING && size <= LARGEST_MIDDLING;
}

/* `nanoseconds` is for both copies, into the ring and out of it. */
void selection_sample_copy(struct selection *selection, size_t size, uint64_t nanoseconds);
void selection_sample_read(struct selection *selection, size_t size, uint64_t nanoseconds);
bool selection_advise_read(uint32_t advice, size_t size);

/* For the producer, which counts its middling pieces in *turn. */
bool selection_choose_read(uint32_t advice, size_t size, uint32_t *turn);
