/* A growing table of ids with a free list. */
#include "base/ids.h"

#include <stdlib.h>

bool ids_add_free_slot(struct ids *ids)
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

void ids_destroy(struct ids *ids)
{
    free(ids->slots);
    *ids = (struct ids){0};
}
