/* A rail: one of a lane's links, with the memory registered on it and the operations it holds. */
#pragma once

#include "link.h"

struct lane;

/* A lane may lack either of the first two. */
enum { RAIL_FABRIC, RAIL_LOCAL, RAIL_SELF, RAIL_COUNT };

/* How often a send or read is tried before its error fails the peer. */
enum { RAIL_ATTEMPTS = 8 };

/* A registration, shared by the transfers that lie within it. */
struct pin {
    struct link_pin link;
    uintptr_t base;
    size_t size;
    unsigned access;
    unsigned users;
};

/* An operation that a link holds. `ended` runs exactly once, even if the link closes first. */
struct posted {
    struct link_op op;
    struct list in_rail;
    void (*ended)(struct posted *posted, int status);
    unsigned *share; /* its stream's count of them */
};

struct rail {
    struct link *link;
    struct lane *lane;
    struct list posted;
    size_t posted_count;
    struct pin **lasting; /* regions and pool arenas, sorted by address */
    size_t lasting_count;
    uint64_t refused_arenas; /* a bit for each that the link would not register */
    bool has_stale_reads;    /* a peer ended with reads under way, on a link that streams them */
    bool closed;
};

void rail_init(struct rail *rail, struct lane *lane, struct link *link);
/* Closes the link, and ends its operations with ECLOSED. */
void rail_close(struct rail *rail);
void rail_destroy(struct rail *rail);

/* Finds a lasting registration that covers the range, or makes one for this use alone. *pin is NULL
 * on a link that has no registrations. A failure's reason is in the link's `trouble`. */
int rail_pin(struct rail *rail, const void *data, size_t size, unsigned access, struct pin **pin);
/* The same for memory that no peer reads, which most links need not register. */
int rail_pin_locally(struct rail *rail, const void *data, size_t size, unsigned access,
                     struct pin **pin);
/* NULL is ignored. */
void rail_unpin(struct rail *rail, struct pin *pin);

/* Fails with EEXIST for an overlap. */
int rail_add_region(struct rail *rail, void *base, size_t size, unsigned access);
/* Harmless for one that the rail does not have. */
void rail_remove_region(struct rail *rail, const void *base);
/* Registers the pool arena that holds `block`, if it is not registered yet. */
int rail_add_arena(struct rail *rail, const void *block);

/* A stream may hold no more of the link's transmits than are still free, so that a peer which has
 * stopped polling leaves some for the others. */
static inline bool rail_has_room(const struct rail *rail, unsigned share)
{
    size_t most = rail->link->traits.transmits;
    return most == 0 || share + rail->posted_count < most;
}

static inline void rail_track(struct rail *rail, struct posted *posted, unsigned *share)
{
    list_append(&rail->posted, &posted->in_rail);
    rail->posted_count++;
    posted->share = share;
    ++*share;
}

static inline void rail_end(struct rail *rail, struct posted *posted, int status)
{
    list_remove(&posted->in_rail);
    rail->posted_count--;
    --*posted->share;
    posted->ended(posted, status);
}

static inline struct link_piece pin_piece(const struct pin *pin, void *data, size_t size)
{
    return (struct link_piece){data, size, pin ? pin->link.descriptor : NULL};
}

static inline uint64_t pin_address(const struct pin *pin, const void *data)
{
    return (uintptr_t)data - (pin ? pin->link.origin : 0);
}

static inline uint64_t pin_key(const struct pin *pin)
{
    return pin ? pin->link.key : 0;
}
