/* One hash for every use. Named action ids come from it, so it is part of the wire format. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* FNV-1a */
#define HASH_START UINT64_C(0xcbf29ce484222325)

static inline uint64_t hash_step(uint64_t hash, unsigned char byte)
{
    return (hash ^ byte) * UINT64_C(0x100000001b3);
}

static inline uint64_t hash_bytes(const void *bytes, size_t size)
{
    uint64_t hash = HASH_START;
    for (size_t i = 0; i < size; i++)
        hash = hash_step(hash, ((const unsigned char *)bytes)[i]);
    return hash;
}

static inline uint64_t hash_pair(uint64_t first, uint64_t second)
{
    uint64_t hash = HASH_START;
    for (unsigned shift = 0; shift < 128; shift += 8)
        hash = hash_step(hash, (unsigned char)((shift < 64 ? first : second) >> shift % 64));
    return hash;
}
