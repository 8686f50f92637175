/* A link: a way to move packets and read remote memory.
 *
 * The core needs each connection's packets once and in order, and takes a send or read that ends in
 * an error for the end of its peer. A link that may lose, repeat or reorder packets, or fail for a
 * moment, has the same methods, and goes under providers/packets, which mends that.
 *
 * Each lane has links of its own, and calls them only under its lock. Calls return 0, PARCEL_EAGAIN
 * (nothing was done: poll, then try again), or another code with the reason in `trouble`: ESYSTEM
 * or ENOMEM for a shortage in this process. A call that takes a link_op may also return LINK_DONE.
 */
#pragma once

#include "base/counters.h"
#include "base/list.h"

#include <parcel/parcel.h>
#include <stdatomic.h>
#include <sys/uio.h>

enum { LINK_MAX_NAME = 448, LINK_MAX_PIECES = 3, LINK_MAX_SEGMENTS = 64 };
/* The bytes that a link may overwrite in front of a packet that the core gives to `send`. */
enum { LINK_HEADROOM = 16 };
/* The operation succeeded within the call, and no event will follow. */
enum { LINK_DONE = 1 };

/* What a link can do, and the thresholds that suit it. */
struct link_traits {
    size_t inject_size;     /* the largest packet that can be written in place */
    size_t packet_size;     /* the largest packet, either way, with its headroom */
    size_t batch_size;      /* how full a packet of many parcels should get */
    size_t largest_batched; /* record; 0 is half a batch */
    size_t packet_cost; /* provider memory that a packet in flight can hold, whatever its size */
    size_t gather_size; /* the smallest piece worth sending from where it lies; SIZE_MAX for none */
    size_t small_chunk; /* the largest chunk that is cheaper to copy than to read */
    size_t read_size;   /* the largest read; with one word more if it `reads_in_order` */
    size_t first_read_size;  /* the largest until the network has shown its speed; or 0 */
    size_t read_segments;    /* the most that one read may have; 0 means 1 */
    size_t shortest_segment; /* many shorter ones cost more than a copy at each end; or 0 */
    size_t read_window;      /* the bytes of one stream's reads in flight, or copied in one pass */
    size_t read_ahead;       /* how much to read for parcels that wait their turn; at least 1 */
    size_t transmits; /* how many sends and reads it holds for all peers together; 0 is any */
    uint64_t filled_key_bit; /* set in the key of bytes that `fill` has copied for a read */
    bool needs_local_mr;     /* for what it sends from and reads into */
    /* They count against RLIMIT_MEMLOCK, and are so slow that they are made with no lane's lock. */
    bool mrs_lock_pages;
    bool mrs_are_writable; /* by any peer with the key, even after they are closed */

    /* When both ends connect at once, it can replace the connection with packets in it. */
    bool loses_first_packets;
    bool has_costly_packets; /* so that one with only an ack is worth avoiding */
    bool can_wedge;          /* a peer's death can leave a call into it spinning for ever */
    bool reads_in_order;     /* a peer's bytes are taken in the order of reads and segments */
    /* A peer's read that has begun outlasts its region. It has left once a later send has. */
    bool finishes_begun_reads;
    bool abandon_stops_reads; /* no byte that a peer has read is from after that call */
    bool has_one_sided;
    bool nic_serves_peers; /* their reads and writes need no poll at this end */
    /* A put has ended once the peer's NIC has it. A later get shows that its memory has too. */
    bool puts_end_early;
};

enum link_access {
    LINK_SOURCE = 1 << 0,    /* sent or put from */
    LINK_TARGET = 1 << 1,    /* read into */
    LINK_FOR_RANKS = 1 << 2, /* any rank may read it */
    LINK_FOR_GUEST = 1 << 3, /* one guest may, and no other is told its key */
    LINK_FOR_PUTS = 1 << 4,  /* ranks that are told its key may write it */
    LINK_FOR_PEERS = LINK_FOR_RANKS | LINK_FOR_GUEST,
};

struct link_mr {
    void *handle;
    void *descriptor;
    uint64_t key;
    uintptr_t origin; /* subtract it from a pointer to get the address that peers read */
    uint64_t guest;   /* its address, which the caller sets for LINK_FOR_GUEST */
};

struct link_piece {
    void *data;
    size_t size;
    void *descriptor; /* from a registration, if the link needs local ones */
};

/* One segment of an access to a peer's registered memory. */
struct link_rma {
    struct link_piece local; /* for a read, the payload's destination */
    uint64_t address, key;
};

static inline size_t link_size_of_segments(const struct link_rma *segments, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += segments[i].local.size;
    return size;
}

/* What the core and its link both know of one lane of a peer. The counts wrap around. */
struct link_connection {
    uint64_t address;         /* from `resolve` */
    uint32_t sent, delivered; /* packets. The link need learn the second only from a probe */
    uint32_t answers;         /* to probes */
    bool reads_unaided;       /* the peer, as far as is known, can read with no poll at this end */
    size_t send_window, receive_window; /* the most credit that the core could have, and give */
    /* For the core's use. */
    struct route *route; /* NULL until it is wanted */
    bool is_resolved;    /* until then the peer is being looked up, and nothing leaves */
    uint32_t epoch;      /* of the keys for puts and gets that the peer is given */
};

enum link_op_kind { LINK_SEND_OR_READ, LINK_GET, LINK_PUT };

