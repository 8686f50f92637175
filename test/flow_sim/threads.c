/* Passes one baton among the threads. The linker sends pthread_create and pthread_join here. */
#include "world.h"

#include "pattern.h"

#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdlib.h>

enum { MOST_THREADS = MOST_MEMBERS * (2 + MOST_MEMBERS), MOST_TURNS = 3000000 };

struct world world;

static struct thread {
    pthread_t id;
    sem_t baton;
    void *(*run)(void *);
    void *arg;
    bool lives, is_joined;
    unsigned eagerness; /* so that some threads lag far behind */
} threads[MOST_THREADS];
static size_t thread_count;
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
    *thread = (struct thread){.lives = true, .eagerness = 1 + (unsigned)below(8)};
    sem_init(&thread->baton, 0, 0);
    return thread;
}

void threads_begin(uint64_t seed)
{
    world = (struct world){.seed = seed, .random = seed};
    thread_count = 0;
    self = add_thread();
}

static struct thread *pick(void)
{
    struct thread *next = NULL;
    while (!next || !next->lives || below(8) >= next->eagerness)
        next = &threads[below(thread_count)];
    return next;
}

static void await_baton(void)
{
    while (sem_wait(&self->baton) != 0)
        continue;
}

void threads_yield(void)
{
    REQUIRE(++world.turns < MOST_TURNS, "the flow hangs");
    struct thread *next = pick();
    if (next == self)
        return;
    sem_post(&next->baton);
    await_baton();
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

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg)
{
    struct thread *thread = add_thread();
    thread->run = run;
    thread->arg = arg;
    int result = __real_pthread_create(&thread->id, attributes, run_in_turn, thread);
    *id = thread->id;
    return result;
}

int __wrap_pthread_join(pthread_t id, void **result)
{
    struct thread *thread = threads + 1;
    while (thread->is_joined || !pthread_equal(thread->id, id))
        thread++;
    while (thread->lives)
        threads_yield();
    int status = __real_pthread_join(id, result);
    thread->is_joined = true;
    return status;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)
