/* This layer's state, which no other layer may include. */
#pragma once

#include "base/hash.h"
#include "base/hash_table.h"
#include "base/ids.h"
#include "layers/rma/messages.h"
#include "port/port.h"

/* A port's part, made when it is first needed. */
struct rma {
    parcel_port *port;
    parcel_action action;
    struct lock lock; /* for the rest, and for what windows and remotes mark so; before a lane's */
    uint64_t remotes_opened;
    struct ids exposed;
    struct list windows, remotes;
    struct hash_table refused_origins; /* with refusals that no flush has fetched yet */
    struct segment *newest_segment;
    size_t segment_bytes; /* of them all */
    uint32_t segments_made;
    struct hash_table mappings; /* of other ports' segments */
    struct hash_table holders;  /* of our windows' keys */
    struct rma_lane {           /* under that lane's lock */
        struct list key_requests;
        bool is_serving;
        struct list to_hand_over; /* operations that go on as parcels */
        struct hash_table asking; /* remotes that await a key, by their numbers */
    } lanes[];
};

struct parcel_window {
    struct rma *rma;
    struct list in_rma;
    struct rma_key key;
    unsigned char *memory;
    parcel_put_handler *handler;
    void *arg;
    void *allocation; /* if the memory is the library's, and not shared */
    /* If it is shared. The last two are for a move out of its peers' reach. */
    struct segment *segment;
    struct rma_header *header;
    unsigned char *copy;
    size_t moved;
    /* These are under the lock. */
    struct list uses;    /* transfers and handlers under way */
    struct list holders; /* of its keys */
    struct mr **mrs;     /* for each lane, once any origin has asked for a key */
    bool is_unattended;
};

struct use {
    struct list in_window;
    parcel_window *window;
    parcel_peer origin;
};

/* What a remote needs for the link's own puts and gets. It is under its channel's lane's lock. */
struct remote_key {
    enum { KEY_UNUSED, KEY_WANTED, KEY_ASKED_FOR, KEY_HELD } state;
    uint64_t address, key;
    uint32_t epoch;
    bool was_asked_for;
    uint64_t ask_at;     /* after a refusal */
    struct list waiting; /* operations */
    struct hash_node in_asking;
};

struct parcel_remote {
    struct rma *rma;
    struct list in_rma;
    struct peer *peer; /* held */
    uint64_t number;
    uint32_t channel;
    atomic_uint flushes;
    struct rma_key key;
    size_t least_native_get, least_native_put; /* SIZE_MAX, if they always go as parcels */
    struct remote_key link_key;
    struct mapping *mapping;
    struct rma_header *header; /* if it is mapped, or else NULL */
    unsigned char *memory;
    atomic_uint writes;   /* to that, roughly, until it is busy */
    atomic_bool is_busy;  /* and so among the header's `busy_remotes` */
    uintptr_t own_memory; /* where the window is, if it is this port's own; or 0 */
    atomic_size_t holds;  /* by its user, and by each pending call */
    atomic_bool has_unflushed_puts, has_failed;
    atomic_bool was_flushed; /* and has had no put since */
    parcel_error failure;    /* for the next flush; under the lock */
};

/* One operation, in the terms that all kinds share. An atomic has one page, for its result. */
struct rma_operation {
    struct rma_request request;
    const parcel_page *pages;
    size_t size; /* of them all */
    uint64_t flags;
    parcel_completion completion;
};

/* ---- rma.c ---- */

/* Makes sure that the port has its `rma`. */
int rma_open(parcel_port *port, parcel_error *error);

/* ---- checks.c: the checks and the atomics that both ends share ---- */

int rma_check_access(const struct rma_key *key, enum rma_kind kind, parcel_error *error);
int rma_check_extent(const struct rma_key *key, struct rma_extent extent, parcel_error *error);
/* For a counter or an atomic's word, in a window that begins at `base`. */
int rma_check_word(const struct rma_key *key, const void *base, uint64_t offset,
                   parcel_error *error);
