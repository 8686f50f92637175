/* The directory of peers: who they are, how to reach them, and whether they still live.
 * It is off the fast path, and any thread may use it without a lane's lock. */
#pragma once

#include "base/causes.h"
#include "base/counters.h"
#include "base/list.h"
#include "base/log.h"
#include "base/text.h"
#include "job/peers/watchers.h"
#include "wire/address.h"

#include <stdatomic.h>

/* Which of a lane's links reaches a peer. A lane may lack any but the last. The two on tcp are for
 * guests that the job's fabric does not suit. */
enum transport {
    TRANSPORT_FABRIC,
    TRANSPORT_TCP,
    TRANSPORT_ENCRYPTED_TCP,
    TRANSPORT_LOCAL,
    TRANSPORT_SELF,
    TRANSPORTS,
    NETWORK_TRANSPORTS = TRANSPORT_LOCAL
};

/* All that a peer costs until it is contacted. Of what other layers read, only `status` changes
 * once it has been welcomed. */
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

    /* The rest is the directory's own. */
    bool has_left, takes_packets, was_announced, is_being_announced;
    atomic_bool is_asked_about, was_contacted;
    uint16_t news; /* a bit for each parcel_event_kind still to announce */
    atomic_uint holds;
    struct peers *peers;
    char *reason; /* this and `has_left` are written before `status` */
    struct list in_news;
    _Atomic uint64_t polling_lanes;
    unsigned char *_Atomic names; /* from its address record, for our transport; NULL until known */
};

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

static inline bool peer_is_on_network(const struct peer *peer)
{
    return peer->transport < NETWORK_TRANSPORTS;
}

/* NULL if memory is short. */
struct peers *peers_create(const struct log *log, struct peers_callbacks callbacks);
void peers_destroy(struct peers *peers);
/* Must come before any peer. `own` is this port's address record, and must outlast them. */
void peers_set_job(struct peers *peers, parcel_peer rank, size_t ranks,
                   const struct wire_address *own);

/* Adds a rank of the job, this one included, from its address record. */
int peers_introduce(struct peers *peers, parcel_peer rank, const unsigned char *record, size_t size,
                    parcel_error *error);
/* Unless it is known, adds a rank on another host that is like this one in all but its address.
 * Introducing it later gives it that. */
int peers_presume(struct peers *peers, parcel_peer rank, uint64_t incarnation);
/* Adds a guest, held for the caller. It is local if it is near `own`, our record for `network`.
 * Nothing may be sent to it until one of the next two. A mismatch fails with EJOB, and a sentence
 * that lacks its subject. */
int peers_admit(struct peers *peers, struct wire_name record, const struct wire_address *own,
                enum transport network, uint64_t token, struct peer **guest, parcel_error *error);
/* Packets may come and go from now on, but the program is told only by the second. */
void peer_begin_trial(struct peer *guest, uint32_t our_slot);
void peer_welcome(struct peer *guest, uint32_t our_slot);

/* The peer in a slot, held for the caller; NULL if there is none, or it has not been welcomed. */
struct peer *peers_hold_slot(struct peers *peers, uint32_t slot);
/* NULL until it is known. A rank lasts as long as the directory, and so needs no hold. */
struct peer *peers_rank(struct peers *peers, parcel_peer rank);
/* Whether the slot has a living guest with this token. */
bool peers_is_joining(struct peers *peers, uint32_t slot, uint64_t token);
/* Holds a living peer for the caller. Fails with EINVAL, or with how it ended. */
int peers_hold(struct peers *peers, parcel_peer id, struct peer **peer, parcel_error *error);
/* The same, without holding it. */
int peers_check(struct peers *peers, parcel_peer id, parcel_error *error);
/* A guest is freed, and its slot reused, when the last hold goes. */
void peer_hold(struct peer *peer);
void peer_drop(struct peer *peer);
/* Holds one peer in place of another. Either may be NULL. */
static inline void peer_replace(struct peer **held, struct peer *peer)
{
    if (peer)
        peer_hold(peer);
    if (*held)
        peer_drop(*held);
    *held = peer;
}

bool peer_has_address(const struct peer *peer);
/* The name of the link that one of its lanes has on its transport. */
struct wire_name peer_link_name(const struct peer *peer, unsigned lane);
/* Has the peer watched from now on. */
void peer_contact(struct peer *peer);

/* It has not answered for a while, and should be asked directly. */
void peer_doubt(struct peer *peer);

/* A stream that gets no answer asks whether the peer's lane is polling. The liveness thread takes
 * the question, and brings a bit for each lane that is. Each answer is given once. */
void peer_ask_if_polling(struct peer *peer);
bool peer_take_question(struct peer *peer);
void peer_add_polling_lanes(struct peer *peer, uint64_t lanes);
bool peer_take_answer(struct peer *peer, unsigned lane);

/* These end a peer, once. The caller must hold a guest. Each lane ends its work with the peer on
 * its next pass. */
void peer_fail(struct peer *peer, const char *format, ...) PRINTF_LIKE(2, 3);
void peer_leave(struct peer *peer);
/* These end every living peer, with no event: with ECLOSED, or with EABORTED. */
void peers_close(struct peers *peers);
void peers_abort(struct peers *peers, const char *reason);

/* Why a peer was lost, or the port aborted; NULL if it was not. */
const char *peer_loss_reason(const struct peer *peer);
const char *peers_abort_reason(const struct peers *peers);
bool peers_are_aborted(const struct peers *peers);
/* PARCEL_NO_PEER while there is none. */
parcel_peer peers_first_lost_rank(const struct peers *peers);
/* Whether any peer so far has been on it. */
bool peers_need(const struct peers *peers, enum transport transport);
/* Those that are lost, and those that have left. */
unsigned peers_ended_count(const struct peers *peers);
/* The channels that every rank has. */
unsigned peers_common_channels(const struct peers *peers);
bool peers_have_guests(const struct peers *peers);

/* Announces one arrival or departure, if there is one. It runs user code: no lock may be held. */
bool peers_announce_one(struct peers *peers, struct watchers *watchers);
bool peers_have_news(struct peers *peers);
/* Adds the living peers to the counters of their links. */
void peers_count(struct peers *peers, struct counters *counters);
/* Prints a line for each. `provider` names the fabric. */
void peers_describe(struct peers *peers, const char *provider, FILE *out);

/* What users call a link. `provider` names the fabric. */
const char *transport_name(enum transport transport, const char *provider);
/* Names those that are lost. */
void peers_diagnose(struct peers *peers, struct causes *causes);
/* "rank 3", or "guest 4294967299". */
struct words peer_title(const struct peer *peer);

/* Each fills `error` and returns its code. */
int peer_explain_status(const struct peer *peer, parcel_error *error);
int peer_explain_no_action(parcel_peer peer, parcel_action action, parcel_error *error);
int peers_explain_abort(const struct peers *peers, parcel_error *error);
