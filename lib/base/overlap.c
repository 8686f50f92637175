/* Sorts extents, unless they ascend already, and sweeps them once. */
#include "base/overlap.h"

#include "base/util.h"

#include <stdlib.h>

bool extents_begin(struct extents *extents, size_t most)
{
    extents->all = most <= FEW_EXTENTS ? extents->few : malloc(most * sizeof *extents->all);
    extents->count = 0;
    return extents->all != NULL;
}

static int by_start(const void *a, const void *b)
{
    const struct extent *left = a;
    const struct extent *right = b;
    return (left->start > right->start) - (left->start < right->start);
}

/* True for any overlap, but also for some that are only out of order. */
static bool sweep(const struct extents *extents)
{
    uintptr_t used_to = 0;
    uintptr_t written_to = 0;
    for (const struct extent *at = extents->all; at < extents->all + extents->count; at++) {
        if (at->start < (at->is_written ? used_to : written_to))
            return true;
        used_to = max_u64(used_to, at->end);
        written_to = at->is_written ? at->end : written_to;
    }
    return false;
}

bool extents_end_in_overlap(struct extents *extents)
{
    bool overlaps = sweep(extents);
    if (overlaps) {
        qsort(extents->all, extents->count, sizeof *extents->all, by_start);
        overlaps = sweep(extents);
    }
    if (extents->all != extents->few)
        free(extents->all);
    return overlaps;
}
