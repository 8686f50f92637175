/* Reads a peer's memory. The fastest way for a large read is to have the peer copy it into the
 * segment's bounce buffers while we copy it out. That needs the peer's progress. So if the peer
 * does not answer, we read its pool through our mapping, and other memory by the kernel's
 * cross-memory attach (CMA). A copy that the peer has already made for us is always read in place.
 */
#include "base/clock.h"
#include "base/error.h"
#include "local/state.h"

#include <errno.h>
#include <sys/mman.h>

#define WORTH_BOUNCING (32 * KIB)
#define LEAST_PATIENCE (50 * MICROSECOND)

enum { MOST_PEERS_TO_BOUNCE = 8 }; /* since each touches its buffers */

static struct local_op *local_op_of(struct link_op *op)
{
    _Static_assert(sizeof(struct local_op) <= sizeof op->provider_context, "it must fit");
    return (struct local_op *)(void *)op->provider_context;
}

static struct link_op *op_at(struct list *node)
{
    return container_of(node, struct link_op, in_link);
}

/* Up to `most` bytes of one segment, from `offset` into the read. */
static struct link_rma segment_from(const struct local_op *read, size_t offset, size_t most)
{
    const struct link_rma *segment = read->segments;
    for (; offset >= segment->local.size; segment++)
        offset -= segment->local.size;
    return (struct link_rma){{(unsigned char *)segment->local.data + offset,
                              min_u64(segment->local.size - offset, most), NULL},
                             segment->address + offset,
                             segment->key};
}

static void finish(struct local *local, struct link_op *op, int cause)
{
    errno = cause;
    local_op_of(op)->status =
        cause ? fail_errno(&local->link.trouble, PARCEL_EFABRIC, "its memory could not be read")
              : 0;
    list_remove(&op->in_link);
    list_append(&local->finished, &op->in_link);
    local->has_reads = local->link.is_disarmed = true;
}

/* ---- With no help from the peer ---- */

/* NULL unless it is all in the peer's pool. A later call may move the mapping. */
static const unsigned char *mapping_of(struct inbound *inbound, uint64_t address, size_t size)
{
    uint64_t offset = address - inbound->hello.pool_address;
    uint64_t pool_size = inbound->hello.pool_size;
    if (!inbound->pool || offset >= pool_size || size > pool_size - offset)
        return NULL;
    if (offset + size > inbound->pool_mapped) {
        uint64_t wanted = min_u64(UINT64_C(1) << log2_ceil(offset + size), pool_size);
        void *moved = mremap(inbound->pool, inbound->pool_mapped, wanted, MREMAP_MAYMOVE);
        if (moved == MAP_FAILED)
            return NULL;
        inbound->pool = moved;
        inbound->pool_mapped = wanted;
    }
    return inbound->pool + offset;
}

static bool copy_across(struct local *local, struct inbound *inbound, const struct iovec *targets,
                        const struct iovec *sources, size_t count, size_t size)
{
    ssize_t got = process_vm_readv(inbound->pid, targets, count, sources, count, 0);
    /* ESRCH is also the answer for a living process whose first thread has ended. */
    if (got < 0 && (errno == EPERM || errno == ENOSYS || errno == EACCES || errno == ESRCH))
        inbound->pid = 0;
    local->link.counters->of[CMA_REFUSALS] += got < 0 && errno == EPERM;
    return inbound->has_crossed = got == (ssize_t)size;
}

/* Copies all that has not been taken. The kernel cannot pin some memory, such as a device's, that
 * its owner can copy. */
static bool copy_rest(struct outbound *outbound, const struct local_op *read)
{
    struct inbound *inbound = outbound->inbound;
    struct iovec targets[LINK_MAX_SEGMENTS];
    struct iovec sources[LINK_MAX_SEGMENTS];
    size_t count = 0;
    size_t crossing = 0;
    for (size_t offset = read->taken; offset < read->size;) {
        struct link_rma next = segment_from(read, offset, SIZE_MAX);
        const unsigned char *mapping = mapping_of(inbound, next.address, next.local.size);
        offset += next.local.size;
        if (mapping) {
            copy_to_share(next.local.data, mapping, next.local.size, false);
            continue;
        }
        if (!inbound->pid)
            return false;
        targets[count] = (struct iovec){next.local.data, next.local.size};
        // NOLINTNEXTLINE(*-int-to-ptr): it is another process's
        sources[count++] = (struct iovec){(void *)(uintptr_t)next.address, next.local.size};
        crossing += next.local.size;
    }
    if (count > 0 && !copy_across(outbound->local, inbound, targets, sources, count, crossing))
        return false;
    outbound->local->link.counters->of[BYTES_READ_CROSSED] += crossing;
    outbound->local->link.counters->of[BYTES_READ_MAPPED] += read->size - read->taken - crossing;
    return true;
}

