/* Each NIC pins memory anew, so a region is registered on a rail only when that rail needs it. */
#include "base/error.h"
#include "base/hash.h"
#include "rails/state.h"

#include <stdlib.h>

size_t directory_bucket_of(uint64_t home_key)
{
    return hash_pair(home_key, 0) % DIRECTORY_BUCKETS;
}

static uint64_t tag_of(uint64_t home_key)
{
    return hash_pair(home_key, 0) >> 32;
}

bool directory_find_key(const struct bucket *bucket, const struct link_rma *segment, unsigned rail,
                        uint64_t *key)
{
    for (size_t i = 0; i < BUCKET_ENTRIES; i++) {
        const struct directory_entry *entry = &bucket->entries[i];
        if (entry->tag == tag_of(segment->key) && entry->size >= segment->local.size &&
            segment->address - entry->address <= entry->size - segment->local.size) {
            *key = entry->keys[rail] ^ segment->key;
            return true;
        }
    }
    return false;
}

static int register_on(struct rails *rails, struct region *region, unsigned index)
{
    struct link *rail = rails->rails[index];
    struct link_mr *mr = &region->on[index];
    return mr->handle ? 0
                      : rails_after(rails, index,
                                    rail->methods->register_memory(rail, region->base, region->size,
                                                                   region->access, mr));
}

/* A region that cannot be listed is read through the home alone. */
static void list_in_directory(struct rails *rails, struct region *region)
{
    const struct link_mr *home = &region->on[rails->home];
    struct directory_entry *entry = rails->directory[directory_bucket_of(home->key)].entries;
    const struct directory_entry *end = entry + BUCKET_ENTRIES;
    while (entry < end && entry->size > 0)
        entry++;
    for (unsigned rail = 0; rail < rails->count; rail++) {
        if (entry == end || register_on(rails, region, rail) < 0)
            return;
        entry->keys[rail] = region->on[rail].key ^ home->key;
    }
    entry->tag = tag_of(home->key);
    entry->address = (uintptr_t)region->base - home->origin;
    entry->size = region->size;
    region->entry = entry;
}

int rails_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr)
{
    struct rails *rails = rails_of(link);
    struct region *region = malloc(sizeof *region);
    if (!region)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    *region = (struct region){.base = base, .size = size, .access = access};
    int status = access & LINK_SOURCE ? register_on(rails, region, rails->home) : 0;
    if (status < 0) {
        free(region);
        return status;
    }
    /* A send shows only that the home has finished with a guest's reads. */
    bool stays_at_home = access & LINK_FOR_GUEST && link->traits.finishes_begun_reads;
    if (access & LINK_FOR_PEERS && !stays_at_home && size >= 2 * link->traits.read_size)
        list_in_directory(rails, region);
    list_append(&rails->regions, &region->in_link);
    *mr = region->on[rails->home];
    mr->handle = mr->descriptor = region;
    return 0;
}

void rails_deregister(struct link *link, struct link_mr *mr)
{
    struct rails *rails = rails_of(link);
    struct region *region = mr->handle;
    if (region->entry)
        *region->entry = (struct directory_entry){0};
    for (unsigned index = 0; index < rails->count; index++)
        if (region->on[index].handle)
            rails->rails[index]->methods->deregister_memory(rails->rails[index],
                                                            &region->on[index]);
    list_remove(&region->in_link);
    free(region);
}

int rails_describe_piece(struct rails *rails, unsigned rail, struct link_piece *piece)
{
    struct region *region = rails->link.traits.needs_local_mr ? piece->descriptor : NULL;
    int status = region ? register_on(rails, region, rail) : 0;
    piece->descriptor = region ? region->on[rail].descriptor : NULL;
    return status;
}
