/* Reads a peer's memory, in the first of three ways that is open:
 *
 *   mapped    from its pool, with memcpy
 *   crossed   with process_vm_readv
 *   relayed   the peer copies it into the segment, piece by piece, and we copy it out
 *
 * In the first two, the peer is offered about half, to write with process_vm_writev. */
#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "local/state.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#define WORTH_SHARING_CROSSED (24 * KIB)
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
static int cross(pid_t pid, void *into, struct wish wish)
{
    struct iovec from = {(void *)(uintptr_t)wish.address, wish.size}; // NOLINT(*-int-to-ptr)
    ssize_t got = process_vm_readv(pid, &(struct iovec){into, wish.size}, 1, &from, 1, 0);
    return got == (ssize_t)wish.size ? 0 : got < 0 ? errno : EFAULT;
}

/* NULL unless it is all in the peer's pool. */
static const unsigned char *mapping_of(const struct inbound *inbound, struct wish wish)
{
    uint64_t offset = wish.address - inbound->pool_address;
    return offset < inbound->pool_size && wish.size <= inbound->pool_size - offset
               ? inbound->pool + offset
               : NULL;
}

/* Returns 0 or an errno. */
static int copy_unshared(const struct outbound *outbound, void *into, struct wish wish)
{
    const unsigned char *mapping = outbound->inbound ? mapping_of(outbound->inbound, wish) : NULL;
    if (!mapping)
        return cross(outbound->offer.pid, into, wish);
    memcpy(into, mapping, wish.size);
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

static enum offer_phase phase_of(const struct outbound *outbound)
{
    return atomic_load_explicit(&outbound->segment->offer_state, memory_order_acquire) &
           OFFER_PHASE_MASK;
}

static bool may_offer(struct outbound *outbound, size_t size)
{
    struct offer *offer = &outbound->offer;
    if (!outbound->inbound->pid || !outbound->segment || offer->op || offer->is_forbidden ||
        !outbound->inbound->shares_pids || (offer->is_out && phase_of(outbound) == OFFER_TAKEN))
        return false;
    offer->is_out = false;
    return size >= WORTH_A_BELL ||
           !atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed);
}

