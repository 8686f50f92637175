/* The table of the updates test, in the manner of HPCC RandomAccess. Each rank owns a part of one
 * table, and makes a stream of random words, each of which is XORed into the entry
 * that it names. */
#pragma once

#include "command_line.h"
#include "pattern.h"

#include <stdlib.h>

enum { TABLE_BITS = 20 }; /* 8 MiB for each rank */

struct table {
    uint64_t *entries;
    uint64_t rank, ranks;
};

static inline struct table table_create(uint64_t rank, uint64_t ranks)
{
    struct table table = {calloc((size_t)1 << TABLE_BITS, sizeof(uint64_t)), rank, ranks};
    if (!table.entries)
        tool_fail(1, "out of memory");
    return table;
}

/* The word that a rank makes in a step. */
static inline uint64_t table_word(uint64_t rank, uint64_t step)
{
    return pattern_mix(rank, step);
}

static inline uint64_t table_owner(const struct table *table, uint64_t word)
{
    return (word >> 32) * table->ranks >> 32;
}

static inline void table_apply(const struct table *table, uint64_t word)
{
    table->entries[word & ((1U << TABLE_BITS) - 1)] ^= word;
}

/* Replays every rank's stream here, which clears the table only if each update
 * came exactly once. */
static inline void table_verify(const struct table *table, uint64_t steps)
{
    uint64_t left = 0;
    for (uint64_t rank = 0; rank < table->ranks; rank++)
        for (uint64_t step = 0; step < steps; step++)
            if (table_owner(table, table_word(rank, step)) == table->rank)
                table_apply(table, table_word(rank, step));
    for (size_t i = 0; i < (size_t)1 << TABLE_BITS; i++)
        left |= table->entries[i];
    if (left != 0)
        tool_fail(1, "the table is wrong: an update was lost, repeated or damaged");
}
