/* Reads a peer's memory, in the first of three ways that is open:
 *
 *   mapped    from its pool, with memcpy
 *   crossed   with process_vm_readv
 *   bounced   the peer copies it into the segment, piece by piece, and we copy it out
 *
 * In the first two, the peer is offered about half, to write with process_vm_writev. */
#include "local/reads.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "local/connections.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#define WORTH_SHARING_CMA (24 * KIB)
#define WORTH_SHARING_MAPPED (256 * KIB)
#define WORTH_A_BELL (512 * KIB)
#define TIME_BETWEEN_CHECKS (20 * MILLISECOND) /* on a helper that has not finished */
#define TIME_TO_REVOKE (10 * SECOND)
enum { SLICES = 64, MOST_EXTRA_SLICES = 24, READS_PER_TIMING = 7 };

static void count(struct local *local, enum counter counter, size_t bytes)
{
    local->link.counters->of[counter] += bytes;
}

/* Returns 0 or an errno. */
static int cma_read(pid_t pid, void *into, struct copy_request request)
{
    struct iovec from = {(void *)(uintptr_t)request.address, request.size}; // NOLINT(*-int-to-ptr)
    ssize_t got = process_vm_readv(pid, &(struct iovec){into, request.size}, 1, &from, 1, 0);
    return got == (ssize_t)request.size ? 0 : got < 0 ? errno : EFAULT;
}

/* NULL unless it is all in the peer's pool. */
static const unsigned char *mapping_of(const struct inbound *inbound, struct copy_request request)
{
    uint64_t offset = request.address - inbound->pool_address;
    return offset < inbound->pool_size && request.size <= inbound->pool_size - offset
               ? inbound->pool + offset
               : NULL;
}

/* Returns 0 or an errno. */
static int copy_unshared(const struct outbound *outbound, void *into, struct copy_request request)
{
    const unsigned char *mapping =
        outbound->inbound ? mapping_of(outbound->inbound, request) : NULL;
    if (!mapping)
        return cma_read(outbound->shared_copy.pid, into, request);
    memcpy(into, mapping, request.size);
    return 0;
}

static int explain(struct local *local, int cause)
{
    errno = cause;
    return fail_errno(&local->link.trouble, PARCEL_EFABRIC, "its memory could not be read");
}

static void await_peer(struct local *local, struct outbound *outbound)
{
    list_append_once(&local->reading, &outbound->in_reading);
    local->link.is_disarmed = true;
}

/* ---- Sharing a read ---- */

static enum shared_copy_phase phase_of(const struct outbound *outbound)
{
    return atomic_load_explicit(&outbound->segment->shared_copy_state, memory_order_acquire) &
           SHARED_COPY_PHASE_MASK;
}

static bool may_share_copy(struct outbound *outbound, size_t size)
{
    struct shared_copy *shared_copy = &outbound->shared_copy;
    if (!outbound->inbound->pid || !outbound->segment || shared_copy->op ||
        shared_copy->is_forbidden || !outbound->inbound->shares_pids ||
        (shared_copy->is_out && phase_of(outbound) == SHARED_COPY_TAKEN))
        return false;
    shared_copy->is_out = false;
    return size >= WORTH_A_BELL ||
           !atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed);
}

/* Returns the state that it wrote. */
static uint64_t request_shared_copy(struct outbound *outbound, void *into,
                                    struct copy_request request)
{
    struct shared_copy *shared_copy = &outbound->shared_copy;
    struct segment *segment = outbound->segment;
    *shared_copy = (struct shared_copy){.into = into,
                                        .request = request,
                                        .pid = outbound->inbound->pid,
                                        .serial = shared_copy->serial + SHARED_COPY_PHASE_MASK + 1,
                                        .is_out = true};
    segment->shared_copy = request;
    segment->shared_copy_target = (struct iovec){into, request.size};
    segment->shared_copy_at = clock_roughly_now();
    atomic_store_explicit(&segment->shared_copy_state, shared_copy->serial | SHARED_COPY_OPEN,
                          memory_order_release);
    return shared_copy->serial | SHARED_COPY_OPEN;
}

