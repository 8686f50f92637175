/* What makes a run under valgrind the same every time. One file of a program may include it. */
#pragma once

#include <parcel/parcel.h>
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

static inline void must(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "%s\n", parcel_strerror(status));
    _exit(1);
}
