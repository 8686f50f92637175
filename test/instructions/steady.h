/* What makes a run under valgrind the same every time. One file of a program may include it. */
#pragma once

#include <parcel/parcel.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static atomic_bool clock_stands;

/* The library does some work by the clock, which would make the count depend on the machine. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
int clock_gettime(clockid_t clock, struct timespec *now)
{
    static _Thread_local struct timespec last;
    if (!clock_stands)
        syscall(SYS_clock_gettime, clock, &last);
    *now = last;
    return 0;
}

/* No time-out passes either, or the pusher's work would count as that of the thread it interrupts.
 */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
int ppoll(struct pollfd *watched, nfds_t count, const struct timespec *timeout,
          const sigset_t *mask)
{
    struct timespec left = timeout ? *timeout : (struct timespec){0};
    bool is_endless = !timeout || (clock_stands && (left.tv_sec > 0 || left.tv_nsec > 0));
    return (int)syscall(SYS_ppoll, watched, count, is_endless ? NULL : &left, mask, sizeof(long));
}

static inline void must(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "%s\n", parcel_strerror(status));
    _exit(1);
}
