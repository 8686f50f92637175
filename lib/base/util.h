/* Arithmetic and compiler helpers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
/* For what a hot function seldom calls. Inlined, it would make every call save more registers. */
#define OUT_OF_LINE __attribute__((noinline))
/* For a small function on a hot path that GCC takes for a cold one. */
#define IN_LINE inline __attribute__((always_inline))

/* libfabric's headers define these two as well, if they come first. */
#undef container_of
#undef count_of
#define container_of(pointer, type, member)                                                        \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define count_of(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

enum { CACHE_LINE = 64 };

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline size_t round_up(size_t size, size_t power_of_two)
{
    return (size + power_of_two - 1) & ~(power_of_two - 1);
}

/* `value` must not be zero. */
static inline unsigned log2_floor(uint64_t value)
{
    return 63U - (unsigned)__builtin_clzll(value);
}

static inline unsigned log2_ceil(uint64_t value)
{
    return value <= 1 ? 0 : log2_floor(value - 1) + 1;
}

/* For interfaces such as iovec, which have one pointer type for reading and writing. */
static inline void *without_const(const void *pointer)
{
    union {
        const void *given;
        void *wanted;
    } both = {.given = pointer};
    return both.wanted;
}

/* A full fence, which a NIC that reads our memory sees too. On aarch64, C11's covers only cores. */
static inline void cpu_fence_for_devices(void)
{
#if defined(__aarch64__)
    __asm__ volatile("dmb osh" ::: "memory");
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

/* Makes the atomic update before it a full fence, which on x86 it is already. */
static inline void cpu_fence_after_atomic(void)
{
#if !defined(__x86_64__)
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* "yield" takes no time on most cores */
#endif
}

/* GCC makes that a plain prefetch, unless it is told the processor. */
static inline void cpu_prefetch_for_writing(const void *address)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}
