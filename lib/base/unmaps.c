/* A thread that changes a watched mapping waits until our thread has read the news. It may hold any
 * lock meanwhile, malloc's too, so our thread takes none and allocates nothing. */
#include "base/unmaps.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/host.h"
#include "base/lock.h"
#include "base/thread.h"

#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

/* Older headers lack these. The first needs no privilege. The second came with Linux 5.18. */
enum { USER_MODE_ONLY = 1, FEATURE_EXACT_ADDRESS = 1 << 11 };
enum { CHANGES_KEPT = 1024 };
#define LONGEST_MADVISE (10 * SECOND)

struct unmaps {
    int events, bell;
    pthread_t thread;
    atomic_bool must_stop;
    atomic_uint readings; /* odd while news may have been read, and not yet be counted */
    _Atomic uint64_t count;
    struct {
        _Atomic uintptr_t start, end;
        _Atomic uint64_t may_last_until; /* madvise tells first, and drops the pages afterwards */
    } changes[CHANGES_KEPT];
};

static struct shared {
    struct lock lock;
    struct unmaps *unmaps;
    unsigned users;
} shared;

/* ---- The thread ---- */

static void read_news(struct unmaps *unmaps)
{
    struct uffd_msg news;
    unmaps->readings++;
    if (read(unmaps->events, &news, sizeof news) == sizeof news) {
        bool has_moved = news.event == UFFD_EVENT_REMAP;
        size_t place = unmaps->count % CHANGES_KEPT;
        unmaps->changes[place].start = has_moved ? news.arg.remap.from : news.arg.remove.start;
        unmaps->changes[place].end =
            has_moved ? news.arg.remap.from + news.arg.remap.len : news.arg.remove.end;
        unmaps->changes[place].may_last_until =
            news.event == UFFD_EVENT_REMOVE ? clock_roughly_now() + LONGEST_MADVISE : 0;
        unmaps->count++;
    }
    unmaps->readings++;
}

static void *run(void *arg)
{
    struct unmaps *unmaps = arg;
    struct pollfd watched[] = {{unmaps->events, POLLIN, 0}, {unmaps->bell, POLLIN, 0}};
    while (!unmaps->must_stop)
        if (ppoll(watched, count_of(watched), NULL, NULL) > 0)
            read_news(unmaps);
    return NULL;
}

/* ---- Opening and closing ---- */

/* Before Linux 5.15, the end of one change hid any other that was under way. */
static bool ask_for_events(int events)
{
    struct uffdio_api api = {
        UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP,
        0};
    return ioctl(events, UFFDIO_API, &api) == 0 &&
           (host_kernel_is_at_least(5, 15) || api.features & FEATURE_EXACT_ADDRESS);
}

static void destroy(struct unmaps *unmaps)
{
    close_if_open(unmaps->events);
    close_if_open(unmaps->bell);
    free(unmaps);
}

static struct unmaps *create(void)
{
    struct unmaps *unmaps = calloc(1, sizeof *unmaps);
    if (!unmaps)
        return NULL;
    unmaps->events = userfaultfd_closed_on_fork(USER_MODE_ONLY);
    unmaps->bell = close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (unmaps->bell >= 0 && ask_for_events(unmaps->events) &&
        thread_start(&unmaps->thread, "parcel-unmaps", run, unmaps, NULL) == 0)
        return unmaps;
    destroy(unmaps);
    return NULL;
}

/* A child's mappings are not watched. */
static void forget_in_child(struct fork_hook *hook)
{
    (void)hook;
    shared = (struct shared){0};
}

static void add_fork_hook(void)
{
    static struct fork_hook hook = {.in_child = forget_in_child};
    fork_hook_add(&hook);
}

struct unmaps *unmaps_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_fork_hook);
    lock_acquire(&shared.lock);
    struct unmaps *unmaps = shared.unmaps = shared.unmaps ? shared.unmaps : create();
    shared.users += unmaps != NULL;
    lock_release(&shared.lock);
    return unmaps;
}

/* The userfaultfd must end before its reader does, or a munmap would wait for ever. Its number
 * stays in use meanwhile, since the thread may be about to read it. */
void unmaps_close(struct unmaps *unmaps)
{
    if (!unmaps)
        return;
    lock_acquire(&shared.lock);
    if (--shared.users == 0) {
        dup3(unmaps->bell, unmaps->events, O_CLOEXEC);
        unmaps->must_stop = true;
        eventfd_write(unmaps->bell, 1);
        pthread_join(unmaps->thread, NULL);
        destroy(unmaps);
        shared.unmaps = NULL;
    }
    lock_release(&shared.lock);
}

/* ---- Watching ---- */

/* Widens a range to whole mappings, since watching a part would split one. False unless they are
 * all of no file, and have no gaps. */
static bool widen_to_mappings(uintptr_t *start, uintptr_t *end)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL;
    size_t capacity = 0;
    uintptr_t reached = *start;
    while (maps && reached < *end && getline(&line, &capacity, maps) > 0) {
        char *rest = line;
        uintptr_t from = strtoull(rest, &rest, 16);
        uintptr_t to = strtoull(rest + 1, &rest, 16);
        int matched = 0;
        if (to <= reached)
            continue;
        if (from > reached || sscanf(rest, " %*3cp %*s 00:00 0%n", &matched) < 0 || matched == 0)
            break;
        *start = min_u64(*start, from);
        reached = to;
    }
    free(line);
    if (maps)
        fclose(maps);
    bool is_whole = reached >= *end;
    *end = reached;
    return is_whole;
}

/* No page is ever write-protected, so this mode brings events and no faults. */
bool unmaps_watch(struct unmaps *unmaps, uintptr_t base, size_t size)
{
    uintptr_t end = base + size;
    return widen_to_mappings(&base, &end) &&
           ioctl(unmaps->events, UFFDIO_REGISTER,
                 &(struct uffdio_register){{base, end - base}, UFFDIO_REGISTER_MODE_WP, 0}) == 0;
}

/* munmap frees its addresses before it tells us, so another thread may have them already. Until we
 * have been told, the kernel refuses even an empty request with EAGAIN. */
static bool is_changing(const struct unmaps *unmaps)
{
    return ioctl(unmaps->events, UFFDIO_ZEROPAGE, &(struct uffdio_zeropage){{0, 0}, 0, 0}) == 0 ||
           errno != EINVAL;
}

bool unmaps_catch_up(struct unmaps *unmaps, uint64_t *seen, unmaps_visitor *visit, void *arg)
{
    bool is_settled = !is_changing(unmaps);
    for (unsigned reading = unmaps->readings; reading % 2 == 1 && reading == unmaps->readings;)
        sched_yield();
    uint64_t first = *seen;
    uint64_t count = *seen = unmaps->count;
    for (uint64_t next = first; next < count && count - first < CHANGES_KEPT; next++)
        visit(arg, unmaps->changes[next % CHANGES_KEPT].start,
              unmaps->changes[next % CHANGES_KEPT].end);
    if (unmaps->count - first >= CHANGES_KEPT)
        visit(arg, 0, UINTPTR_MAX);
    return is_settled;
}

bool unmaps_may_be_dropping(const struct unmaps *unmaps, uintptr_t base, size_t size)
{
    uint64_t now = clock_roughly_now();
    for (size_t place = 0; place < CHANGES_KEPT; place++)
        if (unmaps->changes[place].may_last_until > now && unmaps->changes[place].end > base &&
            unmaps->changes[place].start < base + size)
            return true;
    return false;
}
