/* This layer's state, which no other layer may include. */
#pragma once

#include "am/actions.h"
#include "base/hash_table.h"
#include "base/ids.h"
#include "base/budget.h"
#include "reliable/types.h"
#include "wire/parse.h"

/* Where a received parcel's pieces are, and what its sender is owed for them. */
struct pieces {
    struct wire_iov_list iovs;
    const unsigned char *eager;    /* what the addresses of eager chunks count from */
    uint64_t send;                 /* the id for the ack */
    struct shared_ack *shared_ack; /* in place of owes_ack, once ranges are being fetched */
    bool owes_ack;                 /* one has been reserved */
    bool is_fetched, is_withdrawn;
};

/* What a handler sees. For a parcel read straight from its packet, it is on the stack. */
struct parcel {
    parcel_peer source;
    parcel_action action;
    uint32_t channel;
    const void *body;
    size_t body_size;
    parcel_chunk *chunks;
    size_t chunk_count;
    struct pieces *pieces; /* NULL for a parcel on the stack that has no chunks */
    struct stream *stream; /* NULL once detached */
    uint64_t call; /* the id of a call that is owed an answer, for which a control message is
                      reserved; or 0 */
    struct parcel
        *kept_copy; /* the kept copy of one on the stack, which now owes all that it did */
    bool is_receive;
};

enum dispatch_state {
    DISPATCH_IDLE,
    DISPATCH_RUNNING, /* a thread is in dispatch.c, perhaps with the lock left */
    DISPATCH_PAUSED,  /* another rank has begun a collective before this one has a team */
};

struct am_stream {
    struct stream *stream;
    const struct actions *actions;
    uint64_t max_parcel;

    /* The parcels that come in. */
    struct link_packet *packet; /* the one being read, if any */
    struct wire_cursor records;
    uint64_t taken;              /* records read so far */
    struct hash_table withdrawn; /* the ids of sends whose records have yet to be read */
    struct hash_table receives;  /* by the ids of their sends */
    uint64_t handled;            /* parcels finished with, in any way */
    uint64_t returned;           /* of those, the ones sent back for want of a handler */
    enum dispatch_state state;
    uint64_t seen_running_at; /* `handled` + 1, if a report has found that */
    struct list queue;        /* receives, in order */
    struct list waiting;      /* those that want something, the most urgent first */
    struct quota quota;
    size_t read_ahead;   /* budget held by receives not yet delivered */
    struct list in_lane; /* while it waits for budget, or is paused */

    /* The parcels that went out. */
    struct list calls;  /* awaiting replies */
    uint64_t unhandled; /* that met no handler */
    parcel_action unhandled_action;
    bool has_unreported; /* no completion reported it, so the next flush must */
};

struct am_lane {
    struct ids calls; /* their deadlines are the lane's timers */
    size_t call_count;
    struct budget receive_budget;
    struct list want_memory; /* streams that are waiting for it */
    struct list paused;
    struct list kept; /* receives that the user has handles to */
};

struct am_context {
    struct budget_pool receive_budget;
    struct actions actions;
    atomic_bool takes_collectives;
    _Atomic uint64_t lease_end;
    _Atomic uint64_t last_unhandled; /* its action + 1, or 0 */
};
