/* Passes one baton among the threads, and keeps the time. The linker sends pthread_create,
 * pthread_join, clock_gettime and nanosleep here. */
#include "world.h"

#include "pattern.h"

#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdlib.h>

enum { MOST_THREADS = 8 * MOST_PORTS, MOST_TURNS = 3000000 };

struct world world;

static struct thread {
    pthread_t id;
    sem_t baton;
    void *(*run)(void *);
    void *arg;
    parcel_port *port; /* or NULL */
    bool (*is_ready)(void *arg);
    void *ready_arg;
    uint64_t deadline;
    bool lives, is_joined;
    unsigned eagerness; /* so that some threads lag far behind */
} threads[MOST_THREADS];
static size_t thread_count;
static parcel_port *next_port;
static _Thread_local struct thread *self;

uint64_t below(uint64_t bound)
{
    return pattern_below(&world.random, bound);
}

static struct thread *add_thread(void)
{
    struct thread *thread = threads;
    while (thread < threads + thread_count && !thread->is_joined)
        thread++;
    REQUIRE(thread < threads + MOST_THREADS, "too many threads");
    thread_count += thread == threads + thread_count;
    *thread =
        (struct thread){.lives = true, .eagerness = 1 + (unsigned)below(8) * (unsigned)below(3)};
    sem_init(&thread->baton, 0, 0);
    return thread;
}

void threads_begin(uint64_t seed)
{
    world = (struct world){.seed = seed, .random = seed, .now = SECOND};
    thread_count = 0;
    self = add_thread();
}

void threads_give_next_to(parcel_port *port)
{
    next_port = port;
}

/* A stopped port's peers lose it after a time, and that can make a thread ready. */
static uint64_t next_event(void)
{
    uint64_t next = NEVER;
    for (const struct thread *thread = threads; thread < threads + thread_count; thread++) {
        uint64_t stopped_at = thread->port ? thread->port->stopped_at : NEVER;
        uint64_t due = stopped_at == NEVER ? thread->deadline : stopped_at + world.peer_timeout;
        if (thread->lives && due > world.now)
            next = min_u64(next, due);
    }
    return next;
}

static bool can_run(const struct thread *thread)
{
    return thread->lives && (!thread->port || thread->port->stopped_at == NEVER) &&
           (thread->deadline <= world.now ||
            (thread->is_ready && thread->is_ready(thread->ready_arg)));
}

static struct thread *pick(void)
{
    for (;;) {
        struct thread *next = NULL;
        unsigned total = 0;
        for (struct thread *thread = threads; thread < threads + thread_count; thread++)
            if (can_run(thread) && below(total += thread->eagerness) < thread->eagerness)
                next = thread;
        if (next)
            return next;
        world.now = next_event();
        REQUIRE(world.now != NEVER, "the flow hangs");
    }
}

static void await_baton(void)
{
    while (sem_wait(&self->baton) != 0)
        continue;
}

void threads_wait(bool (*is_ready)(void *arg), void *arg, uint64_t deadline)
{
    REQUIRE(++world.turns < MOST_TURNS, "the flow hangs");
    world.now += MICROSECOND;
    self->is_ready = is_ready;
    self->ready_arg = arg;
    self->deadline = deadline;
    struct thread *next = pick();
    if (next == self)
        return;
    sem_post(&next->baton);
    await_baton();
}

void threads_yield(void)
{
    threads_wait(NULL, NULL, 0);
}

static bool has_ended(void *thread)
{
    return !((struct thread *)thread)->lives;
}

static void *run_in_turn(void *thread)
{
    self = thread;
    await_baton();
    self->run(self->arg);
    self->lives = false;
    sem_post(&pick()->baton);
    return NULL;
}

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's names
int __real_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg);
int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg);
int __real_pthread_join(pthread_t id, void **result);
int __wrap_pthread_join(pthread_t id, void **result);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_nanosleep(const struct timespec *time, struct timespec *left);

int __wrap_nanosleep(const struct timespec *time, struct timespec *left)
{
    (void)left;
    threads_wait(NULL, NULL, world.now + (uint64_t)time->tv_nsec);
    return 0;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    (void)clock;
    *time = timespec_of(world.now);
    return 0;
}

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg)
{
    struct thread *thread = add_thread();
    thread->run = run;
    thread->arg = arg;
    thread->port = next_port ? next_port : self->port;
    next_port = NULL;
    int result = __real_pthread_create(&thread->id, attributes, run_in_turn, thread);
    *id = thread->id;
    return result;
}

int __wrap_pthread_join(pthread_t id, void **result)
{
    struct thread *thread = threads + 1;
    while (thread->is_joined || !pthread_equal(thread->id, id))
        thread++;
    if (thread->lives) /* or else its joiner may hold a lock */
        threads_wait(has_ended, thread, NEVER);
    int status = __real_pthread_join(id, result);
    thread->is_joined = true;
    return status;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)
