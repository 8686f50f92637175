/* Keeps the facts sorted, and reads their words. */
#include "flow/table.h"

#include <parcel/flow.h>
#include <stdlib.h>
#include <string.h>

static size_t place_of(const struct facts *facts, const char *key)
{
    size_t low = 0;
    for (size_t high = facts->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(facts->all[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const struct facts *facts, size_t place, const char *key)
{
    return place < facts->count && strcmp(facts->all[place].key, key) == 0;
}

bool facts_put(struct facts *facts, const char *key, const char *value)
{
    size_t place = place_of(facts, key);
    if (is_at(facts, place, key)) {
        free(facts->all[place].key);
        memmove(facts->all + place, facts->all + place + 1,
                (--facts->count - place) * sizeof *facts->all);
    }
    if (!value)
        return true;
    if (facts->count == facts->capacity) {
        struct fact *all = realloc(facts->all, (2 * facts->count + 16) * sizeof *all);
        if (!all)
            return false;
        *facts = (struct facts){all, facts->count, 2 * facts->count + 16};
    }
    char *both = NULL;
    if (asprintf(&both, "%s%c%s", key, '\0', value) < 0)
        return false;
    memmove(facts->all + place + 1, facts->all + place,
            (facts->count++ - place) * sizeof *facts->all);
    facts->all[place] = (struct fact){both, both + strlen(key) + 1};
    return true;
}

void facts_destroy(struct facts *facts)
{
    for (size_t i = 0; i < facts->count; i++)
        free(facts->all[i].key);
    free(facts->all);
    *facts = (struct facts){0};
}

const char *facts_get(const struct facts *facts, const char *prefix, const char *name)
{
    char key[256];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    size_t place = place_of(facts, key);
    return is_at(facts, place, key) ? facts->all[place].value : NULL;
}

uint64_t facts_number(const struct facts *facts, const char *prefix, const char *name)
{
    const char *value = facts_get(facts, prefix, name);
    return value ? strtoull(value, NULL, 10) : 0;
}

const struct fact *facts_next(const struct facts *facts, const char *prefix,
                              const struct fact *after)
{
    size_t place = after ? (size_t)(after - facts->all) + 1 : place_of(facts, prefix);
    return place < facts->count && strncmp(facts->all[place].key, prefix, strlen(prefix)) == 0
               ? &facts->all[place]
               : NULL;
}

bool fact_as_route(const char *value, struct route_fact *route)
{
    char on_loss[16] = "";
    route->set[0] = '\0';
    bool is_route = value && sscanf(value, "%63s %63s %15s %63s", route->output, route->target,
                                    on_loss, route->set) >= 3;
    route->redelivers = strcmp(on_loss, "redeliver") == 0;
    return is_route;
}

bool fact_as_queue(const char *value, struct queue_fact *queue)
{
    char numbers[2][24];
    if (!value || sscanf(value, "queue %63s %23s %23s", queue->member, numbers[0], numbers[1]) != 3)
        return false;
    queue->depth = strtoull(numbers[0], NULL, 10);
    queue->serial = strtoull(numbers[1], NULL, 10);
    return true;
}

bool fact_as_member(const char *value, struct member_fact *member)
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

const char *fact_of_group(int policy)
{
    static const char *const values[] = {[PARCEL_BY_KEY] = "group by-key",
                                         [PARCEL_LEAST_LOADED] = "group least-loaded",
                                         [PARCEL_BY_CHOOSER] = "group by-chooser"};
    return (unsigned)policy < count_of(values) ? values[policy] : NULL;
}

int fact_as_group(const char *value)
{
    for (int policy = PARCEL_BY_KEY; value && fact_of_group(policy); policy++)
        if (strcmp(value, fact_of_group(policy)) == 0)
            return policy;
    return 0;
}
