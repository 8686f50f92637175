/* The named counters. Each lane has a set of its own, and readers add them up. */
#pragma once

#include <stdint.h>

enum counter {
    PARCELS_SENT,
    PARCELS_HANDLED,
    PARCELS_NO_ACTION,
    PARCELS_KEPT,
    PACKETS_INJECTED,
    PACKETS_SENT,
    PACKETS_GATHERED,
    PACKETS_RECEIVED,
    PACKETS_DROPPED,
    READS,
    BYTES_INJECTED,
    BYTES_SENT,
    BYTES_GATHERED,
    BYTES_READ,
    BYTES_READ_MAPPED,
    BYTES_READ_CROSSED,
    BYTES_READ_SHARED,
    BYTES_READ_RELAYED,
    BYTES_RECEIVED,
    STALLS_BACKLOG,
    STALLS_CREDIT,
    STALLS_LINK,
    STALLS_MEMORY,
    RETRIES,
    BACKLOG_BYTES,
    HELD_BYTES,
    POOL_BYTES,
    POOL_USED_BYTES,
    POOL_MISSES,
    REGISTRATIONS,
    REGISTRATIONS_ON_DEMAND,
    PEERS_LOCAL,
    PEERS_FABRIC,
    PEERS_LOST,
    GUESTS,
    LATE_REPLIES,
    COMPLETIONS_TIMED,
    COMPLETION_NS,
    CMA_REFUSALS,
    READS_IN_FLIGHT_PEAK,
    VALIDITY_ROUND_TRIPS,
    BYTES_READ_STRIPED,
    RAILS_LOST,
    PACKETS_UNAUTHENTICATED,
    WRITES,
    BYTES_WRITTEN,
    BYTES_STAGED,
    COUNTER_COUNT
};

struct counters {
    uint64_t of[COUNTER_COUNT];
};

struct counter_name {
    const char *name, *meaning;
};

extern const struct counter_name counter_names[COUNTER_COUNT];
