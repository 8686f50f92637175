/* Entries in the order of their keys: a skip list. All zeroes is an empty one. */
#pragma once

#include "base/list.h"

enum { TABLE_LEVELS = 16 };

struct entry {
    const char *key;
    unsigned char *value; /* NULL while the key is only waited for */
    size_t size;
    struct list waiters;
    struct list in_claimant;
    size_t arrived; /* for a barrier, whose value has a byte for each rank */
    struct entry *next[];
};

struct table {
    struct entry *first[TABLE_LEVELS];
    uint64_t random_state;
};

/* The first entry whose key is not before `key`, or NULL. `next[0]` leads on from it. */
struct entry *table_seek(struct table *table, const char *key);
struct entry *table_find(struct table *table, const char *key);
/* The key must be new. NULL if memory is short. */
struct entry *table_add(struct table *table, const char *key);
/* Frees it with its value. */
void table_remove(struct table *table, struct entry *entry);
void table_clear(struct table *table);
