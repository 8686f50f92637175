/* The public functions for the origin: they check an operation, and choose its way. */
#include "base/clock.h"
#include "base/error.h"
#include "base/overlap.h"
#include "layers/rma/mapped.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int parcel_remote_open(parcel_port *port, parcel_peer peer, uint32_t channel,
                       const parcel_rkey *rkey, parcel_remote **remote, parcel_error *error)
{
    struct peer *held = NULL;
    int status = rma_open(port, error);
    *remote = NULL;
    if (status < 0 || (status = peers_hold(port->context.peers, peer, &held, error)) < 0)
        return status;
    struct rma *rma = port->rma;
    parcel_remote *made = channel < held->channels ? malloc(sizeof *made) : NULL;
    if (!made) {
        status = channel < held->channels
                     ? fail_plainly(error, PARCEL_ENOMEM)
                     : fail_peer(error, PARCEL_EINVAL, peer,
                                 "there is no channel %" PRIu32 " to peer %" PRIu64, channel, peer);
        peer_drop(held);
        return status;
    }
    *made = (parcel_remote){rma, .peer = held, .channel = channel, .holds = 1};
    memcpy(&made->key, rkey, sizeof made->key);
    native_open(made);
    lock_acquire(&rma->lock);
    mapping_open(made);
    const parcel_window *own =
        peer == port->context.rank ? ids_find(&rma->exposed, made->key.id) : NULL;
    made->own_memory = own ? (uintptr_t)own->memory : 0;
    made->number = ++rma->remotes_opened;
    list_append(&rma->remotes, &made->in_rma);
    lock_release(&rma->lock);
    *remote = made;
    return 0;
}

size_t parcel_remote_size(const parcel_remote *remote)
{
    return remote->key.size;
}

/* ---- Operations ---- */

static IN_LINE int check_pages(const parcel_remote *remote, struct rma_operation *operation,
                               parcel_error *error)
{
    int status = rma_check_access(&remote->key, operation->request.kind, error);
    for (size_t i = 0; status == 0 && i < operation->request.extent_count; i++) {
        const parcel_page *page = &operation->pages[i];
        if ((!page->data && page->size > 0 && operation->request.kind >= RMA_PUT) ||
            __builtin_add_overflow(operation->size, page->size, &operation->size))
            return fail(error, PARCEL_EINVAL, "page %zu has a size but no data, or is too large",
                        i);
        status =
            rma_check_extent(&remote->key, (struct rma_extent){page->offset, page->size}, error);
    }
    return status;
}

/* Returns 1, 0 or ENOMEM. Sources can be in the way only in a window of this port's own. */
static int overlaps(const parcel_remote *remote, const struct rma_operation *operation,
                    bool counts_sources)
{
    struct extents extents;
    bool is_put = operation->request.kind == RMA_PUT;
    if (!extents_begin(&extents, (size_t)operation->request.extent_count << counts_sources))
        return PARCEL_ENOMEM;
    for (size_t i = 0; i < operation->request.extent_count; i++) {
        const parcel_page *page = &operation->pages[i];
        uintptr_t here = (uintptr_t)page->data;
        uintptr_t there = remote->own_memory + page->offset;
        extents_add(&extents, is_put ? there : here, page->size, true);
        if (counts_sources && here != there)
            extents_add(&extents, is_put ? here : there, page->size, false);
    }
    return extents_end_in_overlap(&extents);
}

enum { NEEDS_COPY = 1 };

/* A put whose pages are free on return may overwrite them, as long as it is sent from a copy. */
__attribute__((noinline)) static int
check_apart(const parcel_remote *remote, const struct rma_operation *operation, parcel_error *error)
{
    int result = overlaps(remote, operation, remote->own_memory != 0);
    bool needs_copy = result == 1 && operation->request.kind == RMA_PUT &&
                      !completion_is_wanted(&operation->completion);
    if (needs_copy)
        result = overlaps(remote, operation, false);
    if (result <= 0)
        return result < 0 ? fail_plainly(error, result) : needs_copy ? NEEDS_COPY : 0;
    return fail(error, PARCEL_EINVAL,
                "the place that one page goes to overlaps another, or memory that is being read");
}