static bool read_thread_file(pid_t pid, pid_t thread, const char *name, char text[static 128])
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", pid, thread, name);
    return file_read_text(path, text, 128);
}

/* A thread stops, for a signal or a debugger, only outside a system call. One that is frozen with
 * its cgroup shows as blocked in none, or in another. */
static bool is_halted(pid_t pid, pid_t thread)
{
    char facts[128];
    if (read_thread_file(pid, thread, "syscall", facts) && facts[0] != 'r' &&
        strtol(facts, NULL, 10) != SYS_process_vm_writev)
        return true;
    const char *name_end =
        read_thread_file(pid, thread, "stat", facts) ? strrchr(facts, ')') : NULL;
    if (name_end && name_end[1] && name_end[2])
        return strchr("TtZX", name_end[2]);
    return tgkill(pid, thread, 0) != 0 && errno != EPERM;
}

/* The helper's call takes its target from the segment as it enters the kernel. So once the target
 * is empty, a helper that is halted has either written all or will write nothing. */
static bool revoke_shared_copy(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    __atomic_store_n(&segment->shared_copy_target.iov_len, 0, __ATOMIC_SEQ_CST);
    uint64_t state = atomic_load(&segment->shared_copy_state);
    return (state & SHARED_COPY_PHASE_MASK) != SHARED_COPY_TAKEN ||
           is_halted(outbound->shared_copy.pid, (pid_t)(state >> 32));
}

void reads_revoke(struct outbound *outbound)
{
    uint64_t deadline = outbound->shared_copy.op ? clock_now() + TIME_TO_REVOKE : 0;
    while (outbound->shared_copy.op && !revoke_shared_copy(outbound) && clock_now() < deadline)
        sched_yield();
}

/* Whatever the helper has not done is done here. */
static void settle_shared_copy(struct local *local, struct outbound *outbound, struct link_op *op)
{
    struct shared_copy *shared_copy = &outbound->shared_copy;
    enum shared_copy_phase phase = phase_of(outbound);
    int cause = local_op_of(op)->status;
    if (cause == 0 && phase != SHARED_COPY_DONE)
        cause = copy_unshared(outbound, shared_copy->into, shared_copy->request);
    if (phase == SHARED_COPY_DONE)
        count(local, BYTES_READ_SHARED, shared_copy->request.size);
    if (cause != 0 && outbound->inbound)
        outbound->inbound->cma_works = false; /* so that the next attempt can fall back */
    shared_copy->is_forbidden = phase == SHARED_COPY_FORBIDDEN;
    shared_copy->op = NULL;
    local_finish(local, op, cause ? explain(local, cause) : 0);
}

static bool advance_shared_copy(struct local *local, struct outbound *outbound)
{
    struct shared_copy *shared_copy = &outbound->shared_copy;
    if (phase_of(outbound) == SHARED_COPY_TAKEN) {
        if (clock_roughly_now() < shared_copy->check_at)
            return false;
        shared_copy->check_at = clock_roughly_now() + TIME_BETWEEN_CHECKS;
        if (!revoke_shared_copy(outbound))
            return false;
    }
    settle_shared_copy(local, outbound, shared_copy->op);
    return true;
}

/* Whoever ended first gets a slice more next time. */
static void rebalance(int *extra_slices, enum shared_copy_phase helpers_phase)
{
    if (helpers_phase == SHARED_COPY_TAKEN && *extra_slices < MOST_EXTRA_SLICES)
        ++*extra_slices;
    else if (helpers_phase == SHARED_COPY_DONE && *extra_slices > -MOST_EXTRA_SLICES)
        --*extra_slices;
}

