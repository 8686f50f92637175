/* The table, and the words of its values. */
#include "layers/flow/table.h"

#include <inttypes.h>
#include <parcel/flow.h>
#include <search.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* Fills an array from a function's last argument and those that follow. */
#define FORMAT(text, format)                                                                       \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    vsnprintf(text, sizeof(text), format, arguments);                                              \
    va_end(arguments)

/* A record is a key and then its value, each with a NUL. */
static int compare(const void *a, const void *b)
{
    return strcmp(a, b);
}

static char *find(const struct table *table, const char *key)
{
    char **found = tfind(key, &table->root, compare);
    return found ? *found : NULL;
}

void table_put(struct table *table, const char *value, const char *key, ...)
{
    char text[KEY_SIZE];
    FORMAT(text, key);
    char *old = find(table, text);
    char *record = NULL;
    table->count -= tdelete(text, &table->root, compare) != NULL;
    if (value && asprintf(&record, "%s%c%s", text, '\0', value) < 0)
        record = NULL;
    bool is_added = record && tsearch(record, &table->root, compare);
    table->count += is_added;
    table->is_short_of_memory |= value && !is_added;
    free(is_added ? NULL : record);
    free(old);
}

const char *table_get(const struct table *table, const char *key, ...)
{
    char text[KEY_SIZE];
    FORMAT(text, key);
    const char *record = find(table, text);
    return record ? record + strlen(record) + 1 : NULL;
}

void table_destroy(struct table *table)
{
    tdestroy(table->root, free);
    *table = (struct table){0};
}

struct cursor cursor_open(const struct table *table, const char *prefix, ...)
{
    struct cursor cursor = {.table = table};
    FORMAT(cursor.key, prefix);
    cursor.prefix_length = strlen(cursor.key);
    return cursor;
}

/* It never reports a match, so the last record at which the search turns left is the next. */
static int note_if_after(const void *arg, const void *record)
{
    struct cursor *cursor = without_const(arg);
    if (strcmp(cursor->key, record) >= 0)
        return 1;
    cursor->value = record;
    return -1;
}

bool cursor_advance(struct cursor *cursor)
{
    cursor->value = NULL;
    tfind(cursor, &cursor->table->root, note_if_after);
    if (!cursor->value || strncmp(cursor->value, cursor->key, cursor->prefix_length) != 0)
        return false;
    cursor->value += stpcpy(cursor->key, cursor->value) - cursor->key + 1;
    cursor->name = cursor->key + cursor->prefix_length;
    return true;
}

uint64_t parse_number(const char *value)
{
    return value ? strtoull(value, NULL, 10) : 0;
}

bool parse_route(const char *value, struct route_record *route)
{
    char on_loss[16] = "";
    route->set[0] = '\0';
    bool is_route = value && sscanf(value, "%63s %63s %15s %63s", route->output, route->target,
                                    on_loss, route->set) >= 3;
    route->redelivers = strcmp(on_loss, "redeliver") == 0;
    return is_route;
}

// NOLINTBEGIN(cert-err34-c): only members write these numbers
bool parse_queue(const char *value, struct queue_record *queue)
{
    return value && sscanf(value, "queue %63s %" SCNu64 " %" SCNu64, queue->member, &queue->depth,
                           &queue->serial) == 3;
}

bool parse_member(const char *value, struct member_record *member)
{
    return value && sscanf(value, "%" SCNu64 " %63s %" SCNu64 " %127s %" SCNu64, &member->version,
                           member->job, &member->rank, member->address, &member->serial) == 5;
}

struct producer_record parse_producer(const char *id, const char *value)
{
    struct producer_record producer = {.is_open = value[0] == 'o', .has_left = value[0] == 'l'};
    int length = 0;
    sscanf(id, "%63[^,],%" SCNu64, producer.member, &producer.serial);
    sscanf(value, "%*s %" SCNu64 " %n", &producer.count, &length);
    producer.failure = value + length;
    return producer;
}
// NOLINTEND(cert-err34-c)

const char *format_group(int policy)
{
    static const char *const values[] = {[PARCEL_BY_KEY] = "group by-key",
                                         [PARCEL_LEAST_LOADED] = "group least-loaded",
                                         [PARCEL_BY_CHOOSER] = "group by-chooser"};
    return (unsigned)policy < count_of(values) ? values[policy] : NULL;
}

int parse_group(const char *value)
{
    for (int policy = PARCEL_BY_KEY; value && format_group(policy); policy++)
        if (strcmp(value, format_group(policy)) == 0)
            return policy;
    return 0;
}
