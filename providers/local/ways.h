/* Whether a middling piece is better copied through the ring, or read where it lies. That depends
 * on whether the two cores share a cache, which the scheduler can change. So the consumer times
 * both ways, and the producer takes its advice. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

#define SMALLEST_MIDDLING (4 * KIB)
#define LARGEST_MIDDLING (64 * KIB)
enum { WAY_CLASSES = 5 }; /* each is twice the last */

/* The consumer's. Costs are in nanoseconds for a kibibyte, and 0 until known. */
struct ways {
    uint32_t copy_cost, read_costs[WAY_CLASSES];
    uint32_t advice; /* a bit for each class that is better read */
};

static inline bool is_middling(size_t size)
{
    return size >= SMALLEST_MIDDLING && size <= LARGEST_MIDDLING;
}

/* `nanoseconds` is for both copies, into the ring and out of it. */
void ways_note_copy(struct ways *ways, size_t size, uint64_t nanoseconds);
void ways_note_read(struct ways *ways, size_t size, uint64_t nanoseconds);
bool ways_advise_read(uint32_t advice, size_t size);

/* For the producer, which counts its middling pieces in *turn. */
bool ways_choose_read(uint32_t advice, size_t size, uint32_t *turn);