/* A send or read in flight. It is the link's from a successful post to its event. */
struct link_op {
    void *provider_context[8];
    union { /* for the link's use */
        struct list in_link;
        struct {
            struct iovec iov[LINK_MAX_PIECES];
            void *descriptors[LINK_MAX_PIECES];
        };
        uint64_t address;
    };
    struct link_resend { /* for providers/packets */
        struct link_piece pieces[LINK_MAX_PIECES];
        const struct link_rma *segments; /* NULL for a send */
        struct packets_peer *peer;
        uint32_t sequence, count;
    } resend;
    unsigned retries; /* which take a read out of its order */
    uint8_t kind;
    uint32_t epoch; /* of a put's or get's key */
};

/* A received packet, aligned to 16. It is the caller's from its event until recycled. */
struct link_packet {
    unsigned char *data;
    size_t size;
    struct link_connection *from;
    unsigned rail; /* for a link that has several */
    /* The rest is for whoever has it. */
    struct list node;
    struct link *lender; /* NULL for a copy */
    uint32_t sequence, charge, record_count, holds;
    bool is_copy_of_early, is_alone;
};

static inline struct link_packet *packet_at(struct list *node)
{
    return container_of(node, struct link_packet, node);
}

/* A packet, the end of an operation, or with neither only a sign that the link is at work.
 * A failure is the last event of its poll. */
struct link_event {
    struct link_packet *packet;
    struct link_op *op;
    int status;
    bool is_alone; /* another poll now would most likely find nothing */
};

/* The far end of a link. */
struct link_peer {
    const void *name;
    size_t name_size;
    uint64_t token;          /* the same at both ends, and new for a guest that comes back */
    uint32_t slot, our_slot; /* its place in this port's directory, and this port's in its */
    unsigned lane, our_lane;
    bool is_guest;
    struct link_connection *connection;
    /* From providers/packets. A link that dials has the far link pass this up as a packet, and the
     * call stands only if the dialler is resolved before that packet is recycled. */
    unsigned char greeting[LINK_HEADROOM];
};

struct link;

struct link_methods {
    /* Makes an address for a peer. It dials nobody. */
    int (*resolve)(struct link *link, const struct link_peer *peer, uint64_t *address);
    /* Undoes the resolve, once nothing is in flight to the address. May be NULL. */
    void (*forget)(struct link *link, uint64_t address);
    /* The peer there has ended. The link stops serving its reads, and fails the operations that it
     * can take back. May be NULL, where the NIC ends those by itself. */
    void (*abandon)(struct link *link, uint64_t address);
    /* The peer there is polling, and yet a read from it does not end. The link gives up any path to
     * it that has been stuck for `patience`, and that it can do without. May be NULL. */
    void (*fail_over)(struct link *link, uint64_t address, uint64_t patience);
    /* Room for a packet of up to inject_size, aligned to 8, to be written in place. Only `fill` may
     * come before `commit`, which sends the packet. There is no event even if that is lost. */
    int (*reserve)(struct link *link, uint64_t to, size_t size, unsigned char **packet);
    /* Copies a large piece to `at`, in the way that reaches the far end fastest. It needs no lock,
     * and may be NULL. */
    void (*fill)(struct link *link, unsigned char *at, const void *from, size_t size);
    int (*commit)(struct link *link, uint64_t to, size_t size);
    /* May be NULL, for a link that can inject any packet. */
    int (*send)(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                struct link_op *op);
    /* Has the connection's `delivered` and `answers` move on, once the peer polls. */
    void (*probe)(struct link *link, uint64_t to);
    /* Sends the packets of its own that it `owes`. May be NULL, for a link that never does. */
    void (*push)(struct link *link);
    /* The segments stay as they are for as long as the link has `op`. */
    int (*read)(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
                struct link_op *op);
    /* These two are for a link that `has_one_sided`. The first is a put or a get, as `op` says, and
     * is otherwise like `read`. It takes a connection of its own, so its failure harms no packet.
     */
    int (*one_sided)(struct link *link, uint64_t to, const struct link_rma *segments, size_t count,
                     struct link_op *op);
    /* Stops the peer's puts and gets at once, and from now on takes only those of a new epoch. */
    void (*begin_epoch)(struct link *link, uint64_t address, uint32_t epoch);
    /* Reads a word there and then, or returns false if that needs a `read`. May be NULL. */
    bool (*peek)(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word);
    /* Returns the number of events, which is never negative. The core takes one at a time, since
     * another thread may poll while it runs a handler. */
    int (*poll)(struct link *link, struct link_event *events, int most);
    void (*recycle)(struct link *link, struct link_packet *packet);
    /* A registration stays where it is until deregistered. Both are NULL for a link that reads by
     * address. Any thread may call them at any time, if `mrs_lock_pages`. */
    int (*register_memory)(struct link *link, void *base, size_t size, unsigned access,
                           struct link_mr *mr, parcel_error *error);
    void (*deregister_memory)(struct link *link, struct link_mr *mr);
    /* Prepares for sleep, or returns false if the link must be polled first. */
    bool (*arm)(struct link *link);
    /* Frees the link with its registrations and packets. Operations in flight end with no event. */
    void (*close)(struct link *link);
};

struct link {
    const struct link_methods *methods;
    struct link_traits traits;
    int descriptor;  /* readable when an armed link has work, or -1 */
    bool needs_naps; /* nothing tells a sleeper of a packet, so it must wake up and look */
    bool owes;
    atomic_bool has_woken_a_peer; /* and had no packet since; readable with no lock */
    bool is_disarmed; /* since `arm`, it has got work that its descriptor will not show */
    /* Has the core resolve a lane of a peer that has made contact. Fails with EAGAIN if it should
     * be asked again later, and with EINVAL for a stranger. */
    int (*greet)(struct link *link, uint32_t slot, unsigned lane, uint64_t token);
    struct lane *lane;
    struct counters *counters; /* these two are that lane's */
    struct cache *cache;
    unsigned char name[LINK_MAX_NAME];
    size_t name_size;
    parcel_error trouble;
};