int rma_refuse_stale(parcel_error *error);

/* Returns the word's old value. */
uint64_t rma_apply(unsigned char *word, enum rma_kind kind, uint64_t operand, uint64_t expected);

/* ---- origin.c ---- */

/* The operation has been checked against the rkey. */
int origin_send(parcel_remote *remote, const struct rma_operation *operation, int timeout_ms,
                parcel_error *error);
/* The same for an operation with a completion, on a window that is mapped here. */
int origin_perform_mapped(parcel_remote *remote, const struct rma_operation *operation,
                          int timeout_ms, parcel_error *error);
/* The same, for an operation that has room in the backlog already. */
int origin_send_admitted(parcel_remote *remote, const struct rma_operation *operation,
                         parcel_error *error);
/* Runs `done`, or keeps any failure for the next flush. */
void origin_report(parcel_remote *remote, const parcel_completion *completion,
                   const parcel_error *failure);
/* Ends one of the remote's holds. The last frees it. */
void origin_drop(parcel_remote *remote);

/* ---- native.c: the origin's side of the link's own puts and gets ---- */

void native_open(parcel_remote *remote);
void native_close(parcel_remote *remote);
/* As origin_send, which it may call after all. */
int native_start(parcel_remote *remote, const struct rma_operation *operation, int timeout_ms,
                 parcel_error *error);
/* With the lane's lock, which the first leaves. */
void native_hand_over(struct rma_lane *lane);
void native_take_key(struct rma_lane *lane, struct stream *stream,
                     const struct wire_control *control);

/* ---- keys.c: their target's side ---- */

extern const struct key_service keys_service;
/* For a window that has just been exposed. */
void keys_offer(parcel_window *window);
/* The window must be closed to new requests. Afterwards no put or get of the link's reaches it. */
void keys_take_back(parcel_window *window, int patience_ms);

static inline uint64_t rma_key_hash(const struct rma_key *key)
{
    return hash_pair(hash_pair(key->secret, key->size), key->access);
}

/* ---- mapping.c: the origin's side of a shared window ---- */

/* These two need the lock. If the window cannot be mapped, its operations go as parcels. */
void mapping_open(parcel_remote *remote);
void mapping_close(parcel_remote *remote);
/* These two are parts of mapped_perform. */
void mapping_store_as_writer(parcel_remote *remote, const struct rma_operation *operation);
void mapping_wake_if_awaited(parcel_remote *remote, const struct rma_operation *operation);
/* As mapped_perform, with an outcome that waits for the next progress like any other, and meanwhile
 * takes room in the backlog. */
int mapping_perform_later(parcel_remote *remote, const struct rma_operation *operation,
                          parcel_completion callbacks, int timeout_ms, parcel_error *error);

/* ---- window.c and target.c ---- */

/* Nothing may be using it. */
void rma_destroy_window(parcel_window *window);
/* The handler of rma->action. */
void target_serve(parcel *p, void *arg);

/* ---- refusals.c. These take the lock themselves. ---- */

/* Replies, or keeps the refusal. If it cannot be kept, the origin is evicted. */
void refusals_add(struct rma *rma, parcel *p, uint64_t remote, const parcel_error *error);
void refusals_answer_flush(struct rma *rma, parcel *p, uint64_t remote);
void refusals_forget(struct rma *rma, parcel_peer origin);
void refusals_close(struct rma *rma);

/* ---- segments.c ---- */

/* With the lock held. The window's key must be complete, but for how to map it. False if there can
 * be no file for it, as under a low limit, which then costs only speed. */
bool segments_place(parcel_window *window);
/* The header must already say that it is closed. Fails with ETIMEDOUT or ENOMEM. */
int segments_withdraw(parcel_window *window, uint64_t deadline, parcel_error *error);
/* With the lock held. */
void segments_remove(parcel_window *window);
/* Once there are no windows. */
void segments_close(struct rma *rma);

/* What an rkey has as its owner. It is 0 for a port that has no local link. */
uint64_t segments_owner(parcel_port *port);
