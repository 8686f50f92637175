/* Copying of parcels' bytes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static inline bool is_a_few_words(size_t size)
{
    return size >= sizeof(uint64_t) && size <= 4 * sizeof(uint64_t);
}

/* A few words are moved in place, since a call would cost more than they do. `from` may be NULL for
 * a size of 0. */
static inline void copy_small(unsigned char *to, const unsigned char *from, size_t size)
{
    const size_t word = sizeof(uint64_t);
    if (is_a_few_words(size)) {
        memcpy(to, from, word);
        memcpy(to + size - word, from + size - word, word);
        if (size > 2 * word) {
            memcpy(to + word, from + word, word);
            memcpy(to + size - 2 * word, from + size - 2 * word, word);
        }
    } else if (size > 0) {
        memcpy(to, from, size);
    }
}

/* Every chunk that the library copies goes through this. */
static inline void copy_chunk(void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
}
