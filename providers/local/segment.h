/* What two links share for one direction: a file in memory, made by the producer on first contact
 * and passed over a UNIX socket. The socket then serves as the consumer's doorbell.
 *
 * A small packet is in its cell, so that it costs one cache miss. Any other is in `bytes`, in parts
 * with a cell each, so that the two ends copy at once. Each cache line here has
 * one usual writer. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <sys/uio.h>

#define LOCAL_MAX_PACKET (64 * KIB + 512)
#define PART_SIZE (8 * KIB + 256)
/* Bytes cross two to four times as fast once they have left both cores' own caches before their
 * place is used again. That takes memory, so most producers use only the narrow start. */
#define SEGMENT_BYTES (2 * MIB)
#define NARROW_BYTES (256 * KIB)
#define RELAY_SIZE (32 * KIB)
enum { SEGMENT_CELLS = 256, FIRST_LINE_BYTES = 56, CELL_BYTES = 120, RELAYS = 4 };

struct local_name {
    uint64_t socket; /* anyone on the host can list this, */
    uint64_t secret; /* but this is only in the port's card */
};

/* The first message on the socket. The segment's file comes with it, and then any pool's. */
struct hello {
    struct local_name from;
    uint64_t your_secret;
    uint64_t pool_address, pool_size;
    int64_t pid; /* as it sees itself */
};

/* A pair of lines, which processors fetch together. */
struct cell {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t
        mark; /* written last: the packet's size << 32 | the cells sent so far */
    union {
        unsigned char bytes[CELL_BYTES];
        struct part {
            uint32_t place; /* in `bytes`, as a running total */
            uint32_t size;
            uint32_t nanoseconds; /* that it took to write, or 0 if that was not timed */
        } part;
    };
};

_Static_assert(sizeof(struct cell) == 2 * CACHE_LINE, "a small packet must cost one miss");

/* A range of the consumer's memory, which the producer wants. */
struct wish {
    uint64_t address, key, size;
};

/* An offer's state is the helping thread's id << 32 | a serial number << 3 | one of these. */
enum offer_phase { OFFER_NONE, OFFER_OPEN, OFFER_TAKEN, OFFER_DONE, OFFER_FAILED, OFFER_FORBIDDEN };
enum { OFFER_PHASE_MASK = 7 };

struct segment {
    /* Set by a consumer that has stopped looking; cleared by the producer as it rings. */
    _Alignas(2 * CACHE_LINE) atomic_uint wants_bell;
    _Atomic uint32_t advice; /* see ways.h */

    _Alignas(2 * CACHE_LINE) _Atomic uint32_t cells_taken;
    _Atomic uint32_t bytes_taken;

    /* The producer's reads of the consumer's memory, where they need the consumer's help. */
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t relays_asked;
    _Atomic uint64_t offer_state; /* to write part of a read straight to its target */
    struct wish offer;
    uint64_t offered_at;       /* roughly */
    struct iovec offer_target; /* the kernel reads it from here, so emptying it revokes the offer */
    _Alignas(2 * CACHE_LINE) struct wish relay_wishes[RELAYS];
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t relays_answered;
    uint8_t relay_succeeded[RELAYS];

    _Alignas(2 * CACHE_LINE) struct cell cells[SEGMENT_CELLS];
    unsigned char bytes[SEGMENT_BYTES];
    unsigned char relays[RELAYS][RELAY_SIZE];
};

static inline uint32_t segment_after(uint32_t place, size_t size)
{
    return place + (uint32_t)round_up(size, CACHE_LINE);
}
