/* The state of one local link, which only this directory may include. */
#pragma once

#include "base/ids.h"
#include "local/request.h"
#include "local/segment.h"

#include <sys/types.h>

/* A packet that the engine has, or a spare. */
struct local_packet {
    struct link_packet packet;
    enum { PACKET_IN_BYTES, PACKET_IN_RING, PACKET_ON_HEAP, PACKET_GREETING } where;
    uint32_t place;          /* in the ring */
    struct inbound *inbound; /* of one in the ring, or of a greeting */
    struct list node;        /* among its inbound's packets in the ring, or the link's greetings */
    struct local_packet *next_spare;
    _Alignas(16) unsigned char bytes[CELL_BYTES];
};

/* A peer's segment, of which we are the consumer. */
struct inbound {
    struct segment *segment; /* NULL until its hello */
    uint32_t cells_taken, bounces_answered;
    uint32_t bytes_seen; /* the end of the last packet in the ring */
    uint32_t prefetched; /* of the packet whose last part has not come */
    uint32_t cells_at_last_look;
    bool was_empty;
    struct list in_polled; /* in the link's hot or cold ones, once it has an outbound */
    struct list in_ring;   /* packets that the engine has, the oldest first */
    bool is_hot;
    uint64_t bell_asked_at;
    struct bell_page *bell_page; /* the peer's */

    struct list in_link;       /* until it has an outbound */
    struct outbound *outbound; /* to the same peer, or NULL */
    int socket;                /* until its hello */
    struct local_name name;
    uint64_t token;
    struct local_packet greeting;

    pid_t pid;        /* 0 if its memory cannot be copied across */
    bool cma_works;   /* so the kernel allows it */
    bool shares_pids; /* its thread ids mean the same here */
    unsigned char *pool;
    uint64_t pool_address, pool_size;
    uint64_t pool_mapped; /* it grows with what is read */
};

/* Our segment for a peer, and our reads of its memory. A link's address is a pointer to one. */
struct outbound {
    struct segment *segment; /* NULL until the first packet */
    uint32_t cells_sent, cells_allowed, bytes_sent, bytes_allowed;
    uint32_t reserved_place; /* between a reserve and its commit */
    uint32_t ring_size;      /* how much of the segment's bytes it uses */
    unsigned large_pieces;
    uint64_t nanoseconds_per_kib; /* that writing a large packet takes */
    unsigned users;
    bool is_abandoned;
    struct local_name name;
    uint64_t token;
    unsigned char greeting[LINK_GREETING_SIZE];
    struct local *local;
    struct inbound *inbound; /* from the same peer, or NULL */
    struct list in_link;

    struct list in_reading; /* while a read waits for the peer */
    struct list bounced;    /* reads, in order */
    uint32_t bounces_asked, bounces_taken;
    struct bounce {
        struct link_op *op; /* NULL if it was given up */
        unsigned char *into;
        size_t size;
    } bounces[BOUNCES];
    struct shared_copy {
        struct link_op *op; /* NULL unless its read still waits for the helper */
        pid_t pid;
        uint32_t serial, count;
        uint64_t check_at;
        bool is_out; /* the segment's shared copy is the helper's until it says otherwise */
        bool is_forbidden;
    } shared_copy;
    struct pipeline {
        uint64_t
            costs[2]; /* nanoseconds for 64 KiB: by the kernel, and through the bounce buffers */
        uint64_t began_at, moved_at;
        unsigned reads;
    } pipeline;
    int extra_slices[2]; /* of a shared read beyond our half: by the kernel, and from a mapping */
};

enum ring_class { RING_MEDIUM, RING_WIDE, RING_CLASSES };

struct local {
    struct link link;
    struct list hot, finished, reading, greetings;
    struct local_packet *spare;
    struct outbound *last_told; /* that got the last small packet, or NULL */
    unsigned polls_until_look;
    uint64_t looked_at; /* roughly */

    struct list cold;    /* inbounds that are not polled, since their producers ring */
    struct list callers; /* inbounds that have no outbound yet */
    struct list outbounds;
    size_t hot_count, outbound_count, grown_rings[RING_CLASSES];
    uint64_t cooled_at;
    pid_t pid;
    int listener, bell, bell_file;
    struct bell_page *bell_page;
    bool is_short; /* of descriptors or memory, so the sockets are tried again after a nap */
    struct local_name name;
    struct ids mrs;
    struct local_request request;
};

static inline struct local *local_of(struct link *link)
{
    return container_of(link, struct local, link);
}

static inline struct outbound *outbound_at(uint64_t address)
{
    return (struct outbound *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from local_resolve
}

/* Some of a read's bytes: those from `from` up to `to`, as its segments are laid end to end. */
struct read_part {
    const struct link_rma *segments;
    size_t count, from, to;
};

/* What the link keeps in an operation. */
struct local_op {
    int status;
    struct read_part rest; /* that the peer has been, or will be, asked for */
    size_t awaited;        /* bytes of a bounced read */
    /* All of a read that the kernel could copy instead; or none. */
    const struct link_rma *segments;
    size_t segment_count;
};

static inline struct local_op *local_op_of(struct link_op *op)
{
    _Static_assert(sizeof(struct local_op) <= sizeof op->provider_context, "it must fit");
    return (struct local_op *)(void *)op->provider_context;
}

/* Has the next poll report the operation's end. */
static inline void local_finish(struct local *local, struct link_op *op, int status)
{
    local_op_of(op)->status = status;
    list_append(&local->finished, &op->in_link);
    local->link.is_disarmed = true;
}

static inline void local_await_peer(struct outbound *outbound)
{
    list_append_once(&outbound->local->reading, &outbound->in_reading);
    outbound->local->link.is_disarmed = true;
}

static inline void local_count(struct local *local, enum counter counter, size_t bytes)
{
    local->link.counters->of[counter] += bytes;
}

static inline struct cell *next_cell(const struct inbound *inbound)
{
    return &inbound->segment->cells[inbound->cells_taken % SEGMENT_CELLS];
}

/* The next packet's mark, or 0 if it has not come. */
static inline uint64_t next_mark(const struct inbound *inbound)
{
    uint64_t mark = atomic_load_explicit(&next_cell(inbound)->mark, memory_order_acquire);
    return (uint32_t)mark == inbound->cells_taken + 1 ? mark : 0;
}

static inline bool serving_is_wanted(const struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    return atomic_load_explicit(&segment->bounces_asked, memory_order_relaxed) !=
               inbound->bounces_answered ||
           (atomic_load_explicit(&segment->shared_copy_state, memory_order_relaxed) &
            SHARED_COPY_PHASE_MASK) == SHARED_COPY_OPEN;
}
