/* The public functions for the target's windows. */
#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"
#include "layers/rma/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LARGEST_WINDOW (UINT64_C(1) << 56)
#define SMALLEST_SPARSE (64 * MIB) /* which may be larger than the heap would allow */

static void *map_sparse(size_t size)
{
    void *block = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return block == MAP_FAILED ? NULL : block;
}

/* With the lock held. It is zeroed, and untouched until it is used. */
static int allocate_memory(parcel_window *window, parcel_error *error)
{
    size_t size = window->key.size;
    if (window->key.access & PARCEL_RMA_SHARED && size > 0 && segments_place(window))
        return 0;
    size_t alignment = size < rma_page_size() ? CACHE_LINE : rma_page_size();
    unsigned char *block = size < SMALLEST_SPARSE ? calloc(1, size + alignment) : map_sparse(size);
    if (!block)
        return fail_errno(error, PARCEL_ENOMEM, "cannot allocate the window");
    window->allocation = block;
    window->memory = block + -(uintptr_t)block % alignment;
    return 0;
}

static int add(struct rma *rma, parcel_window *window, parcel_error *error)
{
    int status = random_take(&(struct random){0}, &window->key.secret, error);
    lock_acquire(&rma->lock);
    if (status == 0 && (window->key.id = ids_add(&rma->exposed, window)) == 0)
        status = fail_plainly(error, PARCEL_ENOMEM);
    if (status == 0 && !window->memory && (status = allocate_memory(window, error)) < 0)
        ids_remove(&rma->exposed, window->key.id);
    if (status == 0)
        list_append(&rma->windows, &window->in_rma);
    lock_release(&rma->lock);
    return status;
}

int parcel_window_expose(parcel_port *port, const parcel_window_spec *spec, parcel_window **window,
                         parcel_error *error)
{
    *window = NULL;
    if (spec->size > LARGEST_WINDOW || !(spec->access & RMA_ALL_ACCESS) ||
        spec->access & ~(RMA_ALL_ACCESS | PARCEL_RMA_SHARED) || spec->reserved[0] ||
        spec->reserved[1])
        return fail(
            error, PARCEL_EINVAL,
            "a window needs a possible size and some access, and its spec must be zeroed first");
    if (spec->memory && spec->access & PARCEL_RMA_SHARED)
        return fail(error, PARCEL_EINVAL, "only memory that the library allocates can be shared");
    int status = rma_open(port, error);
    if (status < 0)
        return status;
    parcel_window *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    *made = (parcel_window){port->rma, .key = {.size = spec->size, .access = spec->access},
                            .memory = spec->memory, .handler = spec->handler, .arg = spec->arg};
    list_init(&made->uses);
    list_init(&made->holders);
    if ((status = add(port->rma, made, error)) < 0) {
        free(made);
        return status;
    }
    keys_offer(made);
    *window = made;
    return 0;
}

void *parcel_window_memory(const parcel_window *window)
{
    return window->memory;
}

parcel_rkey parcel_window_rkey(const parcel_window *window)
{
    parcel_rkey rkey;
    memcpy(&rkey, &window->key, sizeof rkey);
    return rkey;
}

struct goal {
    const _Atomic uint64_t *counter;
    uint64_t value;
};

static bool is_reached(void *arg)
{
    const struct goal *goal = arg;
    return *goal->counter >= goal->value;
}

static void ask_to_be_woken(parcel_window *window, size_t offset)
{
    struct rma_header *header = window->header;
    lock_acquire(&window->rma->lock);
    header->awaited = header->waiters == 0 || header->awaited == offset ? offset : RMA_ANY_WORD;
    header->waiters++;
    lock_release(&window->rma->lock);
}

int parcel_window_wait(parcel_window *window, size_t offset, uint64_t goal, parcel_peer origin,
                       int timeout_ms, parcel_error *error)
{
    parcel_port *port = window->rma->port;
    int status = port_check_may_block(port, error);
    if (status < 0 || (status = rma_check_word(&window->key, window->memory, offset, error)) < 0)
        return status;
    struct goal wanted = {(void *)(window->memory + offset), goal};
    if (window->header)
        ask_to_be_woken(window, offset);
    status = parcel_wait_on(port, &origin, origin != PARCEL_NO_PEER, is_reached, &wanted,
                            timeout_ms, error);
    if (window->header)
        window->header->waiters--;
    if (status == PARCEL_ETIMEDOUT)
        fail_peer(error, status, origin,
                  "timed out with the window's counter at %" PRIu64 " of %" PRIu64, *wanted.counter,
                  goal);
    return status;
}

static parcel_peer first_user(parcel_window *window)
{
    lock_acquire(&window->rma->lock);
    parcel_peer user = list_empty(&window->uses)
                           ? PARCEL_NO_PEER
                           : container_of(window->uses.next, struct use, in_window)->origin;
    lock_release(&window->rma->lock);
    return user;
}

static bool is_unused(void *window)
{
    return first_user(window) == PARCEL_NO_PEER;
}

/* It waits even after parcel_stop, since a server revokes its windows as it shuts down. */
static int close_to_peers(parcel_window *window, int timeout_ms, parcel_error *error)
{
    struct rma *rma = window->rma;
    int status = port_check_may_block(rma->port, error);
    if (status < 0)
        return status;
    lock_acquire(&rma->lock);
    if (ids_find(&rma->exposed, window->key.id) == window)
        ids_remove(&rma->exposed, window->key.id);
    lock_release(&rma->lock);
    if (window->header)
        window->header->is_open = false;
    atomic_thread_fence(memory_order_seq_cst); /* before any copy; see mapped.h */
    waiting_until(&rma->port->waiting, is_unused, window, timeout_ms);
    parcel_peer user = first_user(window);
    keys_take_back(window, timeout_ms == 0 ? 0 : 1);
    return user == PARCEL_NO_PEER ? 0
                                  : fail_peer(error, PARCEL_ETIMEDOUT, user,
                                              "timed out waiting for a transfer of peer %" PRIu64
                                              " to leave the window",
                                              user);
}

int parcel_window_revoke(parcel_window *window, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    int status = close_to_peers(window, timeout_ms, error);
    return status < 0 || !window->segment ? status : segments_withdraw(window, deadline, error);
}

void rma_destroy_window(parcel_window *window)
{
    lock_acquire(&window->rma->lock);
    list_remove(&window->in_rma);
    if (window->segment)
        segments_remove(window);
    else if (window->key.size < SMALLEST_SPARSE)
        free(window->allocation);
    else if (window->allocation)
        munmap(window->allocation, window->key.size);
    lock_release(&window->rma->lock);
    free(window);
}

int parcel_window_free(parcel_window *window, int timeout_ms, parcel_error *error)
{
    int status = window ? close_to_peers(window, timeout_ms, error) : 0;
    if (window && status == 0)
        rma_destroy_window(window);
    return status;
}
