/* One local link. local.c opens and closes it, connections.c has its sockets, and rings.c moves its
 * packets. reads.c reads a peer's memory, and serving.c helps a peer to read ours. */
#pragma once

#include "base/ids.h"
#include "local/local.h"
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

/* connections.c */
int connections_listen(struct local *local, parcel_error *error);
int local_resolve(struct link *link, const void *name, size_t size, uint64_t *address);
void local_forget(struct link *link, uint64_t address);
/* Gives the outbound its segment. */
int connections_dial(struct local *local, struct outbound *outbound);
void connections_ring_slowly(const struct outbound *outbound);
/* Takes new contacts, doorbells and hang-ups, and stops polling the quiet. */
void connections_look(struct local *local);
void connections_drop(struct local *local, struct inbound *inbound);
void connections_close(struct local *local);

/* Call it after writing something that the consumer must see. */
static inline void connections_ring_if_wanted(const struct outbound *outbound)
{
    /* Either the consumer, which looks after setting the flag, sees our write, or we
     * see the flag. */
    atomic_thread_fence(memory_order_seq_cst);
    if (unlikely(atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed)))
        connections_ring_slowly(outbound);
}

/* The producer reads that line for every packet, so it is written only for a change. */
static inline void inbound_advise(const struct inbound *inbound)
{
    _Atomic uint32_t *advice = &inbound->segment->advice;
    if (atomic_load_explicit(advice, memory_order_relaxed) != inbound->selection.advice)
        atomic_store_explicit(advice, inbound->selection.advice, memory_order_relaxed);
}

/* rings.c */
int local_inject(struct link *link, uint64_t to, const void *data, size_t size);
int local_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
               struct link_op *op);
bool local_prefers_read(struct link *link, uint64_t to, size_t size);
int local_poll(struct link *link, struct link_event *events, int most);
void local_recycle(struct link *link, struct link_packet *packet);
bool local_arm(struct link *link);
/* Asks for the doorbell. False if there is something to take first. */
bool rings_ask_for_bell(struct inbound *inbound);
/* Has the next poll report the operation's end. */
void rings_finish(struct local *local, struct link_op *op, int status);

/* reads.c */
int local_read(struct link *link, uint64_t from, const struct link_piece *into, uint64_t address,
               uint64_t key, struct link_op *op);
bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word);
void local_abandon(struct link *link, uint64_t address);
/* Returns whether any got further. */
bool reads_advance(struct local *local);
/* Makes sure that no helper will write to a target from now on. */
void reads_revoke(struct outbound *outbound);

/* serving.c */
int local_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr);
void local_deregister(struct link *link, struct link_mr *mr);
void serving_answer(struct local *local, struct inbound *inbound);

static inline bool serving_is_wanted(const struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    return atomic_load_explicit(&segment->bounces_asked, memory_order_relaxed) !=
               inbound->bounces_answered ||
           (atomic_load_explicit(&segment->shared_copy_state, memory_order_relaxed) &
            SHARED_COPY_PHASE_MASK) == SHARED_COPY_OPEN;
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
