/* Payloads whose every byte follows from their shape, so that a receiver can check them. */
#pragma once

#include <parcel/parcel.h>

struct shape {
    uint64_t seed;
    size_t body_size;
    size_t chunk_count, chunk_size;
    bool is_ragged; /* chunks are of any size up to chunk_size, and some are empty */
};

/* A shape's pieces lie one after another, starting at an odd address. */
struct cargo {
    struct shape shape;
    uint64_t spare[2]; /* for the test's use, with the same lifetime */
    size_t total;
    unsigned char *body;
    parcel_chunk chunks[];
};

/* Aborts if memory is short. */
struct cargo *cargo_create(struct shape shape);
void cargo_fill(struct cargo *cargo);
/* Overwrites it first, so that a late reader gets the wrong bytes. */
void cargo_destroy(struct cargo *cargo);
parcel_message cargo_message(const struct cargo *cargo);

/* Checks the body, the chunks' sizes, and the bytes of any chunks that have data. */
bool shape_matches(struct shape shape, const parcel *p);
bool shape_matches_chunks(struct shape shape, const parcel_chunk *chunks);
