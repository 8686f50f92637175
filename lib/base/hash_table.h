/* An intrusive hash table with 64-bit keys, of which several nodes may share one. Adding cannot
 * fail. All zeroes is an empty table, which must then stay where it is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct hash_node {
    struct hash_node *next, **link; /* `link` is what points to it, or NULL outside a table */
    uint64_t key;
};

struct hash_table {
    struct hash_node **buckets; /* or NULL, while `only` is enough */
    struct hash_node *only;
    size_t count;
    unsigned bits;
};

void hash_table_add(struct hash_table *table, struct hash_node *node, uint64_t key);
/* Harmless for a node that is in no table. */
void hash_table_remove(struct hash_table *table, struct hash_node *node);
/* These two give a node with the key, and then each of the others, in no order; or NULL. */
struct hash_node *hash_table_find(const struct hash_table *table, uint64_t key);
struct hash_node *hash_table_find_next(const struct hash_node *node);
/* Empties the table. `free_node` may be NULL. */
void hash_table_clear(struct hash_table *table, void (*free_node)(struct hash_node *node));
