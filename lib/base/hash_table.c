/* Chains nodes from a power of two of buckets, which doubles whenever memory allows. */
#include "base/hash_table.h"

#include "base/util.h"

#include <stdlib.h>

enum { MOST_WITHOUT_BUCKETS = 8, FIRST_BITS = 5 };

static size_t index_of(const struct hash_table *table, uint64_t key)
{
    return key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - table->bits);
}

static void link_in(struct hash_table *table, struct hash_node *node)
{
    node->link = table->buckets ? &table->buckets[index_of(table, node->key)] : &table->only;
    node->next = *node->link;
    if (node->next)
        node->next->link = &node->next;
    *node->link = node;
}

/* Returns all the nodes as one chain. */
static struct hash_node *take_all(struct hash_table *table)
{
    struct hash_node *all = table->only;
    for (size_t i = 0; table->buckets && i < (size_t)1 << table->bits; i++)
        for (struct hash_node *next = table->buckets[i], *node; (node = next) != NULL; all = node) {
            next = node->next;
            node->next = all;
        }
    free(table->buckets);
    table->only = NULL;
    return all;
}

static void grow(struct hash_table *table)
{
    unsigned bits = table->buckets ? table->bits + 1 : FIRST_BITS;
    struct hash_node **buckets = calloc((size_t)1 << bits, sizeof(struct hash_node *));
    if (!buckets)
        return;
    struct hash_node *next = take_all(table);
    table->buckets = buckets;
    table->bits = bits;
    for (struct hash_node *node; (node = next) != NULL; link_in(table, node))
        next = node->next;
}

void hash_table_add(struct hash_table *table, struct hash_node *node, uint64_t key)
{
    if (unlikely(++table->count > (size_t)1 << table->bits && table->count > MOST_WITHOUT_BUCKETS))
        grow(table);
    node->key = key;
    link_in(table, node);
}

void hash_table_remove(struct hash_table *table, struct hash_node *node)
{
    if (!node->link)
        return;
    *node->link = node->next;
    if (node->next)
        node->next->link = node->link;
    node->link = NULL;
    table->count--;
}

static struct hash_node *first_with(struct hash_node *node, uint64_t key)
{
    while (node && node->key != key)
        node = node->next;
    return node;
}

struct hash_node *hash_table_find(const struct hash_table *table, uint64_t key)
{
    return first_with(table->buckets ? table->buckets[index_of(table, key)] : table->only, key);
}

struct hash_node *hash_table_find_next(const struct hash_node *node)
{
    return first_with(node->next, node->key);
}

void hash_table_clear(struct hash_table *table, void (*free_node)(struct hash_node *node))
{
    struct hash_node *next = take_all(table);
    *table = (struct hash_table){0};
    for (struct hash_node *node; (node = next) != NULL;) {
        next = node->next;
        node->link = NULL;
        if (free_node)
            free_node(node);
    }
}
