/* A growing table of ids with a free list. */
#include "base/ids.h"

#include <stdbool.h>
#include <stdlib.h>

struct id_slot {
    void *object;
    uint32_t generation;
    uint32_t next_free;
};

static bool add_free_slot(struct ids *ids)
{
    if (ids->used == ids->capacity) {
        uint32_t capacity = ids->capacity ? 2 * ids->capacity : 16;
        struct id_slot *slots =
            capacity > ids->capacity ? realloc(ids->slots, capacity * sizeof *slots) : NULL;
        if (!slots)
            return false;
        ids->slots = slots;
        ids->capacity = capacity;
    }
    ids->slots[ids->used] = (struct id_slot){.generation = 1};
    ids->first_free = ++ids->used;
    return true;
}

uint64_t ids_add(struct ids *ids, void *object)
{
    if (ids->first_free == 0 && !add_free_slot(ids))
        return 0;
    uint32_t index = ids->first_free - 1;
    struct id_slot *slot = &ids->slots[index];
    ids->first_free = slot->next_free;
    slot->object = object;
    return (uint64_t)slot->generation << 32 | index;
}

void *ids_find(const struct ids *ids, uint64_t id)
{
    uint32_t index = (uint32_t)id;
    if (index >= ids->used || ids->slots[index].generation != id >> 32)
        return NULL;
    return ids->slots[index].object;
}

void ids_remove(struct ids *ids, uint64_t id)
{
    struct id_slot *slot = &ids->slots[(uint32_t)id];
    slot->object = NULL;
    slot->generation = slot->generation == UINT32_MAX ? 1 : slot->generation + 1;
    slot->next_free = ids->first_free;
    ids->first_free = (uint32_t)id + 1;
}

void ids_destroy(struct ids *ids)
{
    free(ids->slots);
    *ids = (struct ids){0};
}
