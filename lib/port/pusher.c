/* The pusher's thread. */
#include "port/pusher.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/thread.h"
#include "core/core.h"

#include <poll.h>
#include <sys/timerfd.h>
#include <unistd.h>

int pusher_open(struct pusher *pusher, struct context *context, parcel_error *error)
{
    for (pusher->context = context; pusher->count < context->lane_count; pusher->count++) {
        int timer = close_on_fork(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
        if (timer < 0)
            return fail_errno(error, PARCEL_ESYSTEM, "cannot make a lane's timer");
        pusher->timers[pusher->count] = timer;
    }
    return 0;
}

static void *run(void *arg)
{
    struct pusher *pusher = arg;
    struct pollfd watched[MAX_LANES];
    unsigned count = pusher->count;
    for (unsigned index = 0; index < count; index++)
        watched[index] = (struct pollfd){pusher->timers[index], POLLIN, 0};
    while (!pusher->must_stop) {
        ppoll(watched, count, NULL, NULL);
        for (unsigned index = 0; index < count && !pusher->must_stop; index++) {
            struct lane *lane = &pusher->context->lanes[index];
            if (!watched[index].revents ||
                read(watched[index].fd, &(uint64_t){0}, sizeof(uint64_t)) < 0)
                continue;
            biased_lock_acquire_politely(&lane->lock);
            pass_push_alone(lane);
            lane_unlock(lane);
        }
    }
    return NULL;
}

static void set_timer(int timer, uint64_t delay)
{
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value = timespec_of(delay)}, NULL);
}

/* Once the thread runs, lanes share nothing here that is written. */
bool pusher_set_timer(struct pusher *pusher, unsigned lane, uint64_t delay)
{
    if (!pusher->is_running) {
        lock_acquire(&pusher->lock);
        if (!pusher->is_running && !pusher->must_stop)
            pusher->is_running =
                thread_start(&pusher->thread, "parcel-push", run, pusher, NULL) == 0;
        lock_release(&pusher->lock);
    }
    if (!pusher->is_running || pusher->must_stop)
        return false;
    set_timer(pusher->timers[lane], delay);
    return true;
}

void pusher_stop(struct pusher *pusher)
{
    lock_acquire(&pusher->lock);
    pusher->must_stop = true;
    lock_release(&pusher->lock);
    if (pusher->is_running) {
        set_timer(pusher->timers[0], 1);
        pthread_join(pusher->thread, NULL);
    }
    while (pusher->count > 0)
        close_if_open(pusher->timers[--pusher->count]);
    pusher->is_running = false;
}
