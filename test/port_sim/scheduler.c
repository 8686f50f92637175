/* Hands the one right to run from thread to thread, and keeps the clock. */
#include "world.h"

#include "base/util.h"

#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { MOST_THREADS = 1100 };

#define LONGEST_RUN (1800 * SECOND)

struct world world;

static struct thread {
    pthread_t id;
    sem_t turn;
    void *(*run)(void *);
    void *arg;
    unsigned process;
    bool has_ended;
    /* What it waits for. */
    uint64_t wakes_at;
    struct pollfd *watched;
    nfds_t watched_count;
    const struct thread *joined;
} threads[MOST_THREADS];

static size_t thread_count;
static uint64_t stopped_until[MOST_THREADS];
static _Thread_local struct thread *self;

/* A timer is an eventfd. Ours is a second descriptor for it, which outlasts its owner's. */
static struct timer {
    int theirs, ours;
    uint64_t fires_at;
} timers[MOST_THREADS];

static size_t timer_count;

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names

static uint64_t due_of(const struct thread *thread)
{
    uint64_t due = thread->has_ended ? NEVER : thread->wakes_at;
    if (due > world.now && !thread->has_ended && stopped_until[thread->process] <= world.now &&
        ((thread->joined && thread->joined->has_ended) ||
         (thread->watched_count > 0 && poll(thread->watched, thread->watched_count, 0) > 0)))
        due = world.now;
    return max_u64(due, stopped_until[thread->process]);
}

/* Returns when the next is due. */
static uint64_t fire_timers(void)
{
    uint64_t next = NEVER;
    for (struct timer *timer = timers; timer < timers + timer_count; timer++) {
        if (timer->fires_at <= world.now &&
            write(timer->ours, &(uint64_t){1}, sizeof(uint64_t)) > 0)
            timer->fires_at = NEVER;
        next = min_u64(next, timer->fires_at);
    }
    return next;
}

static struct thread *choose(void)
{
    for (;;) {
        struct thread *soonest = NULL;
        uint64_t earliest = fire_timers();
        for (size_t i = 0, first = below(thread_count); i < thread_count && earliest > world.now;
             i++) {
            uint64_t due = due_of(&threads[(first + i) % thread_count]);
            if (due < earliest) {
                earliest = due;
                soonest = &threads[(first + i) % thread_count];
            }
        }
        REQUIRE(earliest < LONGEST_RUN, "every thread is asleep for good");
        world.now = max_u64(world.now, earliest);
        if (soonest)
            return soonest;
    }
}

static void await_turn(void)
{
    while (sem_wait(&self->turn) != 0)
        continue;
}

static void block(uint64_t duration, struct pollfd *watched, nfds_t count,
                  const struct thread *joined)
{
    self->wakes_at = duration == NEVER ? NEVER : world.now + duration;
    self->watched = watched;
    self->watched_count = count;
    self->joined = joined;
    struct thread *next = choose();
    if (next == self)
        return;
    sem_post(&next->turn);
    await_turn();
}

void world_sleep(uint64_t duration)
{
    block(duration, NULL, 0, NULL);
}

static void maybe_preempt(void)
{
    if (self && below(1000) < world.preemption)
        world_sleep(below(4) ? 0 : below(300 * MICROSECOND));
}

void world_open(uint64_t seed, unsigned preemption)
{
    world = (struct world){seed, pattern_mix(seed, 0), SECOND, preemption};
    self = threads;
    *self = (struct thread){0};
    sem_init(&self->turn, 0, 0);
    thread_count = 1;
    while (timer_count > 0)
        close(timers[--timer_count].ours);
    for (size_t process = 0; process < MOST_THREADS; process++)
        stopped_until[process] = 0;
}

void process_enter(unsigned process)
{
    self->process = process;
}

unsigned process_current(void)
{
    return self->process;
}

void process_stop_until(unsigned process, uint64_t time)
{
    stopped_until[process] = time;
}

/* ---- The calls. Threads that are not the simulator's get the real ones. ---- */

WRAP(int, clock_gettime, (clockid_t clock, struct timespec *now))
{
    if (!self)
        return __real_clock_gettime(clock, now);
    maybe_preempt();
    world.now += 2 * MICROSECOND;
    *now = timespec_of(world.now -
                       (clock == CLOCK_MONOTONIC_COARSE ? world.now % (4 * MILLISECOND) : 0));
    return 0;
}

