/* Puts and gets, on a slice of a window that one worker has to itself. */
#pragma once

#include "loans.h"

#include <parcel/rma.h>

/* A window starts with words for atomics, of which the first is a counter. Slices follow. */
enum { COUNTER_OFFSET = 0, SLICES_OFFSET = 4096 };

/* A worker's slice of some window. */
struct view {
    parcel_remote *remote;
    parcel_peer peer;
    size_t offset, size;
    unsigned char *mirror; /* what the slice holds, once the worker's puts are complete */
    uint32_t excuses;
    bool is_bulky; /* every transfer is large, and so is under way for long */
};

/* Every window is made here. `memory` is zeroed, or NULL for the library's. Returns NULL only on a
 * rank that is lost. */
parcel_window *expose(void *memory, size_t size, parcel_put_handler *handler);
/* Fills in the remote. Returns false if the peer is lost. */
bool view_open(struct view *view, uint32_t channel, const parcel_rkey *rkey);

/* Each of these returns the outcome, once the operation has one. With PARCEL_RMA_NOTIFY in `flags`,
 * the put's tag is the tag_of the slice. */
int put_something(struct view *view, uint64_t flags, unsigned worker);
int get_something(struct view *view);
/* Ends the loan of an operation whose start gave `status`. */
int complete(const struct view *view, struct loan *loan, bool has_completion, int status,
             parcel_error *error);

/* A checksum of the slice, whose remainder by WORKERS is `worker`. */
uint64_t tag_of(const void *slice, size_t size, unsigned worker);
