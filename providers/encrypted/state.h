/* What the files of an encrypting link share. link.c opens and polls it. */
#pragma once

#include "base/hash_table.h"
#include "base/random.h"
#include "encrypted/cipher.h"
#include "encrypted/encrypted.h"

/* What a packet's plaintext is. */
enum packet_kind { FOR_CORE, READ_REQUEST, READ_REPLY, READ_FAILURE };

enum { BUFFER_CLASSES = 22 }; /* by the logarithm of the size */

/* One lane of a peer. The link's address for it is a pointer to this. */
struct encrypted_peer {
    struct hash_node by_slot;
    struct list in_link, in_replying;
    uint32_t slot, our_slot;
    uint64_t address;            /* on the link beneath */
    unsigned sends, reply_sends; /* in flight */
    bool is_resolved;            /* not if only its packets have come so far, or it is forgotten */
    bool is_guest, is_abandoned;
    struct list reads, replies;
    size_t reply_count;
    uint64_t reads_moved_at; /* when the oldest last did */
    struct cipher sending, receiving;
    struct replay_window window;
};

struct encrypted {
    struct link link;
    struct link *inner;
    struct keyring *keyring;
    unsigned lane;
    struct hash_table by_slot; /* and lane */
    struct list peers;
    struct encrypted_peer *unprepared; /* the last to be sent a packet, until an idle moment */
    uint64_t first_number; /* beyond any that a forgotten peer was sent, in case it comes back */
    struct list buffers, spare_buffers[BUFFER_CLASSES];
    size_t spare_bytes;
    struct list copies, spare_copies;
    struct hash_table regions; /* by key */
    struct random random;
    uint64_t last_read_id;
    struct list replying;                  /* peers whose requests are not all answered */
    struct list failed_reads;              /* that the core has yet to hear of */
    _Alignas(16) unsigned char injected[]; /* the plaintext between reserve and commit */
};

static inline struct encrypted *encrypted_of(struct link *link)
{
    return container_of(link, struct encrypted, link);
}

static inline struct encrypted_peer *encrypted_peer_at(uint64_t address)
{
    return (struct encrypted_peer *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from resolve
}

/* Passes on what a call has left in the link beneath, and returns its status. */
static inline int encrypted_after(struct encrypted *self, int status)
{
    self->link.is_disarmed |= self->inner->is_disarmed;
    if (unlikely(status < 0 && status != PARCEL_EAGAIN))
        self->link.trouble = self->inner->trouble;
    return status;
}

/* ---- peers.c: each peer's keys, and its address on the link beneath ---- */

int encrypted_resolve(struct link *link, const struct link_peer *far, uint64_t *address);
void encrypted_forget(struct link *link, uint64_t address);

/* The peer that a packet claims to be from, which the core may not have resolved yet. NULL if
 * there is none. */
struct encrypted_peer *encrypted_find_peer(struct encrypted *self, uint32_t slot, unsigned lane);
/* Frees a peer that is forgotten, once nothing is in flight to it. */
void encrypted_release_peer(struct encrypted *self, struct encrypted_peer *peer);
void encrypted_free_peer(struct encrypted *self, struct encrypted_peer *peer);

/* ---- sends.c: encrypts packets, and sends them on the link beneath ---- */

/* Whom a packet is for, and what to do when its send ends. */
struct send_request {
    struct encrypted_peer *peer;
    enum packet_kind kind;
    struct link_op *op; /* the core's, if it waits for an event */
    uint64_t read_id;   /* for the other kinds */
};

/* As a link's `send`. A small packet with no `op` is injected. */
int encrypted_post(struct encrypted *self, const struct send_request *request,
                   const struct iovec *pieces, size_t count);
/* Takes an operation that has ended on the link beneath. The caller must release its peer. */
struct send_request encrypted_end_send(struct encrypted *self, struct link_op *op);
/* After the link beneath has closed. */
void encrypted_free_buffers(struct encrypted *self);

/* ---- reads.c: reads, as a request and its replies ---- */

enum { MOST_SEGMENTS = 8 }; /* so that a request fits the smallest packet */

int encrypted_register(struct link *link, void *base, size_t size, unsigned access,
                       struct link_mr *mr, parcel_error *error);
void encrypted_deregister(struct link *link, struct link_mr *mr);
int encrypted_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
                   struct link_op *op);

/* Acts on an authentic packet of any kind but FOR_CORE. Returns the read that it completes, or
 * NULL. */
struct link_op *reads_take_packet(struct encrypted *self, struct encrypted_peer *peer,
                                  enum packet_kind kind, const struct link_packet *packet);
/* A request or a reply may not have arrived, so its read is to fail. It is then posted again. */
void reads_take_failed_send(struct encrypted *self, const struct send_request *request);
/* Sends what replies it can. False if some must wait for something that makes no event. */
bool reads_send_replies(struct encrypted *self);
/* There must be one. */
struct link_event reads_take_failed(struct encrypted *self);
/* A packet has come from a peer with reads. If the oldest has not moved for a while, a piece may be
 * lost. Requests are served in order, so the reply to an empty one will tell. */
void reads_probe_if_stuck(struct encrypted *self, struct encrypted_peer *peer);
/* Fails the reads from a peer, and drops those that it has asked for. */
void reads_abandon(struct encrypted *self, struct encrypted_peer *peer);
void reads_close(struct encrypted *self);
