/* Monotonic time in nanoseconds, and deadlines on it. */
#pragma once

#include <stdint.h>
#include <time.h>

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)
#define NEVER UINT64_MAX

static inline uint64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* Several times cheaper, and behind by up to a few milliseconds. */
static inline uint64_t clock_roughly_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t deadline_after(int timeout_ms)
{
    return timeout_ms < 0 ? NEVER : clock_now() + (uint64_t)timeout_ms * MILLISECOND;
}

static inline uint64_t time_until(uint64_t deadline, uint64_t now)
{
    return deadline > now ? deadline - now : 0;
}

/* As a time-out, rounded up. */
static inline int milliseconds_until(uint64_t deadline)
{
    return deadline == NEVER
               ? -1
               : (int)((time_until(deadline, clock_now()) + MILLISECOND - 1) / MILLISECOND);
}

static inline struct timespec timespec_of(uint64_t nanoseconds)
{
    return (struct timespec){(time_t)(nanoseconds / SECOND), (long)(nanoseconds % SECOND)};
}

/* Nanoseconds since 1970, for comparing with other hosts. */
static inline uint64_t clock_time_of_day(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}