/* We take half, and `extra_slices` more. */
static void read_shared(struct local *local, struct outbound *outbound, unsigned char *into,
                        struct copy_request request, int *extra_slices, struct link_op *op)
{
    size_t share = request.size / SLICES * (size_t)(SLICES / 2 + *extra_slices);
    /* No cache line of the target is written by both. */
    size_t ours = round_up((uintptr_t)into + share, CACHE_LINE) - (uintptr_t)into;
    uint64_t open = request_shared_copy(
        outbound, into + ours,
        (struct copy_request){request.address + ours, request.key, request.size - ours});
    if (request.size >= WORTH_A_BELL)
        connections_ring_if_wanted(outbound);
    uint64_t start = clock_now();
    local_op_of(op)->status =
        copy_unshared(outbound, into, (struct copy_request){request.address, request.key, ours});
    if (!atomic_compare_exchange_strong(&outbound->segment->shared_copy_state, &open,
                                        SHARED_COPY_NONE)) {
        rebalance(extra_slices, open & SHARED_COPY_PHASE_MASK);
        /* It should end about when ours did, and the next read can then be shared too. */
        uint64_t deadline = clock_now();
        for (deadline += deadline - start;
             phase_of(outbound) == SHARED_COPY_TAKEN && clock_now() < deadline;)
            cpu_relax();
    }
    outbound->shared_copy.op = op;
    outbound->shared_copy.check_at = clock_roughly_now() + TIME_BETWEEN_CHECKS;
    if (!advance_shared_copy(local, outbound))
        await_peer(local, outbound);
}

/* ---- Bounced reads ---- */

static void ask_for_bounces(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    uint32_t before = outbound->bounces_asked;
    list_each (node, &outbound->bounced) {
        struct link_op *op = container_of(node, struct link_op, in_link);
        struct local_op *read = local_op_of(op);
        while (read->unasked.size > 0 &&
               outbound->bounces_asked - outbound->bounces_taken < BOUNCES) {
            uint32_t slot = outbound->bounces_asked++ % BOUNCES;
            size_t size = min_u64(read->unasked.size, BOUNCE_SIZE);
            outbound->bounces[slot] = (struct bounce){op, read->into, size};
            segment->bounce_requests[slot] =
                (struct copy_request){read->unasked.address, read->unasked.key, size};
            read->into += size;
            read->unasked.address += size;
            read->unasked.size -= size;
        }
        if (read->unasked.size > 0)
            break;
    }
    if (outbound->bounces_asked == before)
        return;
    atomic_store_explicit(&segment->bounces_asked, outbound->bounces_asked, memory_order_release);
    connections_ring_if_wanted(outbound);
}

static void take_bounce(struct local *local, struct outbound *outbound)
{
    uint32_t slot = outbound->bounces_taken++ % BOUNCES;
    const struct bounce *bounce = &outbound->bounces[slot];
    if (!bounce->op)
        return;
    struct local_op *read = local_op_of(bounce->op);
    if (outbound->segment->bounce_succeeded[slot])
        memcpy(bounce->into, outbound->segment->bounces[slot], bounce->size);
    else
        read->status = explain(local, EFAULT);
    count(local, BYTES_READ_RELAYED, bounce->size);
    read->awaited -= bounce->size;
    if (read->awaited == 0) {
        list_remove(&bounce->op->in_link);
        local_finish(local, bounce->op, read->status);
    }
}

static bool advance_bounces(struct local *local, struct outbound *outbound)
{
    int taken = 0;
    for (; taken < BOUNCES && outbound->bounces_taken != outbound->bounces_asked &&
           outbound->bounces_taken !=
               atomic_load_explicit(&outbound->segment->bounces_answered, memory_order_acquire);
         taken++) {
        take_bounce(local, outbound);
        ask_for_bounces(outbound);
    }
    return taken > 0;
}

static int read_by_bounce(struct local *local, struct outbound *outbound, void *into,
                          struct copy_request request, struct link_op *op)
{
    int status = outbound->segment ? 0 : connections_dial(local, outbound);
    if (status < 0)
        return status;
    *local_op_of(op) = (struct local_op){.into = into, .unasked = request, .awaited = request.size};
    list_append(&outbound->bounced, &op->in_link);
    ask_for_bounces(outbound);
    await_peer(local, outbound);
    return 0;
}

