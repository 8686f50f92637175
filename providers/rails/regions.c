/* Each NIC pins memory anew, so a region is registered only on the rails that may need it. */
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

/* A region that cannot be listed is read through the home alone. */
static void list_in_directory(struct rails *rails, struct region *region, const void *base,
                              size_t size)
{
    const struct link_mr *home = &region->on[rails->home];
    struct directory_entry *entry = rails->directory[directory_bucket_of(home->key)].entries;
    const struct directory_entry *end = entry + BUCKET_ENTRIES;
    while (entry < end && entry->size > 0)
        entry++;
    for (unsigned rail = 0; rail < rails->count; rail++) {
        if (entry == end || !region->on[rail].handle)
            return;
        entry->keys[rail] = region->on[rail].key ^ home->key;
    }
    entry->tag = tag_of(home->key);
    entry->address = (uintptr_t)base - home->origin;
    entry->size = size;
    region->entry = entry;
}

static void destroy(struct rails *rails, struct region *region)
{
    for (unsigned index = 0; index < rails->count; index++)
        if (region->on[index].handle)
            rails->rails[index]->methods->deregister_memory(rails->rails[index],
                                                            &region->on[index]);
    free(region);
}

int rails_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr,
                   parcel_error *error)
{
    struct rails *rails = rails_of(link);
    struct region *region = calloc(1, sizeof *region);
    if (!region)
        return fail_plainly(error, PARCEL_ENOMEM);
    /* A send shows only that the home has finished with a guest's reads. */
    bool stays_at_home = access & LINK_FOR_GUEST && link->traits.finishes_begun_reads;
    bool is_striped = access & (LINK_FOR_PEERS | LINK_FOR_PUTS) && !stays_at_home &&
                      size >= 2 * link->traits.read_size;
    /* Which of our rails leads to a peer's home depends on the peer. */
    bool is_used_here = access & (LINK_SOURCE | LINK_TARGET) && link->traits.needs_local_mr;
    for (unsigned index = 0; index < rails->count; index++) {
        struct link *rail = rails->rails[index];
        bool is_needed = index == rails->home || is_used_here;
        int status = is_needed || is_striped
                         ? rail->methods->register_memory(rail, base, size, access,
                                                          &region->on[index], error)
                         : 0;
        if (status < 0 && is_needed) {
            destroy(rails, region);
            return status;
        }
    }
    lock_acquire(&rails->lock);
    if (is_striped)
        list_in_directory(rails, region, base, size);
    list_append(&rails->regions, &region->in_link);
    lock_release(&rails->lock);
    *mr = region->on[rails->home];
    mr->handle = mr->descriptor = region;
    return 0;
}

void rails_deregister(struct link *link, struct link_mr *mr)
{
    struct rails *rails = rails_of(link);
    struct region *region = mr->handle;
    lock_acquire(&rails->lock);
    if (region->entry)
        *region->entry = (struct directory_entry){0};
    list_remove(&region->in_link);
    lock_release(&rails->lock);
    destroy(rails, region);
}

void rails_describe_piece(const struct rails *rails, unsigned rail, struct link_piece *piece)
{
    const struct region *region = rails->link.traits.needs_local_mr ? piece->descriptor : NULL;
    piece->descriptor = region ? region->on[rail].descriptor : NULL;
}
