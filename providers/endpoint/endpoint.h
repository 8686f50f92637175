/* An endpoint is a link, with the memory that is registered on it and the operations that it holds.
 */
#pragma once

#include "base/cache.h"
#include "base/log.h"
#include "link.h"

/* A registration, shared by the transfers that lie within it. */
struct mr {
    struct link_mr link;
    uintptr_t base;
    size_t size;
    unsigned access;
    unsigned users;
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
/* Finds a lasting registration that covers the range, or makes one for this use alone. `*mr` is
 * NULL on a link that has no registrations. A failure's reason is in the link's `trouble`. */
int endpoint_register(struct endpoint *endpoint, const void *data, size_t size, unsigned access,
                      struct mr **mr);
/* For one guest to read. It is never a lasting one, whose key would open much else. */
int endpoint_register_for_guest(struct endpoint *endpoint, const void *data, size_t size,
                                uint64_t guest, struct mr **mr);
/* For memory that no peer reads, which most links need not register. */
int endpoint_register_local(struct endpoint *endpoint, const void *data, size_t size,
                            unsigned access, struct mr **mr);
/* Whether sending from there would take a call into the kernel, which costs more than a copy. */
bool endpoint_would_pin(const struct endpoint *endpoint, const void *data, size_t size);
/* NULL is ignored. */
void endpoint_deregister(struct endpoint *endpoint, struct mr *mr);
/* Fails with EEXIST for an overlap. */
int endpoint_add_region(struct endpoint *endpoint, void *base, size_t size, unsigned access);
/* Harmless for one that the endpoint does not have. */
void endpoint_remove_region(struct endpoint *endpoint, const void *base, size_t size);
/* Registers the pool arena that holds `block`, if it is not registered yet. */
int endpoint_add_arena(struct endpoint *endpoint, const void *block);

static inline struct link_piece mr_piece(const struct mr *mr, void *data, size_t size)
{
    return (struct link_piece){data, size, mr ? mr->link.descriptor : NULL};
}
