/* What the files of a link of several rails share. link.c opens it and carries packets. */
#pragma once

#include "base/lock.h"
#include "rails/rails.h"

enum { DIRECTORY_BUCKETS = 128, BUCKET_ENTRIES = 4, MAX_STRIPES = 128 };

/* Each NIC has its own key for a region, and a parcel names only the home's. A peer finds the
 * others by reading one bucket of the owner's directory. They are stored XOR the home's key, so
 * that they are of no use without it. */
struct directory_entry {
    uint64_t tag;           /* part of a hash of the home's key */
    uint64_t address, size; /* a size of 0 marks a free entry */
    uint64_t keys[MAX_RAILS];
};

struct bucket {
    struct directory_entry entries[BUCKET_ENTRIES];
};

struct region {
    struct list in_link;
    struct directory_entry *entry; /* or NULL */
    struct link_mr on[MAX_RAILS];  /* with no handle on a rail that does not need it */
};

/* One of our rails, and one of the peer's. */
struct path {
    uint8_t ours, theirs;
    bool is_down;
    unsigned stripes;  /* in flight */
    uint64_t moved_at; /* roughly when one last ended, or the first began */
    uint64_t address;  /* on our rail */
};

/* The link's address for a peer is a pointer to one. */
struct rails_peer {
    struct list in_link;
    struct path *home;     /* leads to its home */
    struct path *own_home; /* the one by which it comes to ours */
    uint64_t directory_address, directory_key;
    bool is_abandoned;
    size_t path_count;
    struct path paths[MAX_RAILS];
};

/* A read, put or get that was given a rail by its load. */
struct stripe {
    struct link_op op;
    struct link_op *core_op;
    struct list in_link; /* while it is free, or waits to be posted */
    struct rails_peer *peer;
    struct path *path;
    struct link_rma segment;              /* as the core gave it */
    uint64_t key;                         /* for `path` */
    bool is_looking_up;                   /* its key */
    bool needs_confirming, is_confirming; /* a put, by a get of its last byte */
    struct bucket bucket;
};

struct rails {
    struct link link;
    struct link *rails[MAX_RAILS];
    unsigned count, home;
    unsigned turn;                 /* the idle rail that was polled last */
    unsigned due;                  /* a bit for each that the next poll must visit */
    unsigned in_flight[MAX_RAILS]; /* operations */
    struct list peers, free_stripes, waiting_stripes;
    struct lock lock; /* for the regions and the directory */
    struct list regions;
    struct link_mr directory_mr, stripes_mr;
    struct bucket directory[DIRECTORY_BUCKETS];
    struct stripe stripes[MAX_STRIPES];
};

static inline struct rails *rails_of(struct link *link)
{
    return container_of(link, struct rails, link);
}

static inline struct rails_peer *rails_peer_at(uint64_t address)
{
    return (struct rails_peer *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from resolve
}

/* Passes on what a call has left in a rail, and returns its status. */
static inline int rails_after(struct rails *rails, unsigned rail, int status)
{
    rails->link.is_disarmed |= rails->rails[rail]->is_disarmed;
    if (unlikely(status < 0 && status != PARCEL_EAGAIN))
        rails->link.trouble = rails->rails[rail]->trouble;
    return status;
}

/* The same for a call that takes an operation. */
static inline int rails_after_post(struct rails *rails, unsigned rail, int status)
{
    rails->in_flight[rail] += status == 0;
    return rails_after(rails, rail, status);
}

/* ---- peers.c: names, and the paths between two links' rails ---- */

/* Fills in the link's name. Fails if its rails' names do not fit. */
int rails_write_name(struct rails *rails);

int rails_resolve(struct link *link, const struct link_peer *far, uint64_t *address);
void rails_forget(struct link *link, uint64_t address);
void rails_abandon(struct link *link, uint64_t address);
void rails_fail_over(struct link *link, uint64_t address, uint64_t patience);
void rails_begin_epoch(struct link *link, uint64_t address, uint32_t epoch);
/* No more stripes take it. */
void rails_give_up_path(struct rails *rails, struct path *path);

/* ---- regions.c: memory that is registered on several rails ---- */

int rails_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr,
                   parcel_error *error);
void rails_deregister(struct link *link, struct link_mr *mr);

/* Gives a piece its descriptor for one rail, in place of the one from rails_register. */
void rails_describe_piece(const struct rails *rails, unsigned rail, struct link_piece *piece);

/* The index of a key's bucket in its owner's directory. */
size_t directory_bucket_of(uint64_t home_key);
/* The key of `segment` on one of its owner's rails. False if the bucket does not say. */
bool directory_find_key(const struct bucket *bucket, const struct link_rma *segment, unsigned rail,
                        uint64_t *key);

/* ---- stripes.c: reads, puts and gets, of which the long ones are spread over the rails ---- */

int rails_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op);
/* Takes a stripe's event from its rail, and returns the one for the core. */
struct link_event stripe_ended(struct rails *rails, struct stripe *stripe, int status);
/* Posts the stripes that wait. Returns whether one has failed, with its event. */
bool stripes_post_waiting(struct rails *rails, struct link_event *failure);
