/* Ids that stand in for pointers on the wire: an index and a generation, so that a stale or forged
 * id finds nothing. No id is 0. All zeroes is an empty table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct id_slot {
    void *object;
    uint32_t generation;
    uint32_t next_free;
};

struct ids {
    struct id_slot *slots;
    uint32_t capacity;
    uint32_t used;       /* slots ever handed out */
    uint32_t first_free; /* index + 1, or 0 */
};

bool ids_add_free_slot(struct ids *ids);
void ids_destroy(struct ids *ids);

/* Returns 0 if memory is short. */
static inline uint64_t ids_add(struct ids *ids, void *object)
{
    if (ids->first_free == 0 && !ids_add_free_slot(ids))
        return 0;
    uint32_t index = ids->first_free - 1;
    struct id_slot *slot = &ids->slots[index];
    ids->first_free = slot->next_free;
    slot->object = object;
    return (uint64_t)slot->generation << 32 | index;
}

static inline void *ids_find(const struct ids *ids, uint64_t id)
{
    uint32_t index = (uint32_t)id;
    if (index >= ids->used || ids->slots[index].generation != id >> 32)
        return NULL;
    return ids->slots[index].object;
}

static inline void ids_remove(struct ids *ids, uint64_t id)
{
    struct id_slot *slot = &ids->slots[(uint32_t)id];
    slot->object = NULL;
    slot->generation = slot->generation == UINT32_MAX ? 1 : slot->generation + 1;
    slot->next_free = ids->first_free;
    ids->first_free = (uint32_t)id + 1;
}
