/* The port simulator: the real progress and liveness code, on threads that run one at a time in an
 * order that follows from a seed, with a simulated clock. The linker sends the calls that block or
 * read the clock here. When every thread waits for ever, that is a lost wake-up. */
#pragma once

#include "base/clock.h"
#include "pattern.h"
#include "support/replay.h"

struct world {
    uint64_t seed, random, now;
    unsigned preemption; /* in thousandths, at each call that could be interrupted */
};

extern struct world world;

static inline uint64_t below(uint64_t bound)
{
    return pattern_below(&world.random, bound);
}

/* scheduler.c. The calling thread is the first. */
void world_open(uint64_t seed, unsigned preemption);
void world_sleep(uint64_t duration);
/* Threads and sockets belong to the process of the thread that made them. */
void process_enter(unsigned process);
unsigned process_current(void);
void process_stop_until(unsigned process, uint64_t time);

/* network.c. TCP becomes UNIX sockets, whose every step is immediate. */
void network_kill(unsigned process);
unsigned network_sockets_of(unsigned process);

/* Begins the definition of a call that the linker sends here. */
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define WRAP(type, name, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters
