/* This layer's state, which no other layer may include. */
#pragma once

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
    struct list uses; /* transfers and handlers under way; under the lock */
};

struct use {
    struct list in_window;
    parcel_window *window;
    parcel_peer origin;
};

struct parcel_remote {
    struct rma *rma;
    struct list in_rma;
    struct peer *peer; /* held */
    uint64_t number;
    uint32_t channel;
    atomic_uint flushes;
    struct rma_key key;
    struct mapping *mapping;
    struct rma_header *header; /* if it is mapped, or else NULL */
    unsigned char *memory;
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
