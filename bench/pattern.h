/* Seeded numbers and payloads, for the benchmarks and the tests. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PATTERN_STEP UINT64_C(0x9e3779b97f4a7c15)

static inline uint64_t pattern_mix(uint64_t a, uint64_t b)
{
    uint64_t x = (a + 1) * PATTERN_STEP + b;
    x = (x ^ x >> 32) * UINT64_C(0xd6e8feb86659fd93);
    x = (x ^ x >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return x ^ x >> 32;
}

/* The next number from a generator, below `bound`. */
static inline uint64_t pattern_below(uint64_t *state, uint64_t bound)
{
    *state = pattern_mix(*state, 0);
    return *state % bound;
}

/* Sizes from 0 to 2^bits, with each power of two as likely as the next. */
static inline size_t pattern_size(uint64_t *state, unsigned bits)
{
    return pattern_below(state, (UINT64_C(1) << pattern_below(state, bits + 1)) + 1);
}

/* Every word depends on the seed and its place, so stale, shifted or swapped bytes are noticed. */
static inline void pattern_fill(void *data, size_t size, uint64_t seed)
{
    unsigned char *at = data;
    uint64_t word = pattern_mix(seed, size);
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word, word += PATTERN_STEP)
        memcpy(at, &word, sizeof word);
    if (size > 0)
        memcpy(at, &word, size);
}

static inline bool pattern_holds(const void *data, size_t size, uint64_t seed)
{
    const unsigned char *at = data;
    uint64_t word = pattern_mix(seed, size);
    uint64_t differences = 0;
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word, word += PATTERN_STEP) {
        uint64_t found;
        memcpy(&found, at, sizeof found);
        differences |= found ^ word;
    }
    return differences == 0 && (size == 0 || memcmp(at, &word, size) == 0);
}
