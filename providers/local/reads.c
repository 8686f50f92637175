/* Reads a peer's memory in the first of three ways that is open: from our mapping of its pool, by
 * the kernel's copy (both in sources.h), or through a bounce buffer (bounces.h). */
#include "local/reads.h"

#include "base/clock.h"
#include "local/bounces.h"
#include "local/pipeline.h"
#include "local/shared_copy.h"
#include "local/sources.h"

#include <string.h>

#define WORTH_SHARING_CMA (24 * KIB)
#define WORTH_SHARING_MAPPED (256 * KIB)

bool reads_advance(struct local *local)
{
    bool got_on = false;
    list_each (node, &local->reading) {
        struct outbound *outbound = container_of(node, struct outbound, in_reading);
        got_on |= outbound->shared_copy.op && shared_copy_advance(outbound);
        bool has_moved = bounces_advance(outbound);
        got_on |=
            (!list_empty(&outbound->bounced) && pipeline_watch(outbound, has_moved)) || has_moved;
        if (!outbound->shared_copy.op && list_empty(&outbound->bounced))
            list_remove(node);
    }
    return got_on;
}

static int read_unshared(struct outbound *outbound, struct read_part whole, struct link_op *op)
{
    struct inbound *inbound = outbound->inbound;
    int cause = sources_copy(inbound, whole);
    /* ESRCH is also the answer for a living process whose first thread has ended. */
    if (cause == EPERM || cause == ENOSYS || cause == EACCES || cause == ESRCH)
        inbound->pid = 0;
    if (cause == EPERM)
        local_count(outbound->local, CMA_REFUSALS, 1);
    /* The kernel cannot pin some memory, such as a device's, that its owner can copy. */
    return cause == 0 ? LINK_DONE : bounces_read(outbound, whole, op);
}

int local_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op)
{
    struct outbound *outbound = outbound_at(from);
    struct inbound *inbound = outbound->inbound;
    struct read_part whole = {segments, count, 0, link_size_of_segments(segments, count)};
    if (!inbound)
        return PARCEL_EAGAIN;
    /* A validity word must be read after what it vouches for. */
    atomic_thread_fence(memory_order_acquire);
    bool is_mapped = sources_are_mapped(inbound, segments, count);
    if (!is_mapped && !inbound->pid)
        return bounces_read(outbound, whole, op);
    bool has_choice = !is_mapped && inbound->cma_works && whole.to >= WORTH_A_PIPELINE;
    if (has_choice && pipeline_is_next(outbound)) {
        int status = bounces_read(outbound, whole, op);
        local_op_of(op)->segments = segments;
        local_op_of(op)->segment_count = count;
        return status;
    }
    bool is_worth_sharing = is_mapped ? whole.to >= WORTH_SHARING_MAPPED
                                      : whole.to >= WORTH_SHARING_CMA && inbound->cma_works;
    if (is_worth_sharing && shared_copy_is_possible(outbound, whole.to)) {
        uint64_t began = has_choice ? clock_now() : 0;
        shared_copy_read(outbound, whole, is_mapped, op);
        if (has_choice)
            pipeline_time(outbound, false, whole.to, clock_now() - began);
        local_count(local_of(link), is_mapped ? BYTES_READ_MAPPED : BYTES_READ_CROSSED, whole.to);
        return 0;
    }
    int status = read_unshared(outbound, whole, op);
    if (status == LINK_DONE) {
        inbound->cma_works |= !is_mapped;
        local_count(local_of(link), is_mapped ? BYTES_READ_MAPPED : BYTES_READ_CROSSED, whole.to);
    }
    return status;
}

bool local_read_now(struct link *link, uint64_t from, const struct link_rma *segment)
{
    struct inbound *inbound = outbound_at(from)->inbound;
    size_t size = segment->local.size;
    if (!inbound || size >= WORTH_SHARING_MAPPED || size > link->traits.read_size)
        return false;
    const unsigned char *mapping = sources_mapping(inbound, segment->address, size);
    if (mapping)
        memcpy(segment->local.data, mapping, size);
    else if (size >= WORTH_SHARING_CMA || !inbound->pid ||
             sources_copy(inbound, (struct read_part){segment, 1, 0, size}) != 0)
        return false;
    local_count(local_of(link), mapping ? BYTES_READ_MAPPED : BYTES_READ_CROSSED, size);
    return true;
}

bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word)
{
    struct inbound *inbound = outbound_at(from)->inbound;
    const unsigned char *mapping = inbound ? sources_mapping(inbound, address, sizeof *word) : NULL;
    (void)link, (void)key;
    atomic_thread_fence(memory_order_acquire); /* as for a read */
    if (mapping)
        memcpy(word, mapping, sizeof *word);
    return mapping != NULL;
}
