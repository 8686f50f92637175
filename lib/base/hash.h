/* One hash for every use. Named action ids come from it, so it is part of the wire format. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* FNV-1a */
static inline uint64_t hash_bytes(const void *bytes, size_t size)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

static inline uint64_t hash_pair(uint64_t first, uint64_t second)
{
    unsigned char both[2 * sizeof first];
    memcpy(both, (uint64_t[]){first, second}, sizeof both);
    return hash_bytes(both, sizeof both);
}
