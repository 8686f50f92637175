/* Builds and checks payloads. */
#include "support/cargo.h"

#include "pattern.h"

#include <stdlib.h>

static size_t chunk_size(struct shape shape, size_t index)
{
    uint64_t number = pattern_mix(shape.seed, index);
    if (!shape.is_ragged)
        return shape.chunk_size;
    return number % 7 == 0 ? 0 : (number >> 8) % (shape.chunk_size + 1);
}

struct cargo *cargo_create(struct shape shape)
{
    size_t total = shape.body_size;
    for (size_t i = 0; i < shape.chunk_count; i++)
        total += chunk_size(shape, i);
    struct cargo *cargo =
        malloc(sizeof *cargo + shape.chunk_count * sizeof(parcel_chunk) + 1 + total);
    if (!cargo)
        abort();
    *cargo = (struct cargo){.shape = shape,
                            .total = total,
                            .body = (unsigned char *)(cargo->chunks + shape.chunk_count) + 1};
    unsigned char *at = cargo->body + shape.body_size;
    for (size_t i = 0; i < shape.chunk_count; at += cargo->chunks[i++].size)
        cargo->chunks[i] = (parcel_chunk){.data = at, .size = chunk_size(shape, i)};
    return cargo;
}

void cargo_fill(struct cargo *cargo)
{
    pattern_fill(cargo->body, cargo->shape.body_size, cargo->shape.seed);
    for (size_t i = 0; i < cargo->shape.chunk_count; i++)
        pattern_fill(cargo->chunks[i].data, cargo->chunks[i].size, cargo->shape.seed + 1 + i);
}

void cargo_destroy(struct cargo *cargo)
{
    explicit_bzero(cargo->body, cargo->total);
    free(cargo);
}

parcel_message cargo_message(const struct cargo *cargo)
{
    return (parcel_message){.body = cargo->body,
                            .body_size = cargo->shape.body_size,
                            .chunks = cargo->chunks,
                            .chunk_count = cargo->shape.chunk_count};
}

bool shape_matches_chunks(struct shape shape, const parcel_chunk *chunks)
{
    for (size_t i = 0; i < shape.chunk_count; i++)
        if (chunks[i].size != chunk_size(shape, i) ||
            (chunks[i].data && !pattern_holds(chunks[i].data, chunks[i].size, shape.seed + 1 + i)))
            return false;
    return true;
}

bool shape_matches(struct shape shape, const parcel *p)
{
    return parcel_body_size(p) == shape.body_size &&
           (uintptr_t)parcel_body(p) % PARCEL_ALIGNMENT == 0 &&
           pattern_holds(parcel_body(p), shape.body_size, shape.seed) &&
           parcel_chunk_count(p) == shape.chunk_count &&
           shape_matches_chunks(shape, parcel_chunks(p));
}