static uint64_t duration_of(const struct timespec *time)
{
    return time ? (uint64_t)time->tv_sec * SECOND + (uint64_t)time->tv_nsec : NEVER;
}

WRAP(int, ppoll,
     (struct pollfd * watched, nfds_t count, const struct timespec *timeout, const sigset_t *mask))
{
    if (!self)
        return __real_ppoll(watched, count, timeout, mask);
    block(duration_of(timeout), watched, count, NULL);
    return poll(watched, count, 0);
}

WRAP(int, epoll_wait, (int epoll, struct epoll_event *events, int most, int timeout_ms))
{
    if (self && timeout_ms != 0)
        block(timeout_ms < 0 ? NEVER : (uint64_t)timeout_ms * MILLISECOND,
              &(struct pollfd){epoll, POLLIN, 0}, 1, NULL);
    return __real_epoll_wait(epoll, events, most, self ? 0 : timeout_ms);
}

WRAP(int, nanosleep, (const struct timespec *time, struct timespec *left))
{
    if (!self)
        return __real_nanosleep(time, left);
    world_sleep(duration_of(time));
    return 0;
}

WRAP(int, sched_yield, (void))
{
    if (!self)
        return __real_sched_yield();
    world_sleep(20 * MICROSECOND);
    return 0;
}

WRAP(int, eventfd_write, (int bell, eventfd_t value))
{
    maybe_preempt();
    return __real_eventfd_write(bell, value);
}

WRAP(int, eventfd_read, (int bell, eventfd_t *value))
{
    maybe_preempt();
    return __real_eventfd_read(bell, value);
}

WRAP(int, timerfd_create, (int clock, int flags))
{
    if (!self)
        return __real_timerfd_create(clock, flags);
    int timer = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    REQUIRE(timer >= 0 && timer_count < count_of(timers), "too many timers");
    timers[timer_count++] = (struct timer){timer, dup(timer), NEVER};
    return timer;
}

WRAP(int, timerfd_settime,
     (int descriptor, int flags, const struct itimerspec *time, struct itimerspec *old))
{
    if (!self)
        return __real_timerfd_settime(descriptor, flags, time, old);
    maybe_preempt();
    struct timer *timer = timers + timer_count - 1;
    while (timer->theirs != descriptor)
        timer--;
    uint64_t value = duration_of(&time->it_value);
    __real_eventfd_read(timer->ours, &(eventfd_t){0});
    timer->fires_at = value == 0 ? NEVER : value + (flags & TFD_TIMER_ABSTIME ? 0 : world.now);
    return 0;
}

/* A futex may wake for no reason, so waiting on one is a nap. */
WRAP(long, syscall, (long number, ...))
{
    va_list list;
    long arguments[4];
    va_start(list, number);
    for (size_t i = 0; i < count_of(arguments); i++)
        arguments[i] = va_arg(list, long);
    va_end(list);
    if (!self || number != SYS_futex)
        return __real_syscall(number, arguments[0], arguments[1], arguments[2], arguments[3]);
    if ((int)arguments[1] == FUTEX_WAIT_PRIVATE)
        world_sleep(20 * MICROSECOND);
    return 0;
}

static void *run_thread(void *thread)
{
    self = thread;
    await_turn();
    self->run(self->arg);
    self->has_ended = true;
    sem_post(&choose()->turn);
    return NULL;
}

WRAP(int, pthread_create,
     (pthread_t * id, const pthread_attr_t *attributes, void *(*run)(void *), void *arg))
{
    if (!self)
        return __real_pthread_create(id, attributes, run, arg);
    REQUIRE(thread_count < MOST_THREADS, "too many threads");
    struct thread *thread = &threads[thread_count++];
    *thread = (struct thread){.run = run, .arg = arg, .process = self->process};
    sem_init(&thread->turn, 0, 0);
    int result = __real_pthread_create(id, attributes, run_thread, thread);
    thread->id = *id;
    return result;
}

WRAP(int, pthread_join, (pthread_t id, void **result))
{
    for (size_t i = thread_count; self && i-- > 1;)
        if (pthread_equal(threads[i].id, id)) {
            block(NEVER, NULL, 0, &threads[i]);
            break;
        }
    return __real_pthread_join(id, result);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)
