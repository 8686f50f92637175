/* Finds or makes the registration for a transfer. */
#include "engine/rail.h"

#include "base/error.h"
#include "engine/lane.h"

#include <stdlib.h>
#include <string.h>

void rail_init(struct rail *rail, struct lane *lane, struct link *link)
{
    *rail = (struct rail){.link = link, .lane = lane, .closed = !link};
    list_init(&rail->posted);
    if (!link)
        return;
    assert(link->traits.read_ahead > 0);
    link->counters = &lane->counters;
}

void rail_close(struct rail *rail)
{
    if (!rail->closed)
        rail->link->methods->close(rail->link);
    rail->closed = true;
    rail->link = NULL;
    while (!list_empty(&rail->posted))
        rail_end(rail, container_of(rail->posted.next, struct posted, in_rail), PARCEL_ECLOSED);
}

void rail_destroy(struct rail *rail)
{
    for (size_t i = 0; i < rail->lasting_count; i++)
        rail_unpin(rail, rail->lasting[i]);
    free(rail->lasting);
}

static bool has_pins(const struct rail *rail)
{
    return !rail->closed && rail->link->methods->pin;
}

/* Takes over the memory at `pin`, which may be NULL. */
static int make_pin(struct rail *rail, struct pin *pin, const void *base, size_t size,
                    unsigned access, struct pin **made)
{
    struct link *link = rail->link;
    if (!pin) {
        fail_plainly(&link->trouble, PARCEL_ENOMEM);
        return PARCEL_ENOMEM;
    }
    *pin = (struct pin){.base = (uintptr_t)base, .size = size, .access = access, .users = 1};
    int status = link->methods->pin(link, without_const(base), size, access, &pin->link);
    if (status < 0) {
        cache_give(&rail->lane->cache, pin);
        return status;
    }
    lane_count(rail->lane, REGISTRATIONS, 1);
    *made = pin;
    return 0;
}

void rail_unpin(struct rail *rail, struct pin *pin)
{
    if (!pin || --pin->users > 0)
        return;
    if (!rail->closed)
        rail->link->methods->unpin(rail->link, &pin->link);
    cache_give(&rail->lane->cache, pin);
}

/* The index of the first lasting pin that ends after `address`. */
static size_t place_of(const struct rail *rail, const void *address)
{
    size_t low = 0;
    size_t high = rail->lasting_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (rail->lasting[middle]->base + rail->lasting[middle]->size <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct pin *covering(const struct rail *rail, const void *data, size_t size, unsigned access)
{
    size_t place = place_of(rail, data);
    struct pin *pin = place < rail->lasting_count ? rail->lasting[place] : NULL;
    bool covers =
        pin && pin->base <= (uintptr_t)data && (uintptr_t)data + size <= pin->base + pin->size;
    return covers && (pin->access & access) == access ? pin : NULL;
}

int rail_add_region(struct rail *rail, void *base, size_t size, unsigned access)
{
    if (!has_pins(rail))
        return 0;
    size_t place = place_of(rail, base);
    if (place < rail->lasting_count && rail->lasting[place]->base < (uintptr_t)base + size)
        return fail(&rail->link->trouble, PARCEL_EEXIST, "the memory overlaps a registered region");
    struct pin **lasting = realloc(rail->lasting, (rail->lasting_count + 1) * sizeof(struct pin *));
    if (!lasting)
        return fail_plainly(&rail->link->trouble, PARCEL_ENOMEM);
    rail->lasting = lasting;
    struct pin *pin = NULL;
    /* From the heap, since one lasting block would keep a whole arena from merging. */
    int status = make_pin(rail, malloc(sizeof *pin), base, size, access, &pin);
    if (status < 0)
        return status;
    memmove(&lasting[place + 1], &lasting[place],
            (rail->lasting_count++ - place) * sizeof(struct pin *));
    lasting[place] = pin;
    return 0;
}

void rail_remove_region(struct rail *rail, const void *base)
{
    size_t place = place_of(rail, base);
    if (place == rail->lasting_count || rail->lasting[place]->base != (uintptr_t)base)
        return;
    rail_unpin(rail, rail->lasting[place]);
    memmove(&rail->lasting[place], &rail->lasting[place + 1],
            (--rail->lasting_count - place) * sizeof(struct pin *));
}

int rail_add_arena(struct rail *rail, const void *block)
{
    struct span arena = pool_arena_of(rail->lane->cache.pool, block);
    uint64_t bit = pool_arena_bit(rail->lane->cache.pool, block);
    if (covering(rail, block, 1, LINK_SOURCE))
        return 0;
    /* A refusal is slow and likely to repeat, so such an arena is used like the heap
     * from then on. */
    if (rail->refused_arenas & bit)
        return PARCEL_ENOMEM;
    int status = rail_add_region(rail, arena.base, arena.size, LINK_SOURCE | LINK_TARGET);
    if (status < 0) {
        rail->refused_arenas |= bit;
        log_line(&rail->lane->engine->log, LOG_LEVEL_WARN,
                 "part of the pool stays unregistered: %s", rail->link->trouble.text);
    }
    return status;
}

int rail_pin(struct rail *rail, const void *data, size_t size, unsigned access, struct pin **pin)
{
    *pin = NULL;
    if (!has_pins(rail))
        return 0;
    *pin = covering(rail, data, size, access);
    if (!*pin && pool_contains(rail->lane->cache.pool, data) && rail_add_arena(rail, data) == 0)
        *pin = covering(rail, data, size, access);
    if (*pin) {
        (*pin)->users++;
        return 0;
    }
    int status =
        make_pin(rail, cache_take(&rail->lane->cache, sizeof **pin), data, size, access, pin);
    lane_count(rail->lane, REGISTRATIONS_ON_DEMAND, status == 0);
    return status;
}

int rail_pin_locally(struct rail *rail, const void *data, size_t size, unsigned access,
                     struct pin **pin)
{
    *pin = NULL;
    return rail->link->traits.needs_local_pins ? rail_pin(rail, data, size, access, pin) : 0;
}
