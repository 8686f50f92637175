/* The directory's state, which only this directory may include. */
#pragma once

#include "base/lock.h"
#include "job/peers/peers.h"

struct slot {
    struct peer *peer;
    uint32_t generation;
    uint32_t next_free; /* 0 for none, which is a rank's slot */
};

struct peers {
    const struct log *log;
    struct peers_callbacks callbacks;
    parcel_peer rank;
    size_t ranks;
    const struct wire_address *own;
    atomic_bool needs[TRANSPORTS], is_aborting;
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

static inline struct peer *peer_in(const struct peers *peers, uint32_t slot)
{
    return slot < peers->slot_count ? peers->slots[slot].peer : NULL;
}