/* Returns the state that it wrote. */
static uint64_t make_offer(struct outbound *outbound, void *into, struct wish wish)
{
    struct offer *offer = &outbound->offer;
    struct segment *segment = outbound->segment;
    *offer = (struct offer){.into = into,
                            .wish = wish,
                            .pid = outbound->inbound->pid,
                            .serial = offer->serial + OFFER_PHASE_MASK + 1,
                            .is_out = true};
    segment->offer = wish;
    segment->offer_target = (struct iovec){into, wish.size};
    segment->offered_at = clock_roughly_now();
    atomic_store_explicit(&segment->offer_state, offer->serial | OFFER_OPEN, memory_order_release);
    return offer->serial | OFFER_OPEN;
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
static bool revoke_offer(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    __atomic_store_n(&segment->offer_target.iov_len, 0, __ATOMIC_SEQ_CST);
    uint64_t state = atomic_load(&segment->offer_state);
    return (state & OFFER_PHASE_MASK) != OFFER_TAKEN ||
           is_halted(outbound->offer.pid, (pid_t)(state >> 32));
}

void reads_revoke(struct outbound *outbound)
{
    uint64_t deadline = outbound->offer.op ? clock_now() + TIME_TO_REVOKE : 0;
    while (outbound->offer.op && !revoke_offer(outbound) && clock_now() < deadline)
        sched_yield();
}

/* Whatever the helper has not done is done here. */
static void settle_offer(struct local *local, struct outbound *outbound, struct link_op *op)
{
    struct offer *offer = &outbound->offer;
    enum offer_phase phase = phase_of(outbound);
    int cause = local_op_of(op)->status;
    if (cause == 0 && phase != OFFER_DONE)
        cause = copy_unshared(outbound, offer->into, offer->wish);
    if (phase == OFFER_DONE)
        count(local, BYTES_READ_SHARED, offer->wish.size);
    if (cause != 0 && outbound->inbound)
        outbound->inbound->has_crossed = false; /* so that the next attempt can fall back */
    offer->is_forbidden = phase == OFFER_FORBIDDEN;
    offer->op = NULL;
    rings_finish(local, op, cause ? explain(local, cause) : 0);
}

static bool advance_offer(struct local *local, struct outbound *outbound)
{
    struct offer *offer = &outbound->offer;
    if (phase_of(outbound) == OFFER_TAKEN) {
        if (clock_roughly_now() < offer->check_at)
            return false;
        offer->check_at = clock_roughly_now() + TIME_BETWEEN_CHECKS;
        if (!revoke_offer(outbound))
            return false;
    }
    settle_offer(local, outbound, offer->op);
    return true;
}

/* Whoever ended first gets a slice more next time. */
static void rebalance(int *extra_slices, enum offer_phase helpers_phase)
{
    if (helpers_phase == OFFER_TAKEN && *extra_slices < MOST_EXTRA_SLICES)
        ++*extra_slices;
    else if (helpers_phase == OFFER_DONE && *extra_slices > -MOST_EXTRA_SLICES)
        --*extra_slices;
}

/* We take half, and `extra_slices` more. */
static void read_shared(struct local *local, struct outbound *outbound, unsigned char *into,
                        struct wish wish, int *extra_slices, struct link_op *op)
{
    size_t share = wish.size / SLICES * (size_t)(SLICES / 2 + *extra_slices);
    /* No cache line of the target is written by both. */
    size_t ours = round_up((uintptr_t)into + share, CACHE_LINE) - (uintptr_t)into;
    uint64_t open = make_offer(outbound, into + ours,
                               (struct wish){wish.address + ours, wish.key, wish.size - ours});
    if (wish.size >= WORTH_A_BELL)
        contacts_ring_if_wanted(outbound);
    uint64_t start = clock_now();
    local_op_of(op)->status =
        copy_unshared(outbound, into, (struct wish){wish.address, wish.key, ours});
    if (!atomic_compare_exchange_strong(&outbound->segment->offer_state, &open, OFFER_NONE)) {
        rebalance(extra_slices, open & OFFER_PHASE_MASK);
        /* It should end about when ours did, and the next read can then be shared too. */
        uint64_t deadline = clock_now();
        for (deadline += deadline - start;
             phase_of(outbound) == OFFER_TAKEN && clock_now() < deadline;)
            cpu_relax();
    }
    outbound->offer.op = op;
    outbound->offer.check_at = clock_roughly_now() + TIME_BETWEEN_CHECKS;
    if (!advance_offer(local, outbound))
        await_peer(local, outbound);
}

/* ---- Relayed reads ---- */

static void ask_for_relays(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    uint32_t before = outbound->relays_asked;
    list_each (node, &outbound->relayed) {
        struct link_op *op = container_of(node, struct link_op, in_link);
        struct local_op *read = local_op_of(op);
        while (read->unasked.size > 0 && outbound->relays_asked - outbound->relays_taken < RELAYS) {
            uint32_t slot = outbound->relays_asked++ % RELAYS;
            size_t size = min_u64(read->unasked.size, RELAY_SIZE);
            outbound->relays[slot] = (struct relay){op, read->into, size};
            segment->relay_wishes[slot] =
                (struct wish){read->unasked.address, read->unasked.key, size};
            read->into += size;
            read->unasked.address += size;
            read->unasked.size -= size;
        }
        if (read->unasked.size > 0)
            break;
    }
    if (outbound->relays_asked == before)
        return;
    atomic_store_explicit(&segment->relays_asked, outbound->relays_asked, memory_order_release);
    contacts_ring_if_wanted(outbound);
}

static void take_relay(struct local *local, struct outbound *outbound)
{
    uint32_t slot = outbound->relays_taken++ % RELAYS;
    const struct relay *relay = &outbound->relays[slot];
    if (!relay->op)
        return;
    struct local_op *read = local_op_of(relay->op);
    if (outbound->segment->relay_succeeded[slot])
        memcpy(relay->into, outbound->segment->relays[slot], relay->size);
    else
        read->status = explain(local, EFAULT);
    count(local, BYTES_READ_RELAYED, relay->size);
    read->awaited -= relay->size;
    if (read->awaited == 0) {
        list_remove(&relay->op->in_link);
        rings_finish(local, relay->op, read->status);
    }
}

static bool advance_relays(struct local *local, struct outbound *outbound)
{
    int taken = 0;
    for (; taken < RELAYS && outbound->relays_taken != outbound->relays_asked &&
           outbound->relays_taken !=
               atomic_load_explicit(&outbound->segment->relays_answered, memory_order_acquire);
         taken++) {
        take_relay(local, outbound);
        ask_for_relays(outbound);
    }
    return taken > 0;
}

static int read_relayed(struct local *local, struct outbound *outbound, void *into,
                        struct wish wish, struct link_op *op)
{
    int status = outbound->segment ? 0 : contacts_dial(local, outbound);
    if (status < 0)
        return status;
    *local_op_of(op) = (struct local_op){.into = into, .unasked = wish, .awaited = wish.size};
    list_append(&outbound->relayed, &op->in_link);
    ask_for_relays(outbound);
    await_peer(local, outbound);
    return 0;
}

void local_abandon(struct link *link, uint64_t address)
{
    struct outbound *outbound = outbound_at(address);
    for (int slot = 0; slot < RELAYS; slot++)
        outbound->relays[slot].op = NULL;
    while (!list_empty(&outbound->relayed))
        rings_finish(local_of(link),
                     container_of(list_pop(&outbound->relayed), struct link_op, in_link),
                     explain(local_of(link), ECANCELED));
}

/* ---- For the rest of the link ---- */

bool reads_advance(struct local *local)
{
    bool got_on = false;
    list_each (node, &local->reading) {
        struct outbound *outbound = container_of(node, struct outbound, in_reading);
        got_on |= outbound->offer.op && advance_offer(local, outbound);
        got_on |= advance_relays(local, outbound);
        if (!outbound->offer.op && list_empty(&outbound->relayed))
            list_remove(node);
    }
    return got_on;
}

/* Fails with ESTATE if the kernel will not allow it. */
static int read_crossed(struct local *local, struct outbound *outbound, void *into,
                        struct wish wish, struct link_op *op)
{
    struct inbound *inbound = outbound->inbound;
    if (wish.size >= WORTH_SHARING_CROSSED && inbound->has_crossed &&
        may_offer(outbound, wish.size)) {
        read_shared(local, outbound, into, wish, &outbound->extra_crossed_slices, op);
        count(local, BYTES_READ_CROSSED, wish.size);
        return 0;
    }
    int cause = cross(inbound->pid, into, wish);
    /* ESRCH is also the answer for a living process whose first thread has ended. */
    if (cause == EPERM || cause == ENOSYS || cause == EACCES || cause == ESRCH)
        return PARCEL_ESTATE;
    inbound->has_crossed |= cause == 0;
    count(local, BYTES_READ_CROSSED, wish.size);
    rings_finish(local, op, cause ? explain(local, cause) : 0);
    return 0;
}

/* Fails with ESTATE if it has to be relayed. */
static int read_directly(struct local *local, struct outbound *outbound, void *into,
                         struct wish wish, struct link_op *op)
{
    struct inbound *inbound = outbound->inbound;
    const unsigned char *mapping = mapping_of(inbound, wish);
    if (!mapping)
        return inbound->pid ? read_crossed(local, outbound, into, wish, op) : PARCEL_ESTATE;
    count(local, BYTES_READ_MAPPED, wish.size);
    if (wish.size >= WORTH_SHARING_MAPPED && may_offer(outbound, wish.size)) {
        read_shared(local, outbound, into, wish, &outbound->extra_mapped_slices, op);
    } else {
        memcpy(into, mapping, wish.size);
        rings_finish(local, op, 0);
    }
    return 0;
}

int local_read(struct link *link, uint64_t from, const struct link_piece *into, uint64_t address,
               uint64_t key, struct link_op *op)
{
    struct local *local = local_of(link);
    struct outbound *outbound = outbound_at(from);
    struct inbound *inbound = outbound->inbound;
    struct wish wish = {address, key, into->size};
    if (!inbound)
        return PARCEL_EAGAIN;                  /* it has hung up */
    atomic_thread_fence(memory_order_acquire); /* a seal must be read after what it vouches for */
    bool is_timed = is_middling(wish.size) && (!ways_advise_read(inbound->ways.advice, wish.size) ||
                                               ++outbound->middling_reads % READS_PER_TIMING == 0);
    uint64_t start = is_timed ? clock_now() : 0;
    int status = read_directly(local, outbound, into->data, wish, op);
    if (start && status == 0) {
        ways_note_read(&inbound->ways, wish.size, clock_now() - start);
        inbound_advise(inbound);
    }
    if (status != PARCEL_ESTATE)
        return status;
    inbound->pid = 0;
    return read_relayed(local, outbound, into->data, wish, op);
}

bool local_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key, uint64_t *word)
{
    const struct inbound *inbound = outbound_at(from)->inbound;
    const unsigned char *mapping =
        inbound ? mapping_of(inbound, (struct wish){address, key, sizeof *word}) : NULL;
    (void)link;
    atomic_thread_fence(memory_order_acquire); /* as for a read */
    if (mapping)
        memcpy(word, mapping, sizeof *word);
    return mapping != NULL;
}
