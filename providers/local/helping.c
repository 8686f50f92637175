/* Helps a peer to read our memory: only what is pinned, and only under its key. */
#include "base/clock.h"
#include "base/error.h"
#include "local/state.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define OFFER_LIFE (50 * MILLISECOND)

int local_pin(struct link *link, void *base, size_t size, unsigned access, struct link_pin *pin)
{
    /* Nothing is registered, so the pin need only remember its range. */
    *pin = (struct link_pin){.handle = base, .descriptor = (unsigned char *)base + size};
    pin->key = access & LINK_SOURCE ? ids_add(&local_of(link)->pins, pin) : 0;
    return pin->key || !(access & LINK_SOURCE) ? 0 : fail_plainly(&link->trouble, PARCEL_ENOMEM);
}

void local_unpin(struct link *link, struct link_pin *pin)
{
    if (pin->key)
        ids_remove(&local_of(link)->pins, pin->key);
}

/* NULL unless a pin allows it. The wish must be our own copy. */
static void *source_of(struct local *local, struct wish wish)
{
    const struct link_pin *pin = ids_find(&local->pins, wish.key);
    if (!pin)
        return NULL;
    uint64_t offset = wish.address - (uintptr_t)pin->handle;
    uint64_t size = (uintptr_t)pin->descriptor - (uintptr_t)pin->handle;
    return offset <= size && wish.size <= size - offset ? (unsigned char *)pin->handle + offset
                                                        : NULL;
}

static struct wish copy_of(const volatile struct wish *wish)
{
    return (struct wish){wish->address, wish->key, wish->size};
}

static void relay(struct local *local, struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    uint32_t slot = inbound->relays_answered % RELAYS;
    struct wish wish = copy_of(&segment->relay_wishes[slot]);
    const void *source = wish.size <= RELAY_SIZE ? source_of(local, wish) : NULL;
    if (source)
        memcpy(segment->relays[slot], source, wish.size);
    segment->relay_succeeded[slot] = source != NULL;
    atomic_store_explicit(&segment->relays_answered, ++inbound->relays_answered,
                          memory_order_release);
}

static enum offer_phase write_across(struct local *local, const struct inbound *inbound)
{
    struct wish wish = copy_of(&inbound->segment->offer);
    struct iovec source = {source_of(local, wish), wish.size};
    if (!inbound->pid || !inbound->shares_pids)
        return OFFER_FORBIDDEN;
    /* An old offer may be a dead process's, whose pid another now has. */
    if (!source.iov_base || inbound->has_hung_up ||
        clock_roughly_now() - inbound->segment->offered_at > OFFER_LIFE)
        return OFFER_FAILED;
    ssize_t put =
        process_vm_writev(inbound->pid, &source, 1, &inbound->segment->offer_target, 1, 0);
    if (put < 0 && errno != EFAULT)
        return OFFER_FORBIDDEN;
    return put == (ssize_t)wish.size ? OFFER_DONE : OFFER_FAILED;
}

/* Remembered, since it is a system call. A child process inherits the memory, but not the id. */
static pid_t own_thread(const struct local *local)
{
    static _Thread_local pid_t process, thread;
    if (process != local->pid) {
        process = local->pid;
        thread = gettid();
    }
    return thread;
}

static void take_offer(struct local *local, const struct inbound *inbound)
{
    _Atomic uint64_t *state = &inbound->segment->offer_state;
    uint64_t open = atomic_load(state);
    if ((open & OFFER_PHASE_MASK) != OFFER_OPEN)
        return;
    uint64_t ours = (uint64_t)own_thread(local) << 32 | (uint32_t)(open - OFFER_OPEN);
    if (atomic_compare_exchange_strong(state, &open, ours | OFFER_TAKEN))
        atomic_store_explicit(state, ours | write_across(local, inbound), memory_order_release);
}

void helping_serve(struct local *local, struct inbound *inbound)
{
    take_offer(local, inbound);
    for (int count = 0;
         count < RELAYS && atomic_load_explicit(&inbound->segment->relays_asked,
                                                memory_order_acquire) != inbound->relays_answered;
         count++)
        relay(local, inbound);
    inbound->cells_at_last_look = inbound->cells_taken - 1; /* it is not quiet */
}
