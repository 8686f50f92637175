/* One descriptor for the caller's own epoll: the links' descriptors, a bell and a timer, joined. */
#include "base/clock.h"
#include "base/files.h"
#include "port/port.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

static bool watch(int epoll, int file)
{
    return epoll_ctl(epoll, EPOLL_CTL_ADD, file, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

void descriptor_close(struct descriptor *descriptor, struct waiting *waiting)
{
    if (!descriptor->sleeper)
        return;
    close_if_open(descriptor->epoll);
    close_if_open(descriptor->timer);
    sleepers_give(&waiting->sleepers, descriptor->sleeper);
    descriptor->sleeper = NULL;
}

/* Those that are watched already are refused, which does no harm. */
static bool watch_links(const struct descriptor *descriptor, const struct context *context)
{
    bool watches = true;
    for (unsigned index = 0; index < context->lane_count; index++)
        for (enum transport transport = 0; transport < TRANSPORT_SELF; transport++) {
            int file = context->lanes[index].descriptors[transport];
            watches &= file < 0 || watch(descriptor->epoll, file) || errno == EEXIST;
        }
    return watches;
}

int descriptor_add_links(struct descriptor *descriptor, const struct waiting *waiting)
{
    lock_acquire(&descriptor->lock);
    bool watches = !descriptor->sleeper || watch_links(descriptor, waiting->context);
    lock_release(&descriptor->lock);
    return watches ? 0 : PARCEL_ESYSTEM;
}

static bool build(struct descriptor *descriptor, struct waiting *waiting)
{
    descriptor->sleeper = sleepers_take(&waiting->sleepers);
    if (!descriptor->sleeper)
        return false;
    descriptor->epoll = epoll_create1(EPOLL_CLOEXEC);
    descriptor->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    bool built = watch(descriptor->epoll, descriptor->timer) &&
                 watch(descriptor->epoll, descriptor->sleeper->bell) &&
                 watch_links(descriptor, waiting->context);
    if (!built)
        descriptor_close(descriptor, waiting);
    return built;
}

int descriptor_open(struct descriptor *descriptor, struct waiting *waiting)
{
    lock_acquire(&descriptor->lock);
    int result =
        descriptor->sleeper || build(descriptor, waiting) ? descriptor->epoll : PARCEL_ESYSTEM;
    lock_release(&descriptor->lock);
    return result;
}

static int arm(struct descriptor *descriptor, struct waiting *waiting)
{
    uint64_t wake_at = NEVER;
    sleepers_dismiss(&waiting->sleepers, descriptor->sleeper);
    sleepers_enlist(&waiting->sleepers, descriptor->sleeper, (struct interest){0}, false);
    if (!waiting_arm(waiting, waiting_all_lanes(waiting), clock_now(), &wake_at))
        return PARCEL_EAGAIN;
    /* Setting a timer also clears it. A time of zero would switch it off. */
    struct itimerspec alarm = {.it_value = timespec_of(wake_at == NEVER ? 0 : max_u64(wake_at, 1))};
    timerfd_settime(descriptor->timer, TFD_TIMER_ABSTIME, &alarm, NULL);
    return 0;
}

int descriptor_arm(struct descriptor *descriptor, struct waiting *waiting)
{
    lock_acquire(&descriptor->lock);
    int status = descriptor->sleeper ? arm(descriptor, waiting) : PARCEL_ESTATE;
    lock_release(&descriptor->lock);
    return status;
}