/* Only the target knows how its own memory is aligned, unless the window is mapped here. */
static int check_word(const parcel_remote *remote, uint64_t offset, parcel_error *error)
{
    return remote->header ? rma_check_word(&remote->key, remote->memory, offset, error)
                          : rma_check_extent(&remote->key,
                                             (struct rma_extent){offset, sizeof(uint64_t)}, error);
}

static IN_LINE int check(const parcel_remote *remote, struct rma_operation *operation,
                         int timeout_ms, parcel_error *error)
{
    const struct rma_request *request = &operation->request;
    parcel_port *port = remote->rma->port;
    if (!port_may_send(port, timeout_ms))
        return timeout_ms == 0 ? port_check_running(port, error)
                               : port_check_may_block(port, error);
    int status = check_pages(remote, operation, error);
    if (status == 0 && (request->kind < RMA_PUT || request->flags & PARCEL_RMA_COUNT))
        status = check_word(
            remote, request->kind < RMA_PUT ? operation->pages->offset : request->counter, error);
    return status;
}

static IN_LINE int start(parcel_remote *remote, struct rma_operation *operation, int timeout_ms,
                         parcel_error *error)
{
    struct rma_request *request = &operation->request;
    int status = check(remote, operation, timeout_ms, error);
    if (status == 0 && request->kind >= RMA_PUT &&
        unlikely(request->extent_count > 1 || remote->own_memory))
        status = check_apart(remote, operation, error);
    if (status < 0)
        return status;
    if (remote->header && status != NEEDS_COPY && !(request->flags & PARCEL_RMA_NOTIFY))
        return completion_is_wanted(&operation->completion)
                   ? origin_perform_mapped(remote, operation, timeout_ms, error)
                   : mapped_perform(remote, operation, error);
    request->remote = remote->number;
    request->id = remote->key.id;
    request->secret = remote->key.secret;
    size_t least = request->kind == RMA_PUT ? remote->least_native_put : remote->least_native_get;
    return request->kind >= RMA_PUT && operation->size >= least
               ? native_start(remote, operation, timeout_ms, error)
               : origin_send(remote, operation, timeout_ms, error);
}

/* The two ways have an operation each, so that a mapped one's stays in registers. */
static IN_LINE int start_one(parcel_remote *remote, enum rma_kind kind, parcel_page page,
                             int timeout_ms, parcel_error *error)
{
    if (!remote->header || remote->own_memory)
        return start(
            remote,
            &(struct rma_operation){{.kind = (uint16_t)kind, .extent_count = 1}, .pages = &page},
            timeout_ms, error);
    struct rma_operation operation = {{.kind = (uint16_t)kind, .extent_count = 1}, .pages = &page};
    int status = check(remote, &operation, timeout_ms, error);
    return status < 0 ? status : mapped_perform(remote, &operation, error);
}

int parcel_rma_put(parcel_remote *remote, size_t offset, const void *data, size_t size,
                   int timeout_ms, parcel_error *error)
{
    return start_one(remote, RMA_PUT, (parcel_page){without_const(data), size, offset}, timeout_ms,
                     error);
}

int parcel_rma_get(parcel_remote *remote, size_t offset, void *data, size_t size, int timeout_ms,
                   parcel_error *error)
{
    return start_one(remote, RMA_GET, (parcel_page){data, size, offset}, timeout_ms, error);
}

static int start_transfer(parcel_remote *remote, enum rma_kind kind,
                          const parcel_transfer *transfer, int timeout_ms, parcel_error *error)
{
    uint64_t notices = kind == RMA_PUT ? PARCEL_RMA_COUNT | PARCEL_RMA_NOTIFY : 0;
    if (transfer->flags & ~(notices | PARCEL_NOW) || transfer->reserved ||
        transfer->page_count > RMA_MOST_PAGES || (transfer->page_count > 0 && !transfer->pages))
        return fail(error, PARCEL_EINVAL,
                    "a transfer needs an array of up to %d pages and flags that suit it, and must "
                    "be zeroed first",
                    RMA_MOST_PAGES);
    struct rma_operation operation = {{.kind = (uint16_t)kind,
                                       .flags = (uint16_t)(transfer->flags & notices),
                                       .extent_count = (uint32_t)transfer->page_count,
                                       .counter = transfer->counter,
                                       .tag = transfer->tag},
                                      transfer->page_count > 0 ? transfer->pages
                                                               : &(parcel_page){0},
                                      0,
                                      transfer->flags,
                                      transfer->completion};
    return start(remote, &operation, timeout_ms, error);
}

