/* The stores that fill a segment fastest. Everywhere but on x86-64 they are the C library's. */
#include "local/state.h"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)

#include <cpuid.h>
#include <emmintrin.h>

#define WORTH_A_STRING_MOVE KIB

/* On AMD's Zen 3, bytes reach a core of another complex more than twice as fast through memory as
 * from cache to cache. Later processors gain little by that, and cores that share a cache lose. */
bool copying_should_bypass_cache(void)
{
    enum { ZEN_3_AND_4 = 0x19 };
    unsigned version = 0;
    unsigned unused[3];
    __get_cpuid(1, &version, &unused[0], &unused[1], &unused[2]);
    unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    return __builtin_cpu_is("amd") && family == ZEN_3_AND_4 && !__builtin_cpu_supports("avx512f");
}

static void stream_to_memory(unsigned char *to, const unsigned char *from, size_t size)
{
    size_t done = -(uintptr_t)to % CACHE_LINE;
    memcpy(to, from, done);
    for (; done + CACHE_LINE <= size; done += CACHE_LINE)
        for (size_t i = done; i < done + CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((void *)(to + i), _mm_loadu_si128((const void *)(from + i)));
    memcpy(to + done, from + done, size - done);
    _mm_sfence(); /* no later store is otherwise ordered behind these */
}

static void move_string(unsigned char *to, const unsigned char *from, size_t size)
{
    size_t words = size / 8;
    if (size % 8 > 0)
        memcpy(to + size - 8, from + size - 8, 8);
    __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(words) : : "memory");
}

/* A string move overwrites whole lines without first fetching them from the reader's cache, but the
 * C library uses one only for some sizes. */
void copy_to_share(unsigned char *to, const unsigned char *from, size_t size, bool bypasses_cache)
{
    if (size < WORTH_A_STRING_MOVE)
        copy_chunk(to, from, size);
    else if (bypasses_cache)
        stream_to_memory(to, from, size);
    else
        move_string(to, from, size);
}

#else

bool copying_should_bypass_cache(void)
{
    return false;
}

void copy_to_share(unsigned char *to, const unsigned char *from, size_t size, bool bypasses_cache)
{
    (void)bypasses_cache;
    copy_chunk(to, from, size);
}

#endif
