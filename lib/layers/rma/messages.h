/* What an origin and a target tell each other: rkeys, requests, and the page that they may share.
 *
 *   request   struct rma_request | an extent for each page | a small put's bytes
 *
 * A larger put's bytes are its chunks. All requests are calls, except small puts that have no
 * completion. A reply is empty, or has the bytes that were asked for. A refusal is an error reply.
 */
#pragma once

#include <parcel/rma.h>
#include <stdatomic.h>
#include <unistd.h>

/* Another version would take another name, and so be refused as having no such window. */
#define RMA_ACTION_NAME "parcel/rma/1"
#define RMA_FILE_LABEL "parcel-window"
#define RMA_ALL_ACCESS (PARCEL_RMA_READ | PARCEL_RMA_WRITE | PARCEL_RMA_ATOMIC)

enum { RMA_MOST_INLINE = 2048, RMA_MOST_PAGES = 1 << 24 };

struct rma_key {
    uint64_t id, secret, size, access;
    /* The rest is for a neighbour that maps it. */
    uint64_t pid;
    uint32_t file, serial; /* its segment's descriptor, and which of the port's segments that is */
    uint64_t owner;        /* a hash of the name of its port's local link */
    uint64_t offset;       /* in the segment */
};

_Static_assert(sizeof(struct rma_key) == sizeof(parcel_rkey), "it is what an rkey holds");

enum { RMA_NO_REPLY = 1 }; /* among a request's flags, with PARCEL_RMA_COUNT and _NOTIFY */

enum rma_kind {
    RMA_FETCH_ADD = PARCEL_FETCH_ADD,
    RMA_SWAP = PARCEL_SWAP,
    RMA_COMPARE_SWAP = PARCEL_COMPARE_SWAP,
    RMA_PUT,
    RMA_GET,
    RMA_FLUSH, /* answered with the first refusal of the puts that were not calls */
    RMA_WAKE,  /* a counter has been raised by a store */
};

struct rma_request {
    uint64_t id, secret;
    uint64_t remote; /* its number at the origin, under which a refusal is kept */
    uint16_t kind, flags;
    uint32_t extent_count;
    union {
        uint64_t counter, operand;
    };
    union {
        uint64_t tag, expected;
    };
};

struct rma_extent {
    uint64_t offset, size;
};

/* A segment begins with one of these for each of its pages. A window has that of its first. */
struct rma_header {
    struct rma_key key;
    _Alignas(64) atomic_bool is_open;
    atomic_uint writers;      /* origins that may have seen it open, and have yet to finish */
    atomic_uint busy_remotes; /* which may write without counting as that */
    atomic_uint waiters;
    _Atomic uint64_t awaited; /* the offset of their word, or RMA_ANY_WORD */
};

#define RMA_ANY_WORD UINT64_MAX

static inline size_t rma_page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static inline struct rma_header *rma_header_in(void *segment, uint64_t offset)
{
    return (struct rma_header *)segment + offset / rma_page_size();
}
