/* Deadlines, earliest first: a binary heap. All zeroes is an empty one. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>
#include <stddef.h>

struct timer {
    uint64_t due;
    size_t place; /* in the heap, from 1; 0 while it is not set */
};

struct timers {
    struct timer **heap;
    size_t count, capacity;
};

/* Makes sure that `count` timers in all can be set. */
bool timers_reserve(struct timers *timers, size_t count);
void timers_set(struct timers *timers, struct timer *timer, uint64_t due);
/* Harmless for a timer that is not set. */
void timers_clear(struct timers *timers, struct timer *timer);
void timers_destroy(struct timers *timers);

static inline uint64_t timers_next_due(const struct timers *timers)
{
    return timers->count > 0 ? timers->heap[1]->due : NEVER;
}

/* There must be one. */
static inline struct timer *timers_first(const struct timers *timers)
{
    return timers->heap[1];
}
