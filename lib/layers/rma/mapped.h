/* Loads and stores on a window that is mapped here. They are inline, so that a caller which knows
 * its kind of operation pays for no other. The rare ways get copies, so that it stays in registers.
 */
#pragma once

#include "layers/rma/state.h"

#include <string.h>

/* A call would cost as much as the rest of a word's put. */
static IN_LINE void mapped_move(void *to, const void *from, size_t size)
{
    if (size == sizeof(uint64_t))
        memmove(to, from, sizeof(uint64_t));
    else if (size > 0)
        memmove(to, from, size);
}

static IN_LINE void mapped_store(parcel_remote *remote, const struct rma_operation *operation)
{
    const struct rma_request *request = &operation->request;
    const parcel_page *page = operation->pages;
    if (request->kind < RMA_PUT) {
        uint64_t old = rma_apply(remote->memory + page->offset, request->kind, request->operand,
                                 request->expected);
        if (page->data)
            memcpy(page->data, &old, sizeof old);
        return;
    }
    for (; page < operation->pages + request->extent_count; page++)
        mapped_move(remote->memory + page->offset, page->data, page->size);
    if (!(request->flags & PARCEL_RMA_COUNT))
        return;
    /* So that the target never counts a put of which its copy has only part. */
    atomic_thread_fence(memory_order_seq_cst);
    if (remote->header->is_open)
        rma_apply(remote->memory + request->counter, RMA_FETCH_ADD, 1, 0);
}

/* Returns whether the window was still open afterwards, so that the target has seen all of it. */
static IN_LINE bool mapped_load_and_store(parcel_remote *remote,
                                          const struct rma_operation *operation)
{
    struct rma_header *header = remote->header;
    if (operation->request.kind == RMA_GET) {
        for (size_t i = 0; i < operation->request.extent_count; i++)
            mapped_move(operation->pages[i].data, remote->memory + operation->pages[i].offset,
                        operation->pages[i].size);
        atomic_thread_fence(memory_order_acquire);
        return header->is_open;
    }
    if (!remote->is_busy) {
        struct rma_operation copy = *operation;
        mapping_store_as_writer(remote, &copy);
    } else if (likely(header->is_open)) {
        mapped_store(remote, operation);
        if (operation->request.kind == RMA_PUT)
            atomic_thread_fence(memory_order_seq_cst);
    }
    cpu_fence_after_atomic();
    if (unlikely(header->waiters > 0)) {
        struct rma_operation copy = *operation;
        mapping_wake_if_awaited(remote, &copy);
    }
    return header->is_open;
}

/* The operation has been checked. */
static IN_LINE int mapped_perform(parcel_remote *remote, const struct rma_operation *operation,
                                  parcel_error *error)
{
    if (unlikely(!peer_lives(remote->peer)))
        return peer_explain_status(remote->peer, error);
    if (unlikely(!remote->header->is_open))
        return rma_refuse_stale(error);
    return mapped_load_and_store(remote, operation) ? 0 : rma_refuse_stale(error);
}
