/* The state of one local link, which only this directory may include. */
#pragma once

#include "base/copy.h"
#include "base/ids.h"
#include "local/local.h"
#include "local/segment.h"

#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

/* A packet that the core has, or a spare. */
struct local_packet {
    struct link_packet packet;
    struct inbound *inbound; /* whose ring it is in, or NULL */
    struct local_packet *next_spare;
    _Alignas(16) unsigned char bytes[CELL_BYTES];
};

/* A peer's segment, of which we are the consumer. */
struct inbound {
    struct list in_polled;   /* in the link's hot or cold ones, once it has an outbound */
    struct segment *segment; /* NULL until its hello */
    const struct cell *cell; /* the next */
    struct link_connection *connection;
    uint32_t cells_taken, bounces_answered, bounces_failed;
    uint32_t bytes_seen; /* the end of the last packet in the ring */
    uint32_t lent;       /* packets in the ring that the core has */
    uint32_t cells_at_last_look;
    bool is_hot;
    uint64_t bell_asked_at;
    struct bell_page *bell_page; /* the peer's */
    struct list in_link;         /* until it has an outbound */
    int socket;                  /* until its hello */
    struct hello hello;
    pid_t pid;                         /* 0 if its memory cannot be copied across */
    bool has_crossed, has_needed_help; /* that has been seen to work, and to fail */
    unsigned char *pool;
    uint64_t pool_mapped; /* it grows with what is read */
};

/* Our segment for a peer, and our reads of its memory. A link's address is a pointer to one. */
struct outbound {
    struct segment *segment; /* NULL until the first packet */
    struct link_connection *connection;
    uint32_t cells_sent, cells_allowed, bytes_sent, bytes_allowed;
    uint32_t ring_size;      /* how much of the segment's bytes it uses */
    uint32_t reserved_place; /* between a reserve and its commit */
    uint32_t last_size;      /* of a packet, until the lines for the next have been asked for */
    uint32_t cells_before_handler; /* of the peer's last lone packet */
    bool answers_in_handler;
    struct local *local;
    struct inbound *inbound; /* from the same peer, or NULL */
    struct local_name name;
    uint64_t token;
    uint32_t our_slot, our_lane;
    bool is_abandoned, is_probing;
    uint32_t probed; /* the cells sent by then */
    struct list in_link;
    struct list in_waiting; /* while a read or a probe waits for the peer */
    struct list bounced;    /* reads, in order */
    uint32_t bounces_asked, bounces_taken;
    uint64_t bounce_answers;   /* as last seen */
    uint64_t unanswered_since; /* or 0, if one has just been answered */
    size_t bytes_bounced;      /* since it last had no read */
    struct bounce {
        struct link_op *op; /* NULL if it was given up */
        unsigned char *into;
        size_t size;
    } bounces[BOUNCES];
};

enum ring_class { RING_MEDIUM, RING_WIDE, RING_CLASSES };

struct local {
    struct link link;
    struct list hot; /* inbounds that are polled */
    struct local_packet *spare;
    int polls_until_clock; /* idle ones, or turns of a busy inbound */
    size_t polls_until_look, idle_polls;
    bool reads_go_first;
    /* Where the last packet's successor will be, if that was just too large for a cell. It is only
     * prefetched, and so may outlast its segment. */
    const unsigned char *expected;
    size_t expected_size;
    size_t bypasses_cache_from; /* a packet's size; or SIZE_MAX, for no packet and no read */
    bool has_reads;             /* in one of the next two */
    struct list finished, waiting;
    uint64_t looked_at;  /* roughly */
    struct list cold;    /* inbounds that are not polled, since their producers ring */
    struct list callers; /* inbounds that have no outbound yet */
    struct list outbounds;
    size_t hot_count, outbound_count, grown_rings[RING_CLASSES];
    uint64_t cooled_at;
    int listener, bell, bell_file;
    struct bell_page *bell_page;
    bool is_short;       /* of descriptors or memory, so the sockets are tried again after a nap */
    bool has_early_call; /* from a peer that the core does not know yet */
    struct local_name name;
    struct ids mrs;
    struct local_request request;
};

/* What the link keeps in a read. */
struct local_op {
    int status;
    bool is_shared; /* it is bounced for speed, and not for want of another way */
    const struct link_rma *segments;
    size_t asked, taken, size; /* bytes, as its segments are laid end to end */
};

/* connections.c */
int connections_listen(struct local *local, parcel_error *error);
void connections_close(struct local *local);
int local_resolve(struct link *link, const struct link_peer *peer, uint64_t *address);
void local_forget(struct link *link, uint64_t address);
/* Gives the outbound its segment. */
int connections_dial(struct local *local, struct outbound *outbound);
/* Takes new connections and doorbells, and stops polling the quiet. */
void connections_look(struct local *local);

/* bells.c. Each link has a "link" socket that it listens at, and a "bell". */
socklen_t local_socket_address(const char *kind, struct local_name name,
                               struct sockaddr_un *address);
void bells_ring(const struct outbound *outbound);
/* Takes the rings, and polls those who rang from now on. */
void bells_answer(struct local *local);
void bells_heat(struct local *local, struct inbound *inbound);
void bells_forget(struct local *local, struct inbound *inbound);
void bells_cool_the_quiet(struct local *local);
/* Has every producer ring. False if there is something to take first. */
bool bells_arm(struct local *local);

/* copying.c. Copies into memory that another core has read, and will read again. */
bool copying_should_bypass_cache(void);
void copy_to_share(unsigned char *to, const unsigned char *from, size_t size, bool bypasses_cache);

/* ring.c */
int local_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
void local_fill(struct link *link, unsigned char *at, const void *from, size_t size);
int local_commit(struct link *link, uint64_t to, size_t size);
void local_probe(struct link *link, uint64_t to);
int local_poll(struct link *link, struct link_event *event, int most);
void local_recycle(struct link *link, struct link_packet *packet);
bool ring_has_work(const struct inbound *inbound);
/* Lets another ring grow in place of this one, which is going. */
void ring_end(const struct outbound *outbound);

/* reads.c */
int local_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op);
bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word);
/* Moves on the reads and probes that wait for peers. Returns whether it has made an event. */
bool local_advance_reads(struct local *local, struct link_event *event);
void local_abandon_reads(struct outbound *outbound);

/* serving.c */
int local_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr,
                   parcel_error *error);
void local_deregister(struct link *link, struct link_mr *mr);
void serving_answer(struct local *local, struct inbound *inbound);

static inline struct local *local_of(struct link *link)
{
    return container_of(link, struct local, link);
}

static inline struct outbound *outbound_at(uint64_t address)
{
    return (struct outbound *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from local_resolve
}

static inline void local_await_peer(struct outbound *outbound)
{
    list_append_once(&outbound->local->waiting, &outbound->in_waiting);
    outbound->local->has_reads = outbound->local->link.is_disarmed = true;
}

/* Call it after writing something that the consumer must see. A fence here would cost as much as
 * the packet, so the consumer makes up for it: see TIME_FOR_A_STORE. */
static inline void bells_ring_if_wanted(const struct outbound *outbound)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (unlikely(atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed)))
        bells_ring(outbound);
}
