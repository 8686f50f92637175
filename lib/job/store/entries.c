/* Keeps entries in the order of their keys, and within the store's capacity. */
#include "base/error.h"
#include "base/text.h"
#include "job/store/database.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

void *database_allocate(struct database *database, size_t size, size_t cost)
{
    void *memory = cost <= database->capacity - database->size ? calloc(1, size) : NULL;
    database->size += memory ? cost : 0;
    return memory;
}

int database_explain_full(const struct database *database, parcel_error *error)
{
    return fail(error, PARCEL_ENOMEM, "the store is full: its capacity is %s",
                text_of_size(database->capacity).text);
}

static int compare(const void *a, const void *b)
{
    return strcmp(((const struct store_entry *)a)->key, ((const struct store_entry *)b)->key);
}

struct store_entry *table_find(struct table *table, const char *key)
{
    struct store_entry **found = tfind(&(struct store_entry){.key = key}, &table->root, compare);
    return found ? *found : NULL;
}

struct successor {
    const char *key;
    struct store_entry *entry;
};

/* It never reports a match, so the last entry at which the search turns left is the one wanted. */
static int note_if_after(const void *arg, const void *entry)
{
    struct successor *successor = without_const(arg);
    if (strcmp(successor->key, ((const struct store_entry *)entry)->key) >= 0)
        return 1;
    successor->entry = without_const(entry);
    return -1;
}

struct store_entry *table_after(struct table *table, const char *key)
{
    struct successor successor = {key, NULL};
    tfind(&successor, &table->root, note_if_after);
    return successor.entry;
}

struct store_entry *table_seek(struct table *table, const char *key)
{
    struct store_entry *entry = table_find(table, key);
    return entry ? entry : table_after(table, key);
}

struct store_entry *database_entry(struct database *database, struct table *table, const char *key)
{
    size_t length = strlen(key);
    struct store_entry *entry = table_find(table, key);
    if (entry || (entry = database_allocate(database, sizeof *entry + length + 1,
                                            DATABASE_OVERHEAD + length)) == NULL)
        return entry;
    entry->key = memcpy(entry + 1, key, length + 1);
    list_init(&entry->waiters);
    list_init(&entry->in_claimant);
    if (tsearch(entry, &table->root, compare))
        return entry;
    database_tidy(database, table, entry);
    return NULL;
}

struct store_entry *database_put(struct database *database, struct table *table, const char *key,
                                 size_t size)
{
    struct store_entry *entry = database_entry(database, table, key);
    bool fits = entry && size <= database->capacity - database->size + entry->size;
    unsigned char *value = fits ? calloc(1, size + 1) : NULL;
    if (!value) {
        database_tidy(database, table, entry);
        return NULL;
    }
    database_drop_value(database, entry);
    database->size += size;
    entry->value = value;
    entry->size = size;
    return entry;
}

void database_drop_value(struct database *database, struct store_entry *entry)
{
    database->size -= entry->size;
    free(entry->value);
    entry->value = NULL;
    entry->size = 0;
}

void database_tidy(struct database *database, struct table *table, struct store_entry *entry)
{
    if (!entry || entry->value || !list_empty(&entry->waiters))
        return;
    database->size -= DATABASE_OVERHEAD + strlen(entry->key);
    tdelete(entry, &table->root, compare);
    free(entry);
}

static void free_entry(void *entry)
{
    free(((struct store_entry *)entry)->value);
    free(entry);
}

void database_destroy(struct database *database)
{
    tdestroy(database->keys.root, free_entry);
    tdestroy(database->barriers.root, free_entry);
}
