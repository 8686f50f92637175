/* An encrypting link. link.c polls it, peers.c holds each peer's keys, sends.c encrypts
 * packets into buffers, and reads.c turns reads into packets. */
#pragma once

#include "base/random.h"
#include "encrypted/cipher.h"
#include "encrypted/encrypted.h"

/* What a packet's plaintext is. */
enum packet_kind { FOR_CORE, READ_REQUEST, READ_REPLY, READ_FAILURE };

enum { BUFFER_CLASSES = 22 }; /* by the logarithm of the size */

/* One lane of a peer. The link's address for it is a pointer to this. */
struct encrypted_peer {
    struct encrypted_peer *next; /* in the same slot */
    struct list in_link, in_replying;
    uint32_t slot, our_slot;
    unsigned lane;
    uint64_t address;            /* on the link beneath, from the first resolve */
    unsigned resolves;           /* 0 if only its packets have come so far, or it is forgotten */
    unsigned sends, reply_sends; /* in flight */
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
    struct encrypted_peer **slots;
    size_t slot_count;
    struct list peers;
    struct encrypted_peer *unprepared; /* the last to be sent a packet, until an idle moment */
    uint64_t first_number; /* beyond any that a forgotten peer was sent, in case it comes back */
    struct list busy_buffers, spare_buffers[BUFFER_CLASSES];
    size_t spare_bytes;
    unsigned char *injected; /* the plaintext between reserve and commit */
    void *regions;           /* a tree, by key */
    struct random random;
    uint64_t last_read_id;
    struct list replying;     /* peers whose requests are not all answered */
    struct list failed_reads; /* that the core has yet to hear of */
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
