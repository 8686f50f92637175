/* Finds memory that an operation would write while it reads it, or would write twice. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct extent {
    uintptr_t start, end;
    bool is_written;
};

enum { FEW_EXTENTS = 16 };

struct extents {
    struct extent *all;
    size_t count;
    struct extent few[FEW_EXTENTS];
};

/* Makes room for `most`. False if memory is short. */
bool extents_begin(struct extents *extents, size_t most);

static inline void extents_add(struct extents *extents, uintptr_t start, size_t size,
                               bool is_written)
{
    if (size > 0)
        extents->all[extents->count++] = (struct extent){start, start + size, is_written};
}

/* Frees them, and returns whether any that is written shares a byte with another. */
bool extents_end_in_overlap(struct extents *extents);
