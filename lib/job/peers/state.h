/* The directory's state, which only this directory may include. */
#pragma once

#include "base/list.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/util.h"
#include "job/peers/address.h"
#include "job/peers/peer.h"

/* All that a peer costs until it is contacted. */
struct entry {
    struct peer peer;
    struct peers *peers;
    char *reason; /* this and `has_left` are written before `status` */
    struct list in_news;
    _Atomic uint64_t polling_lanes;
    atomic_uint holds;
    atomic_bool is_asked_about, was_contacted;
    bool has_left, was_announced, is_being_announced;
    uint16_t news;                /* a bit for each parcel_event_kind still to announce */
    unsigned char *_Atomic names; /* from its address record, for our transport; NULL until known */
};

struct slot {
    struct entry *entry;
    uint32_t generation;
    uint32_t next_free; /* 0 for none, which is a rank's slot */
};

struct peers {
    const struct log *log;
    struct peers_callbacks callbacks;
    parcel_peer rank;
    size_t ranks;
    const struct wire_address *own;
    atomic_bool need_fabric, is_aborting;
    atomic_int ending;         /* ECLOSED or EABORTED, once no more peers are wanted */
    parcel_error abort_reason; /* written once, before the peers are ended */
    struct lock lock;          /* for the rest; taken after a lane's */
    struct slot *slots;
    size_t slot_count, capacity;
    uint32_t first_free;
    struct list news;
    atomic_uint ended_count, lost_count, guest_count;
    unsigned fewest_channels; /* of any rank */
    _Atomic parcel_peer first_lost_rank;
};

static inline struct entry *entry_of(const struct peer *peer)
{
    return container_of(without_const(peer), struct entry, peer);
}

static inline struct entry *entry_in(const struct peers *peers, uint32_t slot)
{
    return slot < peers->slot_count ? peers->slots[slot].entry : NULL;
}