/* Whether copy_rest would work. If nothing has crossed yet, one byte is tried. */
static bool could_copy(struct outbound *outbound, const struct link_rma *segment)
{
    struct inbound *inbound = outbound->inbound;
    // NOLINTNEXTLINE(*-int-to-ptr): it is another process's
    struct iovec source = {(void *)(uintptr_t)segment->address, 1};
    return inbound->pid && !inbound->has_needed_help &&
           (inbound->has_crossed || mapping_of(inbound, segment->address, 1) ||
            copy_across(outbound->local, inbound, &(struct iovec){&(char){0}, 1}, &source, 1, 1));
}

bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word)
{
    struct inbound *inbound = outbound_at(from)->inbound;
    const unsigned char *mapping = inbound ? mapping_of(inbound, address, sizeof *word) : NULL;
    (void)link, (void)key;
    atomic_thread_fence(memory_order_acquire); /* it must be read after what it vouches for */
    if (mapping)
        memcpy(word, mapping, sizeof *word);
    return mapping != NULL;
}

/* ---- Bouncing ---- */

/* Each costs the peer a cache miss. But nothing overlaps the copies of the first and the last, and
 * a long read needs the peer's cache for its source. */
static size_t next_bounce_size(const struct outbound *outbound, struct link_op *op)
{
    const struct local_op *read = local_op_of(op);
    bool is_followed = op->in_link.next != &outbound->bounced;
    if (outbound->bytes_bounced < BOUNCE_SIZE ||
        (!is_followed && read->size - read->asked <= 2 * BOUNCE_SIZE))
        return BOUNCE_SIZE / 2;
    return is_followed && read->size < MIB ? LONG_BOUNCE_SIZE : BOUNCE_SIZE;
}

static void ask(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    uint32_t before = outbound->bounces_asked;
    list_each (struct link_op, op, &outbound->bounced, in_link) {
        struct local_op *read = local_op_of(op);
        while (read->asked < read->size &&
               outbound->bounces_asked - outbound->bounces_taken < BOUNCES) {
            uint32_t slot = outbound->bounces_asked++ % BOUNCES;
            struct link_rma next = segment_from(read, read->asked, next_bounce_size(outbound, op));
            outbound->bytes_bounced += next.local.size;
            read->asked += next.local.size;
            outbound->bounces[slot] = (struct bounce){op, next.local.data, next.local.size};
            segment->bounce_requests[slot] =
                (struct copy_request){next.address, next.key, next.local.size};
        }
        if (read->asked < read->size)
            break;
    }
    if (outbound->bounces_asked == before)
        return;
    atomic_store_explicit(&segment->bounces_asked, outbound->bounces_asked, memory_order_release);
    bells_ring_if_wanted(outbound);
}

/* The peer must not look at the bytes later, when it may have handed them back to their owner. */
static void give_up_bounces(struct outbound *outbound, const struct link_op *op)
{
    for (uint32_t number = outbound->bounces_taken; number != outbound->bounces_asked; number++) {
        uint32_t slot = number % BOUNCES;
        volatile struct copy_request *request = &outbound->segment->bounce_requests[slot];
        if (outbound->bounces[slot].op != op)
            continue;
        outbound->bounces[slot].op = NULL;
        request->size = 0;
    }
}

static void take_bounce(struct outbound *outbound)
{
    uint32_t slot = outbound->bounces_taken++ % BOUNCES;
    struct bounce bounce = outbound->bounces[slot];
    if (!bounce.op)
        return;
    struct local_op *read = local_op_of(bounce.op);
    bool has_failed = outbound->bounce_answers >> 32 >> slot & 1;
    if (!has_failed)
        copy_chunk(bounce.into, segment_bounce(outbound->segment, slot, bounce.size), bounce.size);
    outbound->local->link.counters->of[BYTES_READ_RELAYED] += bounce.size;
    outbound->local->link.counters->of[BYTES_READ_SHARED] += read->is_shared ? bounce.size : 0;
    read->taken += bounce.size;
    if (!has_failed && read->taken < read->size)
        return;
    give_up_bounces(outbound, bounce.op);
    finish(outbound->local, bounce.op, has_failed ? EFAULT : 0);
}

/* Each look at the peer's count is a cache miss, so it is put off until the last one is used up. */
static bool is_bounce_answered(struct outbound *outbound)
{
    if (outbound->bounces_taken == outbound->bounces_asked)
        return false;
    if (outbound->bounces_taken == (uint32_t)outbound->bounce_answers)
        outbound->bounce_answers =
            atomic_load_explicit(&outbound->segment->bounce_answers, memory_order_acquire);
    return outbound->bounces_taken != (uint32_t)outbound->bounce_answers;
}

