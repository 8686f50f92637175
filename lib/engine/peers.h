/* The directory of peers: who they are, how to reach them, and whether they still live.
 * It is off the fast path: lanes look here only on first contact. */
#pragma once

#include "base/list.h"
#include "base/lock.h"

#include <parcel/parcel.h>

struct engine;
struct lane;

/* All that a peer costs until it is contacted. Only `status` changes, and only once. */
struct peer {
    parcel_peer id;    /* its low half is the slot in the directory */
    atomic_int status; /* 0 while it lives, and then the code that its operations end with */
    uint32_t our_slot; /* where its directory has us */
    uint64_t token;
    uint64_t max_parcel;
    uint32_t packet_size;
    uint16_t lanes, channels;
    uint8_t first_window_log2; /* the credit that we start with */
    uint8_t rail;
    char *reason; /* why it was lost; written before `status` */
    struct list in_news;
    unsigned char names[]; /* as in its card */
};

struct peers {
    struct lock lock; /* taken after a lane's */
    struct peer **slots;
    size_t slot_count;
    struct list news; /* lost peers not yet announced */
    atomic_uint lost_count;
    _Atomic parcel_peer first_lost_rank;
};

void peers_init(struct peers *peers);
void peers_destroy(struct peers *peers);

/* Adds a rank of the job, this one included, from its card. */
int peers_introduce(struct engine *engine, parcel_peer rank, const unsigned char *card, size_t size,
                    parcel_error *error);
/* 0 for a living peer; otherwise EINVAL or its status. */
int peers_check(struct engine *engine, parcel_peer id, parcel_error *error);
/* NULL for an empty slot. */
struct peer *peers_at(struct peers *peers, uint32_t slot);

/* Declares a peer lost. Callable under any lane's lock: each lane ends its work on its next pass.
 */
void peer_fail(struct engine *engine, struct peer *peer, const char *format, ...) PRINTF_LIKE(3, 4);
/* Ends every living peer with ECLOSED, and with no event. */
void peers_close_all(struct engine *engine);
/* Announces lost peers. It leaves the lane's lock meanwhile. */
void peers_announce(struct lane *lane);

/* Each fills `error` and returns its code. */
int peer_explain_status(const struct peer *peer, parcel_error *error);
int peer_explain_no_action(parcel_peer peer, parcel_action action, parcel_error *error);

static inline bool peer_lives(const struct peer *peer)
{
    return atomic_load_explicit(&peer->status, memory_order_acquire) == 0;
}