int parcel_rma_put_pages(parcel_remote *remote, const parcel_transfer *transfer, int timeout_ms,
                         parcel_error *error)
{
    return start_transfer(remote, RMA_PUT, transfer, timeout_ms, error);
}

int parcel_rma_get_pages(parcel_remote *remote, const parcel_transfer *transfer, int timeout_ms,
                         parcel_error *error)
{
    return start_transfer(remote, RMA_GET, transfer, timeout_ms, error);
}

int parcel_rma_atomic(parcel_remote *remote, const parcel_atomic *atomic, int timeout_ms,
                      parcel_error *error)
{
    if (atomic->op < PARCEL_FETCH_ADD || atomic->op > PARCEL_COMPARE_SWAP || atomic->reserved)
        return fail(error, PARCEL_EINVAL, "an atomic needs a known op, and must be zeroed first");
    struct rma_operation operation = {
        {.kind = (uint16_t)atomic->op,
         .extent_count = 1,
         .operand = atomic->operand,
         .expected = atomic->expected},
        &(parcel_page){atomic->result, sizeof(uint64_t), atomic->offset},
        .completion = atomic->completion};
    return start(remote, &operation, timeout_ms, error);
}

/* ---- Flush ---- */

static bool has_none_pending(void *remote)
{
    return ((parcel_remote *)remote)->holds == 1;
}

/* The hold keeps another thread's flush from ending before this one's call has been made. */
static int ask_after_small_puts(parcel_remote *remote, int timeout_ms, parcel_error *error)
{
    struct rma_operation ask = {{.remote = remote->number, .kind = RMA_FLUSH},
                                .pages = &(parcel_page){0}};
    remote->holds++;
    int status = atomic_exchange(&remote->has_unflushed_puts, false)
                     ? origin_send(remote, &ask, timeout_ms, error)
                     : 0;
    if (status < 0)
        remote->has_unflushed_puts = true;
    remote->holds--;
    /* No lane's lock follows, so this load must itself come after that store. */
    if (atomic_load(&remote->rma->port->host.sleeping_waiters))
        host_tell_waiters(&remote->rma->port->host);
    return status;
}

/* A thread that spins on a mapped word may be waiting for a peer that needs this port's progress.
 */
static void serve_now_and_then(parcel_remote *remote)
{
    enum { FLUSHES_PER_PASS = 64 };
    unsigned count = atomic_load_explicit(&remote->flushes, memory_order_relaxed) + 1;
    atomic_store_explicit(&remote->flushes, count, memory_order_relaxed);
    if (count % FLUSHES_PER_PASS == 0)
        waiting_pass(&remote->rma->port->waiting, waiting_own_lanes(&remote->rma->port->waiting));
}

int parcel_remote_flush(parcel_remote *remote, int timeout_ms, parcel_error *error)
{
    parcel_port *port = remote->rma->port;
    int status = port_check_may_block(port, error);
    if (status == 0 && remote->header)
        serve_now_and_then(remote);
    if (status == 0 && remote->has_unflushed_puts) {
        uint64_t deadline = deadline_after(timeout_ms);
        status = ask_after_small_puts(remote, timeout_ms, error);
        timeout_ms = milliseconds_until(deadline);
    }
    if (status == PARCEL_EAGAIN ||
        (status == 0 && !has_none_pending(remote) &&
         !waiting_until(&port->waiting, has_none_pending, remote, timeout_ms)))
        return fail_peer(error, PARCEL_ETIMEDOUT, remote->peer->id,
                         "timed out waiting for peer %" PRIu64 " to complete one-sided operations",
                         remote->peer->id);
    atomic_store_explicit(&remote->was_flushed, true, memory_order_relaxed);
    if (status < 0 || likely(!remote->has_failed))
        return status;
    lock_acquire(&remote->rma->lock);
    status = atomic_exchange(&remote->has_failed, false) ? remote->failure.code : 0;
    if (error && status < 0)
        *error = remote->failure;
    lock_release(&remote->rma->lock);
    return status;
}

/* The last flush is only so that the target can forget any refusal. */
void parcel_remote_close(parcel_remote *remote)
{
    if (!remote || remote->rma->port->state == PORT_INHERITED)
        return;
    ask_after_small_puts(remote, 0, NULL);
    origin_drop(remote);
}
