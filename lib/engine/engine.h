/* The engine: a port's protocol state, with no threads, sleeping or providers of its own.
 *
 * A parcel goes   send.c -> outbox.c -> a link -> inbox.c -> dispatch.c -> its handler,
 * and through sender.c, receive.c and reader.c if some of it is left at the sender. lane.c drives
 * them all. Nothing here blocks, so the simulator runs it just as a port does. */
#pragma once

#include "base/counters.h"
#include "base/log.h"
#include "base/options.h"
#include "engine/actions.h"
#include "engine/collective.h"
#include "engine/events.h"
#include "engine/peers.h"
#include "wire/address.h"

struct link;

/* What the engine needs from whoever runs it. These may be called under a lane's lock. */
struct engine_host {
    uint64_t (*now)(struct engine_host *host);
    /* A lane that was armed for sleep has work. */
    void (*wake)(struct engine_host *host);
    /* These two may be NULL. A rank has been contacted, and should be watched from now on. */
    void (*contacted)(struct engine_host *host, struct peer *rank);
    /* A peer has ended, and should be told if it does not know. */
    void (*peers_changed)(struct engine_host *host);
};

struct engine {
    struct lane *lanes;
    unsigned lane_count;
    struct options options;
    struct engine_host *host;
    struct log log;
    parcel_peer rank;
    size_t ranks;
    struct wire_address record;
    struct pool *pool;
    atomic_bool oversize_sending, oversize_receiving; /* each budget's one oversize place */
    atomic_uint gatherings; /* threads waiting in a barrier, a drain or a parting */
    atomic_bool is_aborting;
    parcel_error abort_reason; /* written once, before the peers are ended */
    struct actions actions;
    struct watchers watchers;
    struct peers peers;
    struct collective collectives[COLLECTIVE_KINDS];
};

struct engine_setup {
    parcel_peer rank;
    size_t ranks;
    uint64_t incarnation;
    bool shares_pool; /* with a local link's peers */
};

/* After this, options, actions and watchers may be set. */
void engine_init(struct engine *engine, struct engine_host *host);
/* Builds the lanes. They then need links, and every rank an introduction (peers.h). */
int engine_open(struct engine *engine, const struct engine_setup *setup, parcel_error *error);
/* Each takes a link for every lane, and owns them even if it fails. A fabric may also be added
 * later, while no guest is shaking hands. */
int engine_add_fabric(struct engine *engine, struct link **links, const char *protocol,
                      parcel_error *error);
int engine_add_local(struct engine *engine, struct link **links, uint64_t host_id,
                     parcel_error *error);
/* Fails whatever is left, and runs the last completions. */
void engine_shut(struct engine *engine);
/* Shuts it, if that has not been done, and frees everything. */
void engine_destroy(struct engine *engine);

/* Takes no lane's lock, so that it works even if a link has wedged. */
void engine_abort(struct engine *engine, const char *reason);
int engine_explain_abort(const struct engine *engine, parcel_error *error);

static inline bool engine_is_aborted(const struct engine *engine)
{
    return atomic_load(&engine->peers.ending) == PARCEL_EABORTED;
}

/* This port's address record, to be freed by the caller, or NULL. */
unsigned char *engine_write_address(const struct engine *engine, size_t *size);
void engine_read_counters(struct engine *engine, struct counters *total);
