/* The state of a numbering link. sending.c and receiving.c are its two directions, and link.c has
 * its peers and what it only passes on. */
#pragma once

#include "base/hash_table.h"
#include "base/util.h"
#include "packets/packets.h"

/* No more than this many packets of a connection are ever unacknowledged. */
enum { PACKETS_MOST_IN_FLIGHT = 1024, PACKETS_EVENTS_PER_POLL = 32 };

/* One lane of a peer. The link's address for it is a pointer to this. */
struct packets_peer {
    struct packets *link;
    struct link_connection *connection; /* NULL once it is forgotten */
    uint64_t address;                   /* on the link beneath */
    struct packet_header header;        /* the fields that never change */
    struct hash_node by_slot;
    uint32_t received, unclaimed; /* the second are in `ready`, and so are not yet owned up to */
    uint32_t overtaken;  /* packets that a probe has passed. It is answered again when they come */
    uint32_t probed;     /* the packets that had been sent by the last probe */
    unsigned owed_flags; /* for the next header */
    struct list in_owing;
    bool is_in_doubt; /* packets could be lost until a probe has been answered */
    bool is_abandoned;
    struct list early; /* ahead of a gap, by their numbers */
    size_t early_bytes;
    struct bare_send *bare; /* made if a header alone is too large to inject */
};

struct bare_send {
    struct link_op op;
    struct packet_header header;
    struct link_mr mr;
    struct list in_link;
    bool is_posted;
};

struct packets {
    struct link link;
    struct link *inner;
    struct hash_table peers; /* by slot and lane */
    struct list owing;       /* peers that are owed a header */
    struct list failed;      /* operations to be posted again */
    struct list bare_sends;
    struct list ready;   /* packets that were early, and whose turn has come */
    struct list put_off; /* packets that wait for memory, or for their sender to be known */
    unsigned char *reserved;
    struct link_event *next_event, *last_event; /* of the link beneath, and not yet taken */
    struct link_event events[PACKETS_EVENTS_PER_POLL];
};

/* sending.c */
int packets_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
int packets_commit(struct link *link, uint64_t to, size_t size);
int packets_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                 struct link_op *op);
int packets_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
                 struct link_op *op);
void packets_probe(struct link *link, uint64_t to);
void packets_push(struct link *link);
void packets_owe(struct packets *self, struct packets_peer *peer, unsigned flags);
/* These two return what the core should hear of an operation: its end, or only a sign of work. */
struct link_event packets_end_op(struct packets *self, struct link_event ended);
struct link_event packets_post_again(struct packets *self);

/* receiving.c */
int packets_poll(struct link *link, struct link_event *event, int most);
void packets_recycle(struct link *link, struct link_packet *packet);
/* Drops the packets of a list that are from `connection`, or with NULL all of them. */
void packets_drop_from(struct packets *self, struct list *packets,
                       const struct link_connection *connection);

/* link.c. Frees a peer that is forgotten, unless the link beneath still has a send to it. */
void packets_free_if_unused(struct packets *self, struct packets_peer *peer);

static inline struct packets *packets_of(struct link *link)
{
    return container_of(link, struct packets, link);
}

static inline struct packets_peer *packets_peer_at(uint64_t address)
{
    return (struct packets_peer *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from resolve
}

static inline uint64_t packets_key(uint64_t slot, uint64_t lane)
{
    return slot << 8 | lane;
}

/* Passes on what a call has left in the link beneath, and returns its status. */
static inline int packets_after(struct packets *self, int status)
{
    self->link.is_disarmed |= self->inner->is_disarmed;
    if (unlikely(status < 0 && status != PARCEL_EAGAIN))
        self->link.trouble = self->inner->trouble;
    return status;
}
