/* What two links share for one direction: a file in memory, which the producer makes on first
 * contact and passes over a UNIX socket.
 *
 * Each packet has a cell. A small one is in its cell, so that it costs one cache miss. Any other is
 * in `bytes`, where the core writes and reads it in place. Each line here has one usual writer. */
#pragma once

#include "base/util.h"
#include "link.h"

#define LOCAL_MAX_PACKET (64 * KIB + 512)
#define SEGMENT_BYTES (2 * MIB) /* of which most producers use only the start */
#define BOUNCE_SIZE (64 * KIB)
#define LONG_BOUNCE_SIZE (128 * KIB)
/* No id has it. */
#define FILLED_KEY_BIT (UINT64_C(1) << 31)
/* The place of a packet that is in `overflow`. */
#define OVERFLOW_PLACE 1U

enum { SEGMENT_CELLS = 128, FIRST_LINE_BYTES = 56, CELL_BYTES = 120, BOUNCES = 8 };

struct local_name {
    uint64_t socket; /* anyone on the host can list this, */
    uint64_t secret; /* but this is only in the port's address record */
};

/* A link's own page, which all its producers map, so that only the first of them need ring. */
struct bell_page {
    _Atomic uint64_t answers; /* how often the link has emptied its bell, + 1 */
    _Atomic uint64_t rung_at; /* `answers` as it was before the last ring */
};

/* The one message on the socket. These files come with it, though there may be no pool. */
enum { HELLO_SEGMENT, HELLO_BELL_PAGE, HELLO_POOL, HELLO_FILES };

struct hello {
    struct local_name from;
    uint64_t your_secret, token;
    uint64_t pool_address, pool_size;
    uint32_t slot, lane; /* the producer's place in the consumer's directory */
};

/* A pair of lines, which processors fetch together. One of size 0 is a probe. */
struct cell {
    /* Written last: the packet's size << 32 | the cells sent so far. */
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t mark;
    union {
        unsigned char bytes[CELL_BYTES];
        _Atomic uint32_t place; /* of the packet in `bytes`, as a running total */
    };
};
_Static_assert(sizeof(struct cell) == 2 * CACHE_LINE, "a small packet must cost one miss");

/* A range of the consumer's memory, which the producer wants. */
struct copy_request {
    uint64_t address, key, size;
};

struct segment {
    /* Set by a consumer that has stopped looking; cleared by the producer as it rings. */
    _Alignas(2 * CACHE_LINE) atomic_uint wants_bell;
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t cells_taken;
    _Atomic uint32_t bytes_taken;

    /* The producer's reads of the consumer's memory, which the consumer copies into `bounces`. */
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t bounces_asked;
    atomic_uint reads_unaided; /* it could have done without the last of those */
    struct copy_request bounce_requests[BOUNCES];
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t
        bounce_answers; /* a bit for each slot that failed << 32 | the count */

    _Alignas(2 * CACHE_LINE) struct cell cells[SEGMENT_CELLS];
    unsigned char bytes[SEGMENT_BYTES];
    /* For one packet at a time, while a slow handler holds `bytes` up. It is copied out. */
    unsigned char overflow[LOCAL_MAX_PACKET];
    unsigned char bounces[BOUNCES][BOUNCE_SIZE];
    unsigned char long_bounces[BOUNCES][LONG_BOUNCE_SIZE]; /* gaps would slow the others down */
};

static inline unsigned char *segment_at(struct segment *segment, uint32_t place)
{
    return segment->bytes + place % SEGMENT_BYTES;
}

static inline unsigned char *segment_bounce(struct segment *segment, uint32_t slot, size_t size)
{
    return size <= BOUNCE_SIZE ? segment->bounces[slot] : segment->long_bounces[slot];
}

static inline uint32_t segment_after(uint32_t place, size_t size)
{
    return place + (uint32_t)round_up(size, CACHE_LINE);
}