/* Returns whether any was answered. */
static bool take_bounces(struct outbound *outbound)
{
    int taken = 0;
    for (; taken < BOUNCES && is_bounce_answered(outbound); taken++) {
        take_bounce(outbound);
        if (outbound->bounces_asked - outbound->bounces_taken <= BOUNCES * 3 / 4)
            ask(outbound);
    }
    return taken > 0;
}

/* A peer that is filling its next buffer is away for a time that goes with the size. Reading its
 * memory would slow that filling down, and so keep it away for good. */
static uint64_t patience_with(const struct outbound *outbound)
{
    const size_t bytes_per_nanosecond = 3;
    return LEAST_PATIENCE + local_op_of(op_at(outbound->bounced.next))->size / bytes_per_nanosecond;
}

static bool advance_bounces(struct outbound *outbound)
{
    if (take_bounces(outbound)) {
        outbound->unanswered_since = 0;
        return true;
    }
    uint64_t now = clock_now();
    if (outbound->unanswered_since == 0)
        outbound->unanswered_since = now;
    if (now - outbound->unanswered_since < patience_with(outbound))
        return false;
    list_each (struct link_op, op, &outbound->bounced, in_link)
        if (copy_rest(outbound, local_op_of(op))) {
            give_up_bounces(outbound, op);
            finish(outbound->local, op, 0);
        } else {
            outbound->inbound->has_needed_help = true;
            outbound->segment->reads_unaided = false;
        }
    outbound->unanswered_since = now;
    return false;
}

/* One that sleeps, or has yet to answer what was taken back from it, is not. */
static bool is_likely_to_answer(struct outbound *outbound)
{
    if (!outbound->segment || outbound->local->outbound_count > MOST_PEERS_TO_BOUNCE ||
        atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed))
        return false;
    if (!list_empty(&outbound->bounced))
        return true;
    take_bounces(outbound);
    return outbound->bounces_taken == outbound->bounces_asked;
}

OUT_OF_LINE static int start_bouncing(struct outbound *outbound, struct link_op *op)
{
    const struct local_op *read = local_op_of(op);
    int status = outbound->segment ? 0 : connections_dial(outbound->local, outbound);
    if (status < 0)
        return status;
    if (list_empty(&outbound->bounced)) {
        outbound->unanswered_since = clock_now();
        outbound->bytes_bounced = 0;
    }
    atomic_store_explicit(&outbound->segment->reads_unaided,
                          read->is_shared && could_copy(outbound, read->segments),
                          memory_order_relaxed);
    list_append(&outbound->bounced, &op->in_link);
    ask(outbound);
    local_await_peer(outbound);
    return 0;
}

int local_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op)
{
    struct outbound *outbound = outbound_at(from);
    struct local_op *read = local_op_of(op);
    (void)link;
    if (!outbound->inbound)
        return PARCEL_EAGAIN;
    *read = (struct local_op){.segments = segments, .size = link_size_of_segments(segments, count)};
    atomic_thread_fence(memory_order_acquire); /* a validity word follows what it vouches for */
    read->is_shared = read->size >= WORTH_BOUNCING && !(segments->key & FILLED_KEY_BIT) &&
                      is_likely_to_answer(outbound);
    if (!read->is_shared && copy_rest(outbound, read))
        return LINK_DONE;
    return start_bouncing(outbound, op);
}

/* ---- Waiting for the peer ---- */

static bool advance_probe(struct outbound *outbound)
{
    struct link_connection *connection = outbound->connection;
    uint32_t taken = atomic_load_explicit(&outbound->segment->cells_taken, memory_order_acquire);
    bool has_moved = taken != connection->delivered;
    connection->delivered = taken;
    outbound->is_probing = (int32_t)(outbound->probed - taken) > 0;
    connection->answers += !outbound->is_probing;
    return has_moved || !outbound->is_probing;
}

bool local_advance_reads(struct local *local, struct link_event *event)
{
    bool has_moved = false;
    list_each (struct outbound, outbound, &local->waiting, in_waiting) {
        has_moved |= outbound->is_probing && advance_probe(outbound);
        has_moved |= !list_empty(&outbound->bounced) && advance_bounces(outbound);
        if (!outbound->is_probing && list_empty(&outbound->bounced))
            list_remove(&outbound->in_waiting);
    }
    struct link_op *op = list_empty(&local->finished) ? NULL : op_at(list_pop(&local->finished));
    *event = (struct link_event){.op = op,
                                 .status = op ? local_op_of(op)->status : 0,
                                 .is_alone = op && list_empty(&local->finished)};
    local->has_reads = !list_empty(&local->waiting) || !list_empty(&local->finished);
    return op || has_moved;
}

void local_abandon_reads(struct outbound *outbound)
{
    list_each (struct link_op, op, &outbound->bounced, in_link) {
        give_up_bounces(outbound, op);
        finish(outbound->local, op, ECANCELED);
    }
    outbound->is_probing = false;
}
