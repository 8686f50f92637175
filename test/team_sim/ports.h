/* Simulated ports under the real collectives. Each rank is a thread, and one runs at a time, in an
 * order that follows from a seed. Sends are refused, ranks die, and the news of that comes late. */
#pragma once

#include "pattern.h"
#include "support/collectives.h"
#include "support/replay.h"

extern struct world {
    uint64_t seed, random;
    size_t ranks;
    uint64_t hosts[MOST_MEMBERS];
    unsigned refusal;     /* in thousandths */
    unsigned deaths_left; /* of which some happen */
    uint64_t bytes_between_hosts, refusals, deaths;
} world;

static inline uint64_t below(uint64_t bound)
{
    return pattern_below(&world.random, bound);
}

/* Runs `program` on every rank, and then closes the ports. */
void world_run(void (*program)(parcel_port *port));
bool world_has_died(parcel_peer rank);
