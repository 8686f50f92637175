/* One peer, as other layers see it. */
#pragma once

#include <parcel/parcel.h>
#include <stdatomic.h>

/* Which of a lane's links reaches a peer. A lane may lack either of the first two. */
enum transport { TRANSPORT_FABRIC, TRANSPORT_LOCAL, TRANSPORT_SELF, TRANSPORTS };

/* What other layers may read of a peer. Only `status` changes once it has been welcomed. */
struct peer {
    parcel_peer id; /* a slot in the directory, and above it a generation, which is 0 for ranks */
    /* 0 while it lives, and then for good the code that its operations end with. */
    atomic_int status;
    uint32_t our_slot; /* where its directory has us */
    uint64_t token;
    uint64_t features; /* those that both ends have */
    uint64_t max_parcel;
    uint32_t packet_size;
    uint16_t lanes, channels;
    uint8_t first_window_log2; /* the credit that we start with */
    uint8_t transport;
};

struct peers;

/* How the directory's news goes up. These may be called under a lane's lock. */
struct peers_callbacks {
    void (*contacted)(void *arg, struct peer *rank, bool is_doubted); /* it should be watched */
    void (*changed)(void *arg, bool has_ended); /* a peer has come, or has ended */
    void *arg;
};

static inline bool peer_lives(const struct peer *peer)
{
    return atomic_load_explicit(&peer->status, memory_order_acquire) == 0;
}

static inline bool peer_is_guest(const struct peer *peer)
{
    return peer->id >> 32 != 0;
}
