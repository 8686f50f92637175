/* Grows by doubling, and moves what is left only then. */
#include "base/bytes.h"

#include <stdlib.h>
#include <string.h>

unsigned char *bytes_reserve(struct bytes *bytes, size_t size)
{
    if (bytes->data && size <= bytes->capacity - bytes->consumed - bytes->size)
        return bytes->data + bytes->size;
    struct bytes larger = {.size = bytes->size, .capacity = 2 * bytes->size + size + 64};
    larger.data = malloc(larger.capacity);
    if (!larger.data)
        return NULL;
    if (bytes->data)
        memcpy(larger.data, bytes->data, bytes->size);
    bytes_clear(bytes);
    *bytes = larger;
    return bytes->data + bytes->size;
}

bool bytes_append(struct bytes *bytes, const void *more, size_t size)
{
    unsigned char *end = bytes_reserve(bytes, size);
    if (end && size > 0) {
        memcpy(end, more, size);
        bytes->size += size;
    }
    return end != NULL;
}

void bytes_consume(struct bytes *bytes, size_t size)
{
    if (size == bytes->size) {
        bytes_clear(bytes);
        return;
    }
    bytes->data += size;
    bytes->consumed += size;
    bytes->size -= size;
}

void bytes_clear(struct bytes *bytes)
{
    if (bytes->data)
        free(bytes->data - bytes->consumed);
    *bytes = (struct bytes){0};
}
