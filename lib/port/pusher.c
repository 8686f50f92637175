/* The pusher's thread. */
#include "port/pusher.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/thread.h"
#include "engine/pass.h"
#include "lane/lane.h"

#include <poll.h>
#include <sys/eventfd.h>

/* It looks less often the longer it has been needed, so that it takes little from a busy core. */
#define FIRST_PAUSE (250 * MICROSECOND)
#define LONGEST_PAUSE (16 * MILLISECOND)

void pusher_init(struct pusher *pusher, struct context *context)
{
    *pusher = (struct pusher){.context = context, .bell = -1};
}

/* `passes` holds each lane's count at the last look. Returns whether any still needs us. */
static bool push_unserved(struct context *context, uint64_t *passes)
{
    bool is_needed = false;
    for (unsigned index = 0; index < context->lane_count; index++) {
        struct lane *lane = &context->lanes[index];
        if (lane_needs_pusher(lane) && lane_pass(lane) == passes[index]) {
            lane_lock_politely(lane);
            pass_push_alone(lane);
            lane_unlock(lane);
        }
        passes[index] = lane_pass(lane);
        is_needed |= lane_needs_pusher(lane);
    }
    return is_needed;
}

static void *run(void *arg)
{
    struct pusher *pusher = arg;
    uint64_t passes[MAX_LANES] = {0};
    for (uint64_t pause = FIRST_PAUSE; !pusher->must_stop;) {
        eventfd_t rings;
        eventfd_read(pusher->bell, &rings);
        bool is_needed = push_unserved(pusher->context, passes);
        if (!is_needed && atomic_exchange(&pusher->is_awake, false))
            continue; /* a lane that asked just before that has not rung */
        struct timespec timeout = timespec_of(pause);
        pause = is_needed ? min_u64(2 * pause, LONGEST_PAUSE) : FIRST_PAUSE;
        if (!pusher->must_stop)
            ppoll(&(struct pollfd){pusher->bell, POLLIN, 0}, 1, is_needed ? &timeout : NULL, NULL);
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
