/* The pusher's thread. */
#include "port/pusher.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/thread.h"
#include "core/core.h"

#include <poll.h>
#include <sys/eventfd.h>

/* It pushes a lane that has had no pass in one whole pause, so a parcel waits for two at most.
 * While only stalled peers keep it busy, it looks ever less often. */
#define SHORTEST_PAUSE (500 * MICROSECOND)
#define LONGEST_PAUSE (16 * MILLISECOND)

void pusher_init(struct pusher *pusher, struct context *context)
{
    *pusher = (struct pusher){.context = context, .bell = -1};
}

struct sighting {
    uint64_t pass;
    bool is_stalled; /* parcels were left at the last push */
};

enum need { NEEDED_NEVER, NEEDED_LATER, NEEDED_SOON };

static enum need push_unserved(struct lane *lane, struct sighting *last)
{
    bool has_moved = false;
    if ((lane->needs_pusher || last->is_stalled) && lane_pass(lane) == last->pass) {
        biased_lock_acquire_politely(&lane->lock);
        uint64_t before = lane_progress(lane);
        last->is_stalled = pass_push_alone(lane);
        has_moved = last->is_stalled && lane_progress(lane) != before;
        lane_unlock(lane);
    }
    last->pass = lane_pass(lane);
    if (lane->needs_pusher || has_moved)
        return NEEDED_SOON;
    return last->is_stalled ? NEEDED_LATER : NEEDED_NEVER;
}

static void *run(void *arg)
{
    struct pusher *pusher = arg;
    struct context *context = pusher->context;
    struct sighting sightings[MAX_LANES] = {0};
    for (uint64_t pause = SHORTEST_PAUSE; !pusher->must_stop;) {
        enum need need = NEEDED_NEVER;
        for (unsigned index = 0; index < context->lane_count; index++)
            need =
                (enum need)max_u64(need, push_unserved(&context->lanes[index], &sightings[index]));
        if (need != NEEDED_SOON && atomic_exchange(&pusher->is_awake, false))
            continue; /* a lane that asked just before that has not rung */
        pause = need == NEEDED_SOON ? SHORTEST_PAUSE : min_u64(2 * pause, LONGEST_PAUSE);
        struct timespec timeout = timespec_of(pause);
        eventfd_t rings;
        if (!pusher->must_stop && ppoll(&(struct pollfd){pusher->bell, POLLIN, 0}, 1,
                                        need == NEEDED_NEVER ? NULL : &timeout, NULL) > 0) {
            eventfd_read(pusher->bell, &rings);
            for (unsigned index = 0; index < context->lane_count; index++)
                sightings[index].pass = 0; /* its thread may be about to send more */
        }
    }
    return NULL;
}

static void start(struct pusher *pusher)
{
    pusher->bell = close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (pusher->bell >= 0 && thread_start(&pusher->thread, "parcel-push", run, pusher, NULL) == 0)
        return;
    close_if_open(pusher->bell);
    pusher->bell = -1;
}

bool pusher_wake(struct pusher *pusher)
{
    if (pusher->is_awake)
        return true;
    lock_acquire(&pusher->lock);
    if (pusher->bell < 0 && !pusher->must_stop)
        start(pusher);
    bool runs = pusher->bell >= 0 && !pusher->must_stop;
    if (runs) {
        pusher->is_awake = true;
        eventfd_write(pusher->bell, 1);
    }
    lock_release(&pusher->lock);
    return runs;
}

void pusher_stop(struct pusher *pusher)
{
    lock_acquire(&pusher->lock);
    pusher->must_stop = true;
    lock_release(&pusher->lock);
    if (pusher->bell < 0)
        return;
    eventfd_write(pusher->bell, 1);
    pthread_join(pusher->thread, NULL);
    close_if_open(pusher->bell);
    pusher->bell = -1;
}
