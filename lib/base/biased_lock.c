/* Grants a lock's bias, and takes it away. */
#include "base/biased_lock.h"

#include "base/clock.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Each revocation doubles the streak needed, until the system calls are lost in the noise. A bias
 * that has lasted this long has paid for its own, and so the doubling starts again. */
#define LASTING_BIAS (500 * MICROSECOND)
enum {
    FIRST_STREAK = 64,
    LONGEST_STREAK = 1 << 14,
    SPINS_BEFORE_YIELD = 200,
    YIELDS_BEFORE_NAP = 50
};

static bool membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

void biased_lock_allow(struct biased_lock *lock)
{
    lock->streak_needed = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) ? FIRST_STREAK : 0;
}

static void nap(uint64_t nanoseconds)
{
    struct timespec left = timespec_of(nanoseconds);
    while (nanosleep(&left, &left) != 0)
        continue;
}

static void revoke_bias(struct biased_lock *lock, const struct bias_seat *seat)
{
    atomic_store(&lock->owner, NULL);
    lock->streak_needed =
        time_until(clock_now(), lock->granted_at) > LASTING_BIAS
            ? FIRST_STREAK
            : (unsigned)min_u64(2 * (uint64_t)lock->streak_needed, LONGEST_STREAK);
    if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
        /* A sandbox has forbidden it since. No store stays in a processor's buffer this long. */
        lock->streak_needed = 0;
        nap(20 * MILLISECOND);
    }
    /* The owner does not look for sleepers as it leaves, so it has to be watched. */
    for (unsigned turn = 0; atomic_load_explicit(&seat->inside, memory_order_acquire); turn++) {
        if (turn < SPINS_BEFORE_YIELD)
            cpu_relax();
        else if (turn < SPINS_BEFORE_YIELD + YIELDS_BEFORE_NAP)
            sched_yield();
        else
            nap(20 * MICROSECOND);
    }
}

static void grant_bias(struct biased_lock *lock, const void *thread)
{
    struct bias_seat *seat = lock->seats;
    while (seat < lock->seats + BIAS_SEATS && seat->thread && seat->thread != thread)
        seat++;
    if (seat == lock->seats + BIAS_SEATS)
        return;
    if (!seat->thread)
        seat->thread = thread;
    lock->granted_at = clock_now();
    atomic_store_explicit(&lock->owner, seat, memory_order_release);
}

void biased_lock_take_over(struct biased_lock *lock)
{
    const void *thread = own_thread_pointer();
    const struct bias_seat *owner = atomic_load_explicit(&lock->owner, memory_order_relaxed);
    if (unlikely(owner))
        revoke_bias(lock, owner);
    lock->entered_by = NULL;
    lock->streak = thread == lock->last_thread && !owner ? lock->streak + 1 : 1;
    lock->last_thread = thread;
    if (unlikely(lock->streak == lock->streak_needed && lock->streak_needed > 0))
        grant_bias(lock, thread);
}
