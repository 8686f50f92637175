/* A set of descriptors, and the pthread_atfork handlers that close them in a child. */
#include "base/fork.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Four times the kernel's default ceiling, fs.nr_open. Pages that are never used cost nothing. */
enum { MOST_DESCRIPTORS = 1 << 22 };

static pthread_once_t registration = PTHREAD_ONCE_INIT;
/* Held across a fork, so that the child's set agrees with its descriptors. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint64_t recorded[MOST_DESCRIPTORS / 64];
static int end_of_recorded;
static unsigned generation;
static bool has_handlers;
static struct list hooks = {&hooks, &hooks};

static void record(int descriptor)
{
    if (descriptor < 0 || descriptor >= MOST_DESCRIPTORS)
        return;
    recorded[descriptor / 64] |= UINT64_C(1) << descriptor % 64;
    if (descriptor >= end_of_recorded)
        end_of_recorded = descriptor + 1;
}

/* Returns whether it was in the set. */
static bool forget(int descriptor)
{
    if (descriptor < 0 || descriptor >= end_of_recorded ||
        !(recorded[descriptor / 64] >> descriptor % 64 & 1))
        return false;
    recorded[descriptor / 64] &= ~(UINT64_C(1) << descriptor % 64);
    return true;
}

static void before_fork(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    int cause = errno;
    pthread_mutex_unlock(&mutex);
    errno = cause;
}

static void in_child(void)
{
    for (int descriptor = 0; descriptor < end_of_recorded; descriptor++)
        if (forget(descriptor))
            close(descriptor);
    list_each (struct fork_hook, hook, &hooks, node)
        hook->in_child(hook);
    has_handlers = true;
    generation++;
    unlock();
}

/* A child that was forked in the middle of this runs it again, and must not get two sets. */
static void register_handlers(void)
{
    if (!has_handlers)
        pthread_atfork(before_fork, unlock, in_child);
}

static void lock(void)
{
    int cause = errno;
    pthread_once(&registration, register_handlers);
    pthread_mutex_lock(&mutex);
    errno = cause;
}

int close_on_fork(int descriptor)
{
    lock();
    record(descriptor);
    unlock();
    return descriptor;
}

void keep_on_fork(int descriptor)
{
    lock();
    forget(descriptor);
    unlock();
}

/* Other descriptors are closed outside the lock, since freeing a large file takes long. */
void close_and_forget(int descriptor)
{
    lock();
    bool was_recorded = forget(descriptor);
    if (was_recorded)
        close(descriptor);
    unlock();
    if (!was_recorded)
        close(descriptor);
}

int socket_closed_on_fork(int family, int type)
{
    lock();
    int made = socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    record(made);
    unlock();
    return made;
}

int accept_closed_on_fork(int listener)
{
    lock();
    int accepted = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    record(accepted);
    unlock();
    return accepted;
}

int userfaultfd_closed_on_fork(int flags)
{
    lock();
    int made = (int)syscall(SYS_userfaultfd, flags | O_CLOEXEC | O_NONBLOCK);
    record(made);
    unlock();
    return made;
}

void fork_hook_add(struct fork_hook *hook)
{
    lock();
    list_append(&hooks, &hook->node);
    unlock();
}

void fork_hook_remove(struct fork_hook *hook)
{
    lock();
    list_remove(&hook->node);
    unlock();
}

unsigned fork_generation(void)
{
    pthread_once(&registration, register_handlers);
    return generation;
}
