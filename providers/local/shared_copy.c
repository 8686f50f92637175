/* Offers half of a read to the peer, and takes the offer back safely. */
#include "local/shared_copy.h"

#include "base/clock.h"
#include "base/files.h"
#include "local/bells.h"
#include "local/sources.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WORTH_A_BELL (512 * KIB)
#define TIME_BETWEEN_CHECKS (20 * MILLISECOND) /* on a helper that has not finished */
#define TIME_TO_REVOKE (10 * SECOND)

enum { SLICES = 64, MOST_EXTRA_SLICES = 24 };

static enum shared_copy_phase phase_of(const struct outbound *outbound)
{
    return atomic_load_explicit(&outbound->segment->shared_copy_state, memory_order_acquire) &
           SHARED_COPY_PHASE_MASK;
}

bool shared_copy_is_possible(struct outbound *outbound, size_t size)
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
static uint64_t offer(struct outbound *outbound, struct read_part part)
{
    struct shared_copy *shared_copy = &outbound->shared_copy;
    struct segment *segment = outbound->segment;
    *shared_copy = (struct shared_copy){.pid = outbound->inbound->pid,
                                        .serial = shared_copy->serial + SHARED_COPY_PHASE_MASK + 1,
                                        .is_out = true};
    for (; part.from < part.to; shared_copy->count++) {
        struct link_rma next = read_part_take(&part, SIZE_MAX);
        segment->shared_copy_sources[shared_copy->count] =
            (struct copy_request){next.address, next.key, next.local.size};
        segment->shared_copy_targets[shared_copy->count] =
            (struct iovec){next.local.data, next.local.size};
    }
    segment->shared_copy_count = shared_copy->count;
    segment->shared_copy_at = clock_roughly_now();
    atomic_store_explicit(&segment->shared_copy_state, shared_copy->serial | SHARED_COPY_OPEN,
                          memory_order_release);
    return shared_copy->serial | SHARED_COPY_OPEN;
}

/* ---- Revoking ---- */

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
    return syscall(SYS_tgkill, pid, thread, 0) != 0 && errno != EPERM;
}

/* The helper's call takes its targets from the segment as it enters the kernel. So once they are
 * empty, a helper that is halted has either written all or will write nothing. */
static bool try_to_revoke(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    for (uint32_t i = 0; i < outbound->shared_copy.count; i++)
        __atomic_store_n(&segment->shared_copy_targets[i].iov_len, 0, __ATOMIC_SEQ_CST);
    uint64_t state = atomic_load(&segment->shared_copy_state);
    return (state & SHARED_COPY_PHASE_MASK) != SHARED_COPY_TAKEN ||
           is_halted(outbound->shared_copy.pid, (pid_t)(state >> 32));
}

void shared_copy_revoke(struct outbound *outbound)
{
    uint64_t deadline = outbound->shared_copy.op ? clock_now() + TIME_TO_REVOKE : 0;
    while (outbound->shared_copy.op && !try_to_revoke(outbound) && clock_now() < deadline)
        sched_yield();
}

/* ---- Reading ---- */

/* Whatever the helper has not done is done here. */
static void settle(struct outbound *outbound, struct link_op *op)
{
    struct local *local = outbound->local;
    struct read_part rest = local_op_of(op)->rest;
    enum shared_copy_phase phase = phase_of(outbound);
    int cause = local_op_of(op)->status;
    if (cause == 0 && phase != SHARED_COPY_DONE)
        cause = sources_copy(outbound->inbound, rest);
    if (phase == SHARED_COPY_DONE)
        local_count(local, BYTES_READ_SHARED, rest.to - rest.from);
    if (cause != 0)
        outbound->inbound->cma_works = false; /* so that the next attempt can fall back */
    outbound->shared_copy.is_forbidden = phase == SHARED_COPY_FORBIDDEN;
    outbound->shared_copy.op = NULL;
    local_finish(local, op, cause ? sources_explain(local, cause) : 0);
}

bool shared_copy_advance(struct outbound *outbound)
{
    struct shared_copy *shared_copy = &outbound->shared_copy;
    if (phase_of(outbound) == SHARED_COPY_TAKEN) {
        if (clock_roughly_now() < shared_copy->check_at)
            return false;
        shared_copy->check_at = clock_roughly_now() + TIME_BETWEEN_CHECKS;
        if (!try_to_revoke(outbound))
            return false;
    }
    settle(outbound, shared_copy->op);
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
void shared_copy_read(struct outbound *outbound, struct read_part whole, bool is_mapped,
                      struct link_op *op)
{
    int *extra_slices = &outbound->extra_slices[is_mapped];
    uintptr_t into = (uintptr_t)whole.segments->local.data;
    size_t share = whole.to / SLICES * (size_t)(SLICES / 2 + *extra_slices);
    struct read_part ours = whole;
    struct read_part theirs = whole;
    /* No cache line of a single target is written by both. */
    ours.to = theirs.from = round_up(into + share, CACHE_LINE) - into;
    uint64_t open = offer(outbound, theirs);
    if (whole.to >= WORTH_A_BELL)
        bells_ring_if_wanted(outbound);
    uint64_t start = clock_now();
    *local_op_of(op) =
        (struct local_op){.status = sources_copy(outbound->inbound, ours), .rest = theirs};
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
    if (!shared_copy_advance(outbound))
        local_await_peer(outbound);
}