void local_abandon(struct link *link, uint64_t address)
{
    struct outbound *outbound = outbound_at(address);
    for (int slot = 0; slot < BOUNCES; slot++)
        outbound->bounces[slot].op = NULL;
    while (!list_empty(&outbound->bounced))
        local_finish(local_of(link),
                     container_of(list_pop(&outbound->bounced), struct link_op, in_link),
                     explain(local_of(link), ECANCELED));
}

/* ---- For the rest of the link ---- */

bool reads_advance(struct local *local)
{
    bool got_on = false;
    list_each (node, &local->reading) {
        struct outbound *outbound = container_of(node, struct outbound, in_reading);
        got_on |= outbound->shared_copy.op && advance_shared_copy(local, outbound);
        got_on |= advance_bounces(local, outbound);
        if (!outbound->shared_copy.op && list_empty(&outbound->bounced))
            list_remove(node);
    }
    return got_on;
}

/* Fails with ESTATE if the kernel will not allow it. */
static int read_by_cma(struct local *local, struct outbound *outbound, void *into,
                       struct copy_request request, struct link_op *op)
{
    struct inbound *inbound = outbound->inbound;
    if (request.size >= WORTH_SHARING_CMA && inbound->cma_works &&
        may_share_copy(outbound, request.size)) {
        read_shared(local, outbound, into, request, &outbound->extra_cma_slices, op);
        count(local, BYTES_READ_CROSSED, request.size);
        return 0;
    }
    int cause = cma_read(inbound->pid, into, request);
    /* ESRCH is also the answer for a living process whose first thread has ended. */
    if (cause == EPERM || cause == ENOSYS || cause == EACCES || cause == ESRCH)
        return PARCEL_ESTATE;
    inbound->cma_works |= cause == 0;
    count(local, BYTES_READ_CROSSED, request.size);
    return cause ? explain(local, cause) : LINK_DONE;
}

/* Fails with ESTATE if it has to be bounced. */
static int read_directly(struct local *local, struct outbound *outbound, void *into,
                         struct copy_request request, struct link_op *op)
{
    struct inbound *inbound = outbound->inbound;
    const unsigned char *mapping = mapping_of(inbound, request);
    if (!mapping)
        return inbound->pid ? read_by_cma(local, outbound, into, request, op) : PARCEL_ESTATE;
    count(local, BYTES_READ_MAPPED, request.size);
    if (request.size >= WORTH_SHARING_MAPPED && may_share_copy(outbound, request.size)) {
        read_shared(local, outbound, into, request, &outbound->extra_mapped_slices, op);
        return 0;
    }
    memcpy(into, mapping, request.size);
    return LINK_DONE;
}

int local_read(struct link *link, uint64_t from, const struct link_rma *rma, struct link_op *op)
{
    struct local *local = local_of(link);
    struct outbound *outbound = outbound_at(from);
    struct inbound *inbound = outbound->inbound;
    struct copy_request request = {rma->address, rma->key, rma->local.size};
    if (!inbound)
        return PARCEL_EAGAIN; /* it has hung up */
    atomic_thread_fence(
        memory_order_acquire); /* a validity word must be read after what it vouches for */
    bool is_timed = is_middling(request.size) &&
                    (!selection_advise_read(inbound->selection.advice, request.size) ||
                     ++outbound->middling_reads % READS_PER_TIMING == 0);
    uint64_t start = is_timed ? clock_now() : 0;
    int status = read_directly(local, outbound, rma->local.data, request, op);
    if (start && status >= 0) {
        selection_sample_read(&inbound->selection, request.size, clock_now() - start);
        inbound_advise(inbound);
    }
    if (status != PARCEL_ESTATE)
        return status;
    inbound->pid = 0;
    return read_by_bounce(local, outbound, rma->local.data, request, op);
}

bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word)
{
    const struct inbound *inbound = outbound_at(from)->inbound;
    const unsigned char *mapping =
        inbound ? mapping_of(inbound, (struct copy_request){address, key, sizeof *word}) : NULL;
    (void)link;
    atomic_thread_fence(memory_order_acquire); /* as for a read */
    if (mapping)
        memcpy(word, mapping, sizeof *word);
    return mapping != NULL;
}
