/* A lock that costs no atomic instruction while one thread keeps taking it. All zeroes is unlocked.
 *
 * The two atomic instructions of an ordinary lock take longer than all the rest of a small send. So
 * after a long streak the lock is *biased* to its thread, which from then on only raises a flag and
 * checks that the bias still stands. Any other thread takes the bias away, and pays with a
 * membarrier system call for the fence that the owner left out. */
#pragma once

#include "base/lock.h"

enum { BIAS_SEATS = 8 };

/* A seat is never given to another thread, so a former owner can only ever touch its own flag. */
struct bias_seat {
    const void *thread;
    atomic_bool inside;
};

struct biased_lock {
    struct bias_seat *_Atomic owner;
    struct bias_seat *entered_by; /* the owner's seat, or NULL while a thread holds `plain` */
    struct lock plain;
    const void *last_thread;
    unsigned streak, streak_needed; /* 0 is never */
    uint64_t granted_at;
    struct bias_seat seats[BIAS_SEATS];
};

static inline const void *own_thread_pointer(void)
{
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ < 11
    const void *thread;
    __asm__ volatile("mov %%fs:0, %0" : "=r"(thread));
    return thread;
#else
    return __builtin_thread_pointer();
#endif
}

/* Lets the lock become biased, if the kernel can take a bias away. Call it before first use. */
void biased_lock_allow(struct biased_lock *lock);
/* With `plain` held: ends any bias, and counts the streak. */
void biased_lock_take_over(struct biased_lock *lock);

static inline bool biased_lock_enter_as_owner(struct biased_lock *lock)
{
    struct bias_seat *seat = atomic_load_explicit(&lock->owner, memory_order_acquire);
    if (unlikely(!seat || seat->thread != own_thread_pointer()))
        return false;
    atomic_store_explicit(&seat->inside, true, memory_order_relaxed);
    /* Either a rival's membarrier shows it this store, or this load shows us the rival. */
    atomic_signal_fence(memory_order_seq_cst);
    if (likely(atomic_load_explicit(&lock->owner, memory_order_acquire) == seat))
        return true;
    atomic_store_explicit(&seat->inside, false, memory_order_release);
    return false;
}

static IN_LINE void biased_lock_acquire(struct biased_lock *lock)
{
    if (likely(biased_lock_enter_as_owner(lock)))
        return;
    lock_acquire(&lock->plain);
    biased_lock_take_over(lock);
}

/* For a thread that takes it in a loop, and would otherwise win it back before a sleeper woke. */
static inline void biased_lock_acquire_politely(struct biased_lock *lock)
{
    if (likely(biased_lock_enter_as_owner(lock)))
        return;
    lock_let_waiters_go_first(&lock->plain);
    lock_acquire(&lock->plain);
    biased_lock_take_over(lock);
}

/* Takes the lock only if no other thread holds it, waits for it or owns it. */
static inline bool biased_lock_try_politely(struct biased_lock *lock)
{
    if (likely(biased_lock_enter_as_owner(lock)))
        return true;
    if (atomic_load_explicit(&lock->owner, memory_order_relaxed) ||
        !lock_try_politely(&lock->plain))
        return false;
    biased_lock_take_over(lock);
    return true;
}

static inline void biased_lock_leave_as_owner(struct biased_lock *lock)
{
    atomic_store_explicit(&lock->entered_by->inside, false, memory_order_release);
}

static inline void biased_lock_release(struct biased_lock *lock)
{
    if (likely(lock->entered_by)) {
        biased_lock_leave_as_owner(lock);
        return;
    }
    lock->entered_by = atomic_load_explicit(&lock->owner, memory_order_relaxed);
    lock_release(&lock->plain);
}

/* For a holder that found nothing to do. A thread that only polls must not earn the bias, or every
 * other thread's send would pay to take it away. */
static inline void biased_lock_discount(struct biased_lock *lock)
{
    if (unlikely(!lock->entered_by))
        lock->streak--;
}

/* For a thread that must not wait. The answer may be stale at once. */
static inline bool biased_lock_seems_held(struct biased_lock *lock)
{
    bool is_held = lock_is_held(&lock->plain);
    for (int seat = 0; seat < BIAS_SEATS; seat++)
        is_held |= atomic_load_explicit(&lock->seats[seat].inside, memory_order_relaxed);
    return is_held;
}
