/* What two links share for one direction: a file in memory, made by the producer on first contact
 * and passed over a UNIX socket. The socket then serves as the consumer's doorbell.
 *
 * Each packet takes one cell. A small one is in the cell, so that it costs one cache line, and any
 * other is next in `bytes`. Each cache line here has one usual writer. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <sys/uio.h>

#define LOCAL_MAX_PACKET (32 * KIB)
#define SEGMENT_BYTES (256 * KIB)
#define RELAY_SIZE (32 * KIB)
enum { SEGMENT_CELLS = 512, CELL_BYTES = 56, RELAYS = 4 };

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

struct cell {
    _Alignas(CACHE_LINE) unsigned char bytes[CELL_BYTES];
    _Atomic uint64_t mark; /* written last: the size << 32 | how many cells have now been sent */
};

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

    _Alignas(2 * CACHE_LINE) _Atomic uint32_t cells_taken;
    _Atomic uint32_t bytes_taken;

    /* The producer's reads of the consumer's memory, where they need the consumer's help. */
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t relays_asked;
    _Atomic uint64_t offer_state; /* to write half of a read straight to its target */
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

/* Where a packet goes in `bytes`, as a running total. It never wraps around the end. */
static inline uint32_t segment_place(uint32_t total, size_t size)
{
    uint32_t left = (uint32_t)(SEGMENT_BYTES - total % SEGMENT_BYTES);
    return size <= left ? total : total + left;
}

static inline uint32_t segment_after(uint32_t place, size_t size)
{
    return place + (uint32_t)round_up(size, CACHE_LINE);
}
