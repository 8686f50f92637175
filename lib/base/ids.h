/* Ids that stand in for pointers on the wire: an index and a generation, so that a stale or forged
 * id finds nothing. No id is 0. All zeroes is an empty table. */
#pragma once

#include <stdint.h>

struct ids {
    struct id_slot *slots;
    uint32_t capacity;
    uint32_t used;       /* slots ever handed out */
    uint32_t first_free; /* index + 1, or 0 */
};

/* Returns 0 if memory is short. */
uint64_t ids_add(struct ids *ids, void *object);
void *ids_find(const struct ids *ids, uint64_t id);
void ids_remove(struct ids *ids, uint64_t id);
void ids_destroy(struct ids *ids);
