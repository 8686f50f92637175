/* The biased lock excludes, while its bias is granted and taken away again and again. */
#include "base/biased_lock.h"
#include "base/clock.h"

#include <criterion/criterion.h>
#include <pthread.h>

enum { THREADS = 3, TURNS = 200000 };

static struct biased_lock lock;
static volatile uint64_t total;
static uint64_t biased_turns;

static void *add(void *arg)
{
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % 5 != 0 || !biased_lock_try_politely(&lock))
            biased_lock_acquire(&lock);
        total = total + 1;
        biased_turns += lock.entered_by != NULL;
        if (lock.streak_needed > 0)
            lock.streak_needed = 2; /* far more changes of hands than real use allows */
        biased_lock_release(&lock);
    }
    return arg;
}

Test(lock, no_update_is_lost)
{
    pthread_t threads[THREADS];
    biased_lock_allow(&lock);
    if (lock.streak_needed == 0)
        cr_skip_test("this kernel has no membarrier, so locks are never biased");
    for (int i = 0; i < THREADS; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, add, NULL), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    cr_assert_eq(total, (uint64_t)THREADS * TURNS);
    cr_assert(biased_turns > 0 && biased_turns < total);
}

static void *take_once(void *arg)
{
    biased_lock_acquire(&lock);
    biased_lock_release(&lock);
    return arg;
}

/* Earns the bias, and has another thread take it away. Returns how many turns that took. */
static unsigned turns_to_earn_bias(uint64_t granted_at)
{
    pthread_t other;
    unsigned turns = 0;
    for (; !lock.owner; turns++) {
        cr_assert_lt(turns, TURNS);
        take_once(NULL);
    }
    lock.granted_at = granted_at;
    cr_assert(pthread_create(&other, NULL, take_once, NULL) == 0 && pthread_join(other, NULL) == 0);
    return turns;
}

Test(lock, only_a_short_bias_makes_the_next_harder_to_earn)
{
    biased_lock_allow(&lock);
    if (lock.streak_needed == 0)
        cr_skip_test("this kernel has no membarrier, so locks are never biased");
    unsigned first = turns_to_earn_bias(NEVER);
    cr_assert_eq(turns_to_earn_bias(NEVER), 2 * first);
    cr_assert_eq(turns_to_earn_bias(clock_now() - SECOND), 4 * first);
    cr_assert_eq(turns_to_earn_bias(NEVER), first);
}
