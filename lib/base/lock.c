/* The contended paths of the lock: spin a little, then sleep on a futex. */
#include "base/lock.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A few microseconds: about one poll of a socket provider. */
enum { SPINS_BEFORE_SLEEP = 200 };

static bool acquire_by_spinning(struct lock *lock)
{
    for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
        if (!lock_is_held(lock) && lock_try(lock))
            return true;
        cpu_relax();
    }
    return false;
}

void lock_acquire_slowly(struct lock *lock)
{
    atomic_fetch_add_explicit(&lock->wanted, 1, memory_order_relaxed);
    if (!acquire_by_spinning(lock))
        while (atomic_exchange(&lock->state, LOCK_HELD_WITH_SLEEPERS) != LOCK_FREE)
            syscall(SYS_futex, &lock->state, FUTEX_WAIT_PRIVATE, LOCK_HELD_WITH_SLEEPERS, NULL);
    atomic_fetch_sub_explicit(&lock->wanted, 1, memory_order_relaxed);
}

void lock_wake_sleeper(struct lock *lock)
{
    syscall(SYS_futex, &lock->state, FUTEX_WAKE_PRIVATE, 1);
}

/* The bound is for a waiter that cannot run, or a stream of them that never ends. */
void lock_let_waiters_go_first(struct lock *lock)
{
    enum { MOST_YIELDS = 2000 };
    for (int turn = 0; turn < SPINS_BEFORE_SLEEP + MOST_YIELDS &&
                       atomic_load_explicit(&lock->wanted, memory_order_relaxed) > 0;
         turn++)
        if (turn < SPINS_BEFORE_SLEEP)
            cpu_relax();
        else
            sched_yield();
}
