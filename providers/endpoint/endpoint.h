/* An endpoint is a link, with the memory that is registered on it and the operations that it holds.
 */
#pragma once

#include "base/cache.h"
#include "base/log.h"
#include "link.h"

/* With an access: the range has gaps that are not the caller's. */
enum { MR_HAS_GAPS = 1 << 16 };

/* A registration, shared by the transfers that lie within it. */
struct mr {
    struct link_mr link;
    uintptr_t base;
    size_t size;
    unsigned access;
    unsigned users;
    struct list in_cache;
};

/* Registrations of ordinary memory that are kept for its next use, unless it is unmapped first. */
struct mr_cache {
    size_t most_bytes; /* 0 if there is to be none */
    size_t bytes, count;
    void *by_address;   /* a tree of <search.h> */
    struct list by_use; /* the least recent first */
    struct unmaps *unmaps;
    uint64_t unmaps_seen;
};

/* An operation that a link holds. `ended` runs exactly once, even if the link closes first. */
struct posted {
    struct link_op op;
    struct list in_endpoint;
    void (*ended)(struct posted *posted, int status);
    struct endpoint *endpoint;
    unsigned *user_count; /* of the operations that its user has there */
};

struct endpoint {
    struct link *link; /* NULL if there is none, or it has closed */
    struct cache *cache;
    const struct log *log;
    struct list posted;
    size_t posted_count;
    unsigned lasting_access; /* LINK_FOR_RANKS, if the link may reach any */
    struct mr *arenas[POOL_MAX_ARENAS];
    void *regions;           /* a tree of <search.h>, by address */
    struct mr *latest;       /* made on demand, and still in use; or NULL */
    uint64_t refused_arenas; /* a bit for each that the link would not register */
    uint64_t wanted_arenas;  /* and for each that endpoint_register_local has asked for */
    struct mr_cache mr_cache;
    void (*leave_lock)(struct lane *lane), (*take_lock)(struct lane *lane);
};

/* One user may hold no more of the link's transmits than are still free, so that a peer which has
 * stopped polling leaves some for the others. */
static inline bool endpoint_has_room(const struct endpoint *endpoint, unsigned user_count)
{
    size_t most = endpoint->link->traits.transmits;
    return most == 0 || user_count + endpoint->posted_count < most;
}

/* The link has taken an operation; and it has ended one. */
void endpoint_track(struct endpoint *endpoint, struct posted *posted, unsigned *user_count);
void endpoint_end(struct link_op *op, int status);
/* Closes the link, and ends its operations with ECLOSED. */
void endpoint_close(struct endpoint *endpoint);
void endpoint_destroy(struct endpoint *endpoint);

/* A registration that is there already, held for the caller; or NULL. */
struct mr *endpoint_find(struct endpoint *endpoint, const void *data, size_t size, unsigned access);
/* For the library's own memory, which no peer reads and most links need not register. It fails with
 * EAGAIN until endpoint_add_wanted_arenas, if that is needed. */
int endpoint_register_local(struct endpoint *endpoint, const void *data, size_t size,
                            unsigned access, struct mr **mr);
/* Whether a transfer would have to pin it, or else find it in the cache. */
bool endpoint_would_pin(const struct endpoint *endpoint, const void *data, size_t size);
/* NULL is ignored. */
void endpoint_deregister(struct endpoint *endpoint, struct mr *mr);
/* Harmless for one that the endpoint does not have. */
void endpoint_remove_region(struct endpoint *endpoint, const void *base, size_t size);

/* ---- These leave the lane's lock while a link pins memory. `*mr` is NULL on a link that has no
 * registrations. A failure's reason is in the link's `trouble`. ---- */

/* Finds a registration that covers the range, or makes one. */
int endpoint_register(struct endpoint *endpoint, const void *data, size_t size, unsigned access,
                      struct mr **mr);
/* Makes one of just that range, whose key opens nothing else, and which ends with its use. */
int endpoint_register_alone(struct endpoint *endpoint, const void *data, size_t size,
                            unsigned access, uint64_t guest, struct mr **mr);
/* Fails with EEXIST for an overlap. */
int endpoint_add_region(struct endpoint *endpoint, void *base, size_t size, unsigned access);
/* Registers the pool arena that holds `block`, if it is not registered yet. */
int endpoint_add_arena(struct endpoint *endpoint, const void *block);
void endpoint_add_wanted_arenas(struct endpoint *endpoint);

/* Below this, copying ordinary memory costs less than pinning it, or than finding that it is. */
static inline size_t endpoint_least_to_pin(const struct endpoint *endpoint)
{
    return endpoint->mr_cache.most_bytes > 0 ? 32 * KIB : 256 * KIB;
}

static inline bool mr_covers(const struct mr *mr, const void *data, size_t size, unsigned access)
{
    return mr && (uintptr_t)data >= mr->base && (uintptr_t)data + size <= mr->base + mr->size &&
           (mr->access & access) == access;
}

static inline struct link_piece mr_piece(const struct mr *mr, void *data, size_t size)
{
    return (struct link_piece){data, size, mr ? mr->link.descriptor : NULL};
}

/* ---- Between endpoint.c and mr_cache.c ---- */

/* For trees. Ranges that overlap are equal. */
int mr_compare(const void *a, const void *b);
struct mr *mr_overlapping(void *const *tree, uintptr_t base, size_t size);

struct mr *mr_cache_find(struct endpoint *endpoint, const void *data, size_t size, unsigned access);
/* False if the memory cannot be cached. It may leave the lock. */
bool mr_cache_register(struct endpoint *endpoint, const void *data, size_t size, unsigned access,
                       bool has_gaps, struct mr **mr);
/* Lets go of memory that has been unmapped. False if more is being unmapped now. */
bool mr_cache_review(struct endpoint *endpoint);
/* Returns whether it had anything. */
bool mr_cache_empty(struct endpoint *endpoint);
