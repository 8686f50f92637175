/* A mutex that tells pollers when to stand back. All zeroes is unlocked.
 *
 * A thread that polls in a loop would win an ordinary mutex back before any sleeping sender woke
 * up, so this one counts the threads that want it. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

enum { LOCK_FREE, LOCK_HELD, LOCK_HELD_WITH_SLEEPERS };

struct lock {
    atomic_uint state;
    atomic_uint wanted;
};

void lock_acquire_slowly(struct lock *lock);
void lock_wake_sleeper(struct lock *lock);
void lock_let_waiters_go_first(struct lock *lock);

static inline bool lock_try(struct lock *lock)
{
    unsigned expected = LOCK_FREE;
    return atomic_compare_exchange_strong(&lock->state, &expected, LOCK_HELD);
}

/* Takes the lock only if nobody holds it or waits for it. */
static inline bool lock_try_politely(struct lock *lock)
{
    return atomic_load_explicit(&lock->wanted, memory_order_relaxed) == 0 &&
           atomic_load_explicit(&lock->state, memory_order_relaxed) == LOCK_FREE && lock_try(lock);
}

static inline void lock_acquire(struct lock *lock)
{
    if (unlikely(!lock_try(lock)))
        lock_acquire_slowly(lock);
}

static inline void lock_release(struct lock *lock)
{
    if (unlikely(atomic_exchange(&lock->state, LOCK_FREE) == LOCK_HELD_WITH_SLEEPERS))
        lock_wake_sleeper(lock);
}

static inline bool lock_is_held(struct lock *lock)
{
    return atomic_load_explicit(&lock->state, memory_order_relaxed) != LOCK_FREE;
}
