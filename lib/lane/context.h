/* The context: what all of a port's lanes share. Any layer may read it. */
#pragma once

#include "base/options.h"
#include "job/peers/peers.h"

/* What the engine needs from whoever runs it: a port, or the simulator. These may be called under
 * a lane's lock. */
struct host {
    uint64_t (*now)(struct host *host);
    /* A lane that was armed for sleep has work. */
    void (*wake)(struct host *host);
    /* Threads that sleep until a callback has done something, and how to have them look. */
    atomic_uint sleeping_waiters;
    void (*wake_waiters)(struct host *host);
    /* The rest may be NULL. A lane needs pass_push_alone, unless a pass comes first. False if that
     * cannot be promised. */
    bool (*push_soon)(struct host *host);
    /* A rank has been contacted for the first time, or is in doubt since it does not answer. */
    void (*contacted)(struct host *host, struct peer *rank, bool is_doubted);
    /* A peer has ended, and should be told if it does not know. */
    void (*peers_changed)(struct host *host);
};

/* After a callback, which may have done what a sleeping thread waits for. */
static inline void host_tell_waiters(struct host *host)
{
    if (unlikely(atomic_load_explicit(&host->sleeping_waiters, memory_order_relaxed)))
        host->wake_waiters(host);
}

struct context {
    struct lane *lanes;
    unsigned lane_count;
    struct options options;
    struct host *host;
    struct log log;
    parcel_peer rank;
    size_t ranks;
    struct wire_address address; /* the fixed part of this port's record */
    struct pool *pool;
    struct peers *peers;
    struct watchers watchers;
    atomic_uint idle_waiters; /* threads in a barrier, a drain or a disconnect */

    /* Each layer above has a part, whose struct only it can see. */
    struct reliable_context *reliable;
    struct am_context *am;
    struct sync_context *sync;
};
