/* Each level of the list skips about three in four of the entries below it. */
#include "job/store/table.h"

#include "base/hash.h"

#include <stdlib.h>
#include <string.h>

/* For each level, the link that leads to where `key` belongs. */
static void descend(struct table *table, const char *key, struct entry **links[TABLE_LEVELS])
{
    struct entry **next = table->first;
    for (int level = TABLE_LEVELS - 1; level >= 0; level--) {
        while (next[level] && strcmp(next[level]->key, key) < 0)
            next = next[level]->next;
        links[level] = &next[level];
    }
}

struct entry *table_seek(struct table *table, const char *key)
{
    struct entry **links[TABLE_LEVELS];
    descend(table, key, links);
    return *links[0];
}

struct entry *table_find(struct table *table, const char *key)
{
    struct entry *entry = table_seek(table, key);
    return entry && strcmp(entry->key, key) == 0 ? entry : NULL;
}

struct entry *table_add(struct table *table, const char *key)
{
    table->random_state = hash_pair(table->random_state, 0);
    size_t levels =
        1 + (size_t)__builtin_ctzll(table->random_state >> 32 | 1U << 2 * (TABLE_LEVELS - 1)) / 2;
    size_t key_size = strlen(key) + 1;
    struct entry *entry = calloc(1, sizeof *entry + levels * sizeof(struct entry *) + key_size);
    if (!entry)
        return NULL;
    entry->key = memcpy(entry->next + levels, key, key_size);
    list_init(&entry->waiters);
    list_init(&entry->in_claimant);
    struct entry **links[TABLE_LEVELS];
    descend(table, key, links);
    for (size_t level = 0; level < levels; level++) {
        entry->next[level] = *links[level];
        *links[level] = entry;
    }
    return entry;
}

void table_remove(struct table *table, struct entry *entry)
{
    struct entry **links[TABLE_LEVELS];
    descend(table, entry->key, links);
    for (int level = 0; level < TABLE_LEVELS && *links[level] == entry; level++)
        *links[level] = entry->next[level];
    free(entry->value);
    free(entry);
}

void table_clear(struct table *table)
{
    for (struct entry *next = table->first[0]; next;) {
        struct entry *entry = next;
        next = entry->next[0];
        free(entry->value);
        free(entry);
    }
    *table = (struct table){0};
}
