/* One-sided put, get and atomics. The rules at the top of <parcel/parcel.h> hold here too.
 *
 * A target exposes a *window* of its memory, and hands out the window's *rkey* in any parcel. An
 * origin opens that as a *remote*, and operates on it.
 *
 * Order: an operation is *complete* once its bytes are visible at both ends. That is so when its
 * `done` reports success, when a later parcel_remote_flush returns 0, and at the target when a
 * put's notification comes. Until then it has no order with other operations or with parcels.
 * parcel_flush and parcel_barrier do not complete it; parcel_drain does, between ranks.
 *
 * The target must make progress, except where the window has PARCEL_RMA_SHARED, and for the gets
 * and larger puts of a rank on verbs. */
#ifndef PARCEL_RMA_H
#define PARCEL_RMA_H

#include <parcel/parcel.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Both are freed when their port closes, if they have not been before. */
typedef struct parcel_window parcel_window;
typedef struct parcel_remote parcel_remote;

/* Plain bytes. Any peer that has them has the window's access. */
typedef struct parcel_rkey {
    uint64_t opaque[8];
} parcel_rkey;

/* ---- The target ---- */

#define PARCEL_RMA_READ (UINT64_C(1) << 0)
#define PARCEL_RMA_WRITE (UINT64_C(1) << 1)
#define PARCEL_RMA_ATOMIC (UINT64_C(1) << 2)
/* For allocated memory: origins on the local link map it, and operate by their own loads and
 * stores. An origin that is lost or evicted can then write until the window is revoked. */
#define PARCEL_RMA_SHARED (UINT64_C(1) << 3)

/* A callback, for a put with PARCEL_RMA_NOTIFY whose bytes are all in the window. */
typedef void parcel_put_handler(parcel_window *window, parcel_peer origin, uint64_t tag, void *arg);

typedef struct parcel_window_spec {
    void *memory; /* yours; or NULL, to have zeroed memory allocated */
    size_t size;
    uint64_t access;             /* PARCEL_RMA_READ, _WRITE, _ATOMIC and _SHARED */
    parcel_put_handler *handler; /* may be NULL */
    void *arg;
    uint64_t reserved[2];
} parcel_window_spec;

/* Your memory must keep its pages until the window is revoked. A window may be empty. Shared memory
 * must not be given to parcel_register. Fails with EINVAL, ESTATE or ENOMEM. */
PARCEL_MUST_CHECK int parcel_window_expose(parcel_port *port, const parcel_window_spec *spec,
                                           parcel_window **window, parcel_error *error);

void *parcel_window_memory(const parcel_window *window);
parcel_rkey parcel_window_rkey(const parcel_window *window);

/* Blocking. Waits until the 64-bit counter at `offset` has reached `goal` (see PARCEL_RMA_COUNT).
 * Fails as parcel_wait_on does for `origin`, which may be PARCEL_NO_PEER. */
PARCEL_MUST_CHECK int parcel_window_wait(parcel_window *window, size_t offset, uint64_t goal,
                                         parcel_peer origin, int timeout_ms, parcel_error *error);

/* Blocking. Ends all access: once it returns 0, no peer's write lands, not even that of a stopped
 * peer which resumes. The memory keeps its contents. Shared memory may have to be copied, so
 * none of your threads, gets or fetches may write to it until then. After ETIMEDOUT, call again,
 * perhaps after evicting any peer that `error` names, whose transfer is still under way. Also fails
 * with ESTATE or ENOMEM. */
PARCEL_MUST_CHECK int parcel_window_revoke(parcel_window *window, int timeout_ms,
                                           parcel_error *error);

/* Blocking. Revokes the window, and frees it with any memory that was allocated for it. After a
 * failure it is not freed. NULL is ignored. */
int parcel_window_free(parcel_window *window, int timeout_ms, parcel_error *error);

/* ---- The origin ---- */

