/* Helps a peer to read our memory: only what is registered, and only under its key. */
#include "local/serving.h"

#include "base/clock.h"
#include "base/error.h"

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHARED_COPY_LIFE (50 * MILLISECOND)

int local_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr)
{
    /* Nothing is registered, so the registration need only remember its range. */
    *mr = (struct link_mr){.handle = base, .descriptor = (unsigned char *)base + size};
    mr->key = access & LINK_SOURCE ? ids_add(&local_of(link)->mrs, mr) : 0;
    return mr->key || !(access & LINK_SOURCE) ? 0 : fail_plainly(&link->trouble, PARCEL_ENOMEM);
}

void local_deregister(struct link *link, struct link_mr *mr)
{
    if (mr->key)
        ids_remove(&local_of(link)->mrs, mr->key);
}

/* NULL unless a registration allows it. The request must be our own copy. */
static void *source_of(struct local *local, struct copy_request request)
{
    const struct link_mr *mr = ids_find(&local->mrs, request.key);
    if (!mr)
        return NULL;
    uint64_t offset = request.address - (uintptr_t)mr->handle;
    uint64_t size = (uintptr_t)mr->descriptor - (uintptr_t)mr->handle;
    return offset <= size && request.size <= size - offset ? (unsigned char *)mr->handle + offset
                                                           : NULL;
}

static struct copy_request copy_of(const volatile struct copy_request *request)
{
    return (struct copy_request){request->address, request->key, request->size};
}

static void bounce(struct local *local, struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    uint32_t slot = inbound->bounces_answered % BOUNCES;
    struct copy_request request = copy_of(&segment->bounce_requests[slot]);
    const void *source = request.size <= BOUNCE_SIZE ? source_of(local, request) : NULL;
    if (source)
        memcpy(segment->bounces[slot], source, request.size);
    segment->bounce_succeeded[slot] = source != NULL;
    atomic_store_explicit(&segment->bounces_answered, ++inbound->bounces_answered,
                          memory_order_release);
}

static enum shared_copy_phase cma_write(struct local *local, const struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    struct iovec sources[LINK_MAX_SEGMENTS];
    size_t count =
        min_u64(*(const volatile uint32_t *)&segment->shared_copy_count, LINK_MAX_SEGMENTS);
    size_t size = 0;
    if (!inbound->pid || !inbound->shares_pids)
        return SHARED_COPY_FORBIDDEN;
    /* An old shared copy may be a dead process's, whose pid another now has. */
    if (inbound->outbound->is_abandoned ||
        clock_roughly_now() - segment->shared_copy_at > SHARED_COPY_LIFE)
        return SHARED_COPY_FAILED;
    for (size_t i = 0; i < count; i++) {
        struct copy_request request = copy_of(&segment->shared_copy_sources[i]);
        sources[i] = (struct iovec){source_of(local, request), request.size};
        size += request.size;
        if (!sources[i].iov_base)
            return SHARED_COPY_FAILED;
    }
    ssize_t put =
        process_vm_writev(inbound->pid, sources, count, segment->shared_copy_targets, count, 0);
    if (put < 0 && errno != EFAULT)
        return SHARED_COPY_FORBIDDEN;
    return put == (ssize_t)size ? SHARED_COPY_DONE : SHARED_COPY_FAILED;
}

/* Remembered, since it is a system call. A child process inherits the memory, but not the id. */
static pid_t own_thread(const struct local *local)
{
    static _Thread_local pid_t process, thread;
    if (process != local->pid) {
        process = local->pid;
        thread = (pid_t)syscall(SYS_gettid);
    }
    return thread;
}

static void take_shared_copy(struct local *local, const struct inbound *inbound)
{
    _Atomic uint64_t *state = &inbound->segment->shared_copy_state;
    uint64_t open = atomic_load(state);
    if ((open & SHARED_COPY_PHASE_MASK) != SHARED_COPY_OPEN)
        return;
    uint64_t ours = (uint64_t)own_thread(local) << 32 | (uint32_t)(open - SHARED_COPY_OPEN);
    if (atomic_compare_exchange_strong(state, &open, ours | SHARED_COPY_TAKEN))
        atomic_store_explicit(state, ours | cma_write(local, inbound), memory_order_release);
}

void serving_answer(struct local *local, struct inbound *inbound)
{
    take_shared_copy(local, inbound);
    for (int count = 0;
         count < BOUNCES && atomic_load_explicit(&inbound->segment->bounces_asked,
                                                 memory_order_acquire) != inbound->bounces_answered;
         count++)
        bounce(local, inbound);
    inbound->cells_at_last_look = inbound->cells_taken - 1; /* it is not quiet */
}
