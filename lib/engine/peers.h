/* The directory of peers: who they are, how to reach them, and whether they still live.
 * It is off the fast path, and any thread may use it without a lane's lock. */
#pragma once

#include "base/counters.h"
#include "base/list.h"
#include "base/lock.h"

#include <parcel/parcel.h>

struct engine;
struct lane;

enum { MAX_PEER_SLOTS = 1 << 24 };

/* All that a peer costs until it is contacted. */
struct peer {
    parcel_peer id; /* a slot in the directory, and above it a generation, which is 0 for ranks */
    /* 0 while it lives, and then for good the code that its operations end with. */
    atomic_int status;
    uint32_t our_slot; /* where its directory has us */
    uint64_t token;
    uint64_t max_parcel;
    uint32_t packet_size;
    uint16_t lanes, channels;
    uint8_t first_window_log2; /* the credit that we start with */
    uint8_t transport;
    bool has_left; /* of its own accord, or ours; this and `reason` are written before `status` */
    uint8_t news;  /* a bit for each parcel_event_kind still to announce; under the lock */
    atomic_uint holds; /* a guest is freed, and its slot reused, when the last goes */
    char *reason;
    struct list in_news;

    /* A stream that gets no answer asks the host whether the peer is polling at all. */
    atomic_bool is_doubted;
    atomic_bool was_contacted;
    bool was_announced, is_being_announced;
    _Atomic uint64_t polling_lanes;
    unsigned char names[]; /* from its address record: those for our endpoint */
};

struct peer_slot {
    struct peer *peer;
    uint32_t generation;
    uint32_t next_free; /* 0 for none, which is a rank's slot */
};

struct peers {
    struct lock lock; /* taken after a lane's */
    struct peer_slot *slots;
    size_t slot_count, capacity;
    uint32_t first_free;
    struct list news;
    atomic_uint lost_count, guest_count;
    _Atomic parcel_peer first_lost_rank;
    atomic_bool need_fabric; /* some peer has, so far */
    atomic_int ending;       /* ECLOSED or EABORTED, once no more peers are wanted */
};

void peers_init(struct peers *peers);
void peers_destroy(struct peers *peers);

/* Adds a rank of the job, this one included, from its address record. */
int peers_introduce(struct engine *engine, parcel_peer rank, const unsigned char *record,
                    size_t size, parcel_error *error);
/* Adds a guest, held for the caller. Nothing may be sent to it until peers_welcome. A mismatch
 * fails with EJOB, and a sentence that lacks its subject. */
int peers_admit(struct engine *engine, const unsigned char *record, size_t size, uint64_t token,
                struct peer **guest, parcel_error *error);
void peers_welcome(struct engine *engine, struct peer *guest, uint32_t our_slot);

/* The peer in a slot, held for the caller; NULL if there is none, or it has not been welcomed. */
struct peer *peers_hold_slot(struct engine *engine, uint32_t slot);
/* Whether the slot has a living guest with this token. */
bool peers_is_joining(struct engine *engine, uint32_t slot, uint64_t token);
/* Holds a living peer for the caller. Fails with EINVAL, or with how it ended. */
int peers_hold(struct engine *engine, parcel_peer id, struct peer **peer, parcel_error *error);
/* The same, without holding it. */
int peers_check(struct engine *engine, parcel_peer id, parcel_error *error);
void peer_drop(struct engine *engine, struct peer *peer);

/* Has the host watch the peer from now on. */
void peer_contact(struct engine *engine, struct peer *peer);

/* These end a peer, which the caller holds, once. Each lane ends its work with it on
 * its next pass. */
void peer_fail(struct engine *engine, struct peer *peer, const char *format, ...) PRINTF_LIKE(3, 4);
void peer_leave(struct engine *engine, struct peer *peer);
/* Ends every living peer with ECLOSED or EABORTED, and with no event. */
void peers_end_all(struct engine *engine, int status);

/* Announces one arrival or departure, if there is one. It runs user code: no lock may be held. */
bool peers_announce_one(struct engine *engine);
bool peers_have_news(struct peers *peers);
/* Adds the living peers to the counters of their links. */
void peers_count(struct peers *peers, struct counters *counters);

/* Each fills `error` and returns its code. */
int peer_explain_status(const struct engine *engine, const struct peer *peer, parcel_error *error);
int peer_explain_no_action(parcel_peer peer, parcel_action action, parcel_error *error);

static inline void peer_hold(struct peer *peer)
{
    atomic_fetch_add(&peer->holds, 1);
}

static inline bool peer_lives(const struct peer *peer)
{
    return atomic_load_explicit(&peer->status, memory_order_acquire) == 0;
}

static inline bool peer_is_guest(const struct peer *peer)
{
    return peer->id >> 32 != 0;
}