/* Opens a window of `peer`, with no communication. Its operations use `channel`, so give each busy
 * thread a remote of its own. Fails with EINVAL, ESTATE, ENOMEM or EPEER. */
PARCEL_MUST_CHECK int parcel_remote_open(parcel_port *port, parcel_peer peer, uint32_t channel,
                                         const parcel_rkey *rkey, parcel_remote **remote,
                                         parcel_error *error);

size_t parcel_remote_size(const parcel_remote *remote);

/* Blocking. Returns once none of the remote's operations is pending. It reports the first failure,
 * since the last flush, of an operation that had no `done`. Also fails with ETIMEDOUT or ESTATE. */
PARCEL_MUST_CHECK int parcel_remote_flush(parcel_remote *remote, int timeout_ms,
                                          parcel_error *error);

/* Never blocks, and pending operations go on. NULL is ignored. */
void parcel_remote_close(parcel_remote *remote);

/* The operations below wait only for room in the backlog, as parcel_post does, and fail as it does.
 * They also fail with EINVAL for bytes outside the window or places that overlap, with EREFUSED for
 * a lack of access, and with ENOENT for a window that has been revoked or never was. Any of those
 * three may instead come later, as the operation's outcome. A put that fails later may have written
 * some of its bytes. */

/* Copies `data`, which is free on return. Small puts share packets, as parcels do. */
PARCEL_MUST_CHECK int parcel_rma_put(parcel_remote *remote, size_t offset, const void *data,
                                     size_t size, int timeout_ms, parcel_error *error);

/* Borrows `data` until a flush finds nothing pending. */
PARCEL_MUST_CHECK int parcel_rma_get(parcel_remote *remote, size_t offset, void *data, size_t size,
                                     int timeout_ms, parcel_error *error);

/* Some of your memory, and its place in the window. */
typedef struct parcel_page {
    void *data;
    size_t size;
    size_t offset;
} parcel_page;

/* When a put's bytes are all visible, add 1 to the window's 64-bit word at offset `counter`. */
#define PARCEL_RMA_COUNT (UINT64_C(1) << 8)
/* When they are, run the window's handler with `tag`. This always needs the target's progress. */
#define PARCEL_RMA_NOTIFY (UINT64_C(1) << 9)

typedef struct parcel_transfer {
    const parcel_page *pages; /* the array itself is always free on return */
    size_t page_count;        /* up to 2^24 */
    uint64_t flags;           /* for a put: those two, and PARCEL_NOW */
    size_t counter;
    uint64_t tag;
    parcel_completion completion;
    uint64_t reserved;
} parcel_transfer;

/* With a completion callback the pages are borrowed. With none they are treated as above. */
PARCEL_MUST_CHECK int parcel_rma_put_pages(parcel_remote *remote, const parcel_transfer *transfer,
                                           int timeout_ms, parcel_error *error);
PARCEL_MUST_CHECK int parcel_rma_get_pages(parcel_remote *remote, const parcel_transfer *transfer,
                                           int timeout_ms, parcel_error *error);

typedef enum parcel_atomic_op {
    PARCEL_FETCH_ADD = 1,
    PARCEL_SWAP,
    PARCEL_COMPARE_SWAP
} parcel_atomic_op;

typedef struct parcel_atomic {
    parcel_atomic_op op;
    size_t offset; /* of a 64-bit word whose address is a multiple of 8 */
    uint64_t operand;
    uint64_t expected; /* for PARCEL_COMPARE_SWAP */
    uint64_t *result;  /* gets the word's old value, and is borrowed as for a get; may be NULL */
    parcel_completion completion;
    uint64_t reserved;
} parcel_atomic;

/* It is atomic with those of every origin, on any link, and with the target's own C11 atomics. */
PARCEL_MUST_CHECK int parcel_rma_atomic(parcel_remote *remote, const parcel_atomic *atomic,
                                        int timeout_ms, parcel_error *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
