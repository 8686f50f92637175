/* The pusher's thread. */
#include "port/pusher.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/thread.h"
#include "core/core.h"

#include <poll.h>
#include <sys/timerfd.h>
#include <unistd.h>

void pusher_init(struct pusher *pusher, struct context *context)
{
    *pusher = (struct pusher){.context = context};
}

static void *run(void *arg)
{
    struct pusher *pusher = arg;
    struct pollfd watched[MAX_LANES];
    unsigned count = pusher->context->lane_count;
    for (unsigned index = 0; index < count; index++)
        watched[index] = (struct pollfd){pusher->timers[index], POLLIN, 0};
    while (!pusher->must_stop) {
        poll(watched, count, -1);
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

static void close_timers(struct pusher *pusher, unsigned count)
{
    while (count > 0)
        close_if_open(pusher->timers[--count]);
}

static bool start(struct pusher *pusher)
{
    unsigned count = 0;
    while (count < pusher->context->lane_count &&
           (pusher->timers[count] =
                close_on_fork(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK))) >= 0)
        count++;
    if (count == pusher->context->lane_count &&
        thread_start(&pusher->thread, "parcel-push", run, pusher, NULL) == 0)
        return true;
    close_timers(pusher, count);
    return false;
}

static void set_timer(int timer, uint64_t delay)
{
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value = timespec_of(delay)}, NULL);
}

bool pusher_set_timer(struct pusher *pusher, unsigned lane, uint64_t delay)
{
    lock_acquire(&pusher->lock);
    if (!pusher->is_running && !pusher->must_stop)
        pusher->is_running = start(pusher);
    bool is_set = pusher->is_running && !pusher->must_stop;
    if (is_set)
        set_timer(pusher->timers[lane], delay);
    lock_release(&pusher->lock);
    return is_set;
}

void pusher_stop(struct pusher *pusher)
{
    lock_acquire(&pusher->lock);
    pusher->must_stop = true;
    lock_release(&pusher->lock);
    if (!pusher->is_running)
        return;
    set_timer(pusher->timers[0], 1);
    pthread_join(pusher->thread, NULL);
    close_timers(pusher, pusher->context->lane_count);
    pusher->is_running = false;
}
