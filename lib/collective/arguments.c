/* Refuses missing buffers, and those that overlap in any way but in place. */
#include "collective/arguments.h"

#include "base/error.h"

#include <stdlib.h>

#define LARGEST (UINT64_C(1) << 56)

struct extent {
    uintptr_t start, end;
    size_t member;
    bool is_written;
};

static struct extent extent_of(const void *data, size_t size, size_t member, bool is_written)
{
    return (struct extent){(uintptr_t)data, (uintptr_t)data + size, member, is_written};
}

static int by_start(const void *a, const void *b)
{
    const struct extent *left = a;
    const struct extent *right = b;
    return (left->start > right->start) - (left->start < right->start);
}

/* One that shares a byte with an earlier one, where either is written; or NULL. */
static const struct extent *find_overlap(struct extent *extents, size_t count)
{
    uintptr_t used_to = 0;
    uintptr_t written_to = 0;
    qsort(extents, count, sizeof *extents, by_start);
    for (const struct extent *extent = extents; extent < extents + count; extent++) {
        if (extent->start == extent->end)
            continue;
        if (extent->start < (extent->is_written ? used_to : written_to))
            return extent;
        used_to = max_u64(used_to, extent->end);
        written_to = extent->is_written ? extent->end : written_to;
    }
    return NULL;
}

static int check_chunks_are_apart(size_t members, const struct request *request,
                                  parcel_error *error)
{
    struct extent *extents = malloc(2 * members * sizeof *extents);
    size_t count = 0;
    if (!extents)
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t member = 0; member < members; member++) {
        parcel_chunk to = request->to[member];
        parcel_chunk from = request->from[member];
        extents[count++] = extent_of(from.data, from.size, member, true);
        if (!chunks_are_in_place(to, from))
            extents[count++] = extent_of(to.data, to.size, member, false);
    }
    const struct extent *overlap = find_overlap(extents, count);
    int status = overlap
                     ? fail(error, PARCEL_EINVAL,
                            "a chunk for member %zu overlaps another: an all-to-all may receive "
                            "only into memory of its own, or in place of what it sends to the "
                            "same member",
                            overlap->member)
                     : 0;
    free(extents);
    return status;
}

static int check_chunks(const struct layout *layout, const struct request *request,
                        parcel_error *error)
{
    if (!request->to || !request->from ||
        request->to[layout->own].size != request->from[layout->own].size)
        return fail(
            error, PARCEL_EINVAL,
            "an all-to-all needs two arrays, which agree on what the member sends to itself");
    for (size_t member = 0; member < layout->size; member++)
        if ((!request->to[member].data && request->to[member].size > 0) ||
            (!request->from[member].data && request->from[member].size > 0) ||
            request->to[member].size > LARGEST || request->from[member].size > LARGEST)
            return fail(
                error, PARCEL_EINVAL,
                "a chunk for member %zu has a size but no data, or is larger than any memory",
                member);
    return check_chunks_are_apart(layout->size, request, error);
}

int arguments_check(const struct layout *layout, const struct request *request, size_t element_size,
                    parcel_error *error)
{
    bool needs_out =
        request->kind != REDUCE || request->root == EVERY_MEMBER || request->root == layout->own;
    size_t blocks = request->kind == ALLGATHER ? layout->size : 1;
    if (request->kind == ALLTOALL)
        return check_chunks(layout, request, error);
    if (request->root >= layout->size && request->root != EVERY_MEMBER)
        return fail(error, PARCEL_EINVAL, "the root of a %s must be a member, from 0 to %zu",
                    request->name, layout->size - 1);
    if (request->count > LARGEST / element_size / blocks ||
        (request->count > 0 && (!request->in || (needs_out && !request->out))))
        return fail(error, PARCEL_EINVAL, "the %s lacks a buffer, or is larger than any memory",
                    request->name);
    size_t size = request->count * element_size;
    struct extent in = extent_of(request->in, size, 0, false);
    struct extent out = extent_of(request->out, needs_out ? blocks * size : 0, 0, true);
    bool is_in_place = in.start == out.start + (blocks > 1 ? layout->own * size : 0);
    if (!is_in_place && find_overlap((struct extent[]){in, out}, 2))
        return fail(error, PARCEL_EINVAL,
                    "the input of the %s overlaps its output, and is not exactly in place",
                    request->name);
    return 0;
}
