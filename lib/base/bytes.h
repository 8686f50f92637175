/* A queue of bytes that grows as needed. All zeroes is an empty one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct bytes {
    unsigned char *data; /* the first that has not been consumed */
    size_t size;
    size_t consumed, capacity; /* of the block, which starts `consumed` before `data` */
};

/* Room for `size` more at the end, to be counted by adding to `size`. NULL if memory is short. */
unsigned char *bytes_reserve(struct bytes *bytes, size_t size);
bool bytes_append(struct bytes *bytes, const void *more, size_t size);
/* An emptied queue holds no memory. */
void bytes_consume(struct bytes *bytes, size_t size);
void bytes_clear(struct bytes *bytes);
