/* Copying for the paths that move a few bytes at a time. */
#pragma once

#include <stdint.h>
#include <string.h>

/* A few words are moved in place, since a call would cost more than they do. `from` may be NULL for
 * a size of 0. */
static inline void copy_small(unsigned char *to, const unsigned char *from, size_t size)
{
    const size_t word = sizeof(uint64_t);
    if (size >= word && size <= 4 * word) {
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
