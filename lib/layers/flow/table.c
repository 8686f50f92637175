/* Keeps the table sorted, and reads their words. */
#include "layers/flow/table.h"

#include <parcel/flow.h>
#include <stdlib.h>
#include <string.h>

static size_t place_of(const struct table *table, const char *key)
{
    size_t low = 0;
    for (size_t high = table->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(table->all[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const struct table *table, size_t place, const char *key)
{
    return place < table->count && strcmp(table->all[place].key, key) == 0;
}

bool table_put(struct table *table, const char *key, const char *value)
{
    size_t place = place_of(table, key);
    if (is_at(table, place, key)) {
        free(table->all[place].key);
        memmove(table->all + place, table->all + place + 1,
                (--table->count - place) * sizeof *table->all);
    }
    if (!value)
        return true;
    if (table->count == table->capacity) {
        struct record *all = realloc(table->all, (2 * table->count + 16) * sizeof *all);
        if (!all)
            return false;
        *table = (struct table){all, table->count, 2 * table->count + 16};
    }
    char *both = NULL;
    if (asprintf(&both, "%s%c%s", key, '\0', value) < 0)
        return false;
    memmove(table->all + place + 1, table->all + place,
            (table->count++ - place) * sizeof *table->all);
    table->all[place] = (struct record){both, both + strlen(key) + 1};
    return true;
}

void table_destroy(struct table *table)
{
    for (size_t i = 0; i < table->count; i++)
        free(table->all[i].key);
    free(table->all);
    *table = (struct table){0};
}

const char *table_get(const struct table *table, const char *prefix, const char *name)
{
    char key[256];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    size_t place = place_of(table, key);
    return is_at(table, place, key) ? table->all[place].value : NULL;
}

uint64_t table_number(const struct table *table, const char *prefix, const char *name)
{
    const char *value = table_get(table, prefix, name);
    return value ? strtoull(value, NULL, 10) : 0;
}

const struct record *table_next(const struct table *table, const char *prefix,
                                const struct record *after)
{
    size_t place = after ? (size_t)(after - table->all) + 1 : place_of(table, prefix);
    return place < table->count && strncmp(table->all[place].key, prefix, strlen(prefix)) == 0
               ? &table->all[place]
               : NULL;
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

bool parse_queue(const char *value, struct queue_record *queue)
{
    char numbers[2][24];
    if (!value || sscanf(value, "queue %63s %23s %23s", queue->member, numbers[0], numbers[1]) != 3)
        return false;
    queue->depth = strtoull(numbers[0], NULL, 10);
    queue->serial = strtoull(numbers[1], NULL, 10);
    return true;
}

bool parse_member(const char *value, struct member_record *member)
{
    char numbers[3][24];
    if (!value || sscanf(value, "%23s %63s %23s %127s %23s", numbers[0], member->job, numbers[1],
                         member->address, numbers[2]) != 5)
        return false;
    member->version = strtoull(numbers[0], NULL, 10);
    member->rank = strtoull(numbers[1], NULL, 10);
    member->serial = strtoull(numbers[2], NULL, 10);
    return true;
}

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
