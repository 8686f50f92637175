/* The state of one local link, which only this directory may include. */
#pragma once

#include "base/ids.h"
#include "local/request.h"
#include "local/segment.h"
#include "local/selection.h"

#include <sys/socket.h>
#include <sys/un.h>

/* A peer's segment, of which we are the consumer. It lasts until the peer hangs up. */
struct inbound {
    struct segment *segment; /* NULL until its hello */
    uint32_t cells_taken, bounces_answered;
    struct local_buffer *filling; /* with a packet whose last part has not come */
    struct selection selection;
    uint32_t cells_at_last_look;
    struct list in_hot; /* while it is polled; otherwise its producer rings */
    struct list in_link;
    int socket;
    bool was_empty, has_hung_up;
    struct local_name name;
    pid_t pid;        /* 0 if its memory cannot be copied across */
    bool cma_works;   /* so the kernel allows it */
    bool shares_pids; /* its thread ids mean the same here */
    const unsigned char *pool;
    uint64_t pool_address, pool_size;
};

/* Our segment for a peer, and our reads of its memory. A link's address is a pointer to one. */
struct outbound {
    struct segment *segment; /* NULL until the first packet */
    uint32_t cells_sent, cells_allowed, bytes_sent, bytes_allowed;
    uint32_t reserved_place; /* between a reserve and its commit */
    uint32_t middling_pieces, middling_parts, middling_reads;
    bool is_wide;
    int socket;
    unsigned users;
    uint64_t short_since; /* of what it takes to make the segment */
    struct local_name name;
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
        void *into;
        struct copy_request request;
        pid_t pid;
        uint32_t serial;
        uint64_t check_at;
        bool is_out; /* the segment's shared copy is the helper's until it says otherwise */
        bool is_forbidden;
    } shared_copy;
    int extra_mapped_slices, extra_cma_slices; /* of a shared read, beyond our half */
};

struct local_buffer {
    struct link_packet packet;
    struct local_buffer *next_spare, *next;
    _Alignas(CACHE_LINE) unsigned char bytes[LOCAL_MAX_PACKET];
};

struct local {
    struct link link;
    struct list hot, finished, reading;
    struct local_buffer *spare;
    struct outbound *last_told; /* that got the last small packet, or NULL */
    unsigned polls_until_look;
    uint64_t looked_at; /* roughly */

    struct local_buffer *buffers;
    size_t buffer_count;
    struct list inbounds, outbounds;
    size_t hot_count, inbound_count, wide_count;
    uint64_t cooled_at;
    pid_t pid;
    int listener;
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

/* What the link keeps in an operation. */
struct local_op {
    int status;
    unsigned char *into;
    struct copy_request unasked; /* of a bounced read */
    size_t awaited;              /* bytes */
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

static inline void local_give_buffer(struct local *local, struct local_buffer *buffer)
{
    buffer->next_spare = local->spare;
    local->spare = buffer;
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

/* The producer reads that line for every packet, so it is written only for a change. */
static inline void inbound_advise(const struct inbound *inbound)
{
    _Atomic uint32_t *advice = &inbound->segment->advice;
    if (atomic_load_explicit(advice, memory_order_relaxed) != inbound->selection.advice)
        atomic_store_explicit(advice, inbound->selection.advice, memory_order_relaxed);
}

static inline bool serving_is_wanted(const struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    return atomic_load_explicit(&segment->bounces_asked, memory_order_relaxed) !=
               inbound->bounces_answered ||
           (atomic_load_explicit(&segment->shared_copy_state, memory_order_relaxed) &
            SHARED_COPY_PHASE_MASK) == SHARED_COPY_OPEN;
}
