/* Refuses missing buffers, and those that overlap in any way but in place. */
#include "base/error.h"
#include "base/overlap.h"
#include "layers/collective/state.h"

#define LARGEST (UINT64_C(1) << 56)

static int check_chunks_are_apart(size_t members, const struct request *request,
                                  parcel_error *error)
{
    struct extents extents;
    if (!extents_begin(&extents, 2 * members))
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t member = 0; member < members; member++) {
        parcel_chunk to = request->to[member];
        parcel_chunk from = request->from[member];
        extents_add(&extents, (uintptr_t)from.data, from.size, true);
        if (!chunks_are_in_place(to, from))
            extents_add(&extents, (uintptr_t)to.data, to.size, false);
    }
    if (!extents_end_in_overlap(&extents))
        return 0;
    return fail(error, PARCEL_EINVAL,
                "one chunk overlaps another: an all-to-all may receive only into memory of its "
                "own, or in place of what it sends to the same member");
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
    uintptr_t in = (uintptr_t)request->in;
    uintptr_t out = (uintptr_t)request->out;
    bool is_in_place = in == out + (blocks > 1 ? layout->own * size : 0);
    if (needs_out && !is_in_place && in < out + blocks * size && out < in + size)
        return fail(error, PARCEL_EINVAL,
                    "the input of the %s overlaps its output, and is not exactly in place",
                    request->name);
    return 0;
}
