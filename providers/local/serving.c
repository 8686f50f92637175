/* Helps a peer to read our memory: only what is registered, and only under its key. */

#include "base/error.h"
#include "local/state.h"

int local_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr,
                   parcel_error *error)
{
    /* Nothing is registered, so the registration need only remember its range. */
    *mr = (struct link_mr){.handle = base, .descriptor = (unsigned char *)base + size};
    mr->key = access & LINK_FOR_PEERS ? ids_add(&local_of(link)->mrs, mr) : 0;
    return mr->key || !(access & LINK_FOR_PEERS) ? 0 : fail_plainly(error, PARCEL_ENOMEM);
}

void local_deregister(struct link *link, struct link_mr *mr)
{
    if (mr->key)
        ids_remove(&local_of(link)->mrs, mr->key);
}

/* NULL unless a registration allows it. The request must be our own copy. */
static void *source_of(struct local *local, struct copy_request request)
{
    const struct link_mr *mr = ids_find(&local->mrs, request.key & ~FILLED_KEY_BIT);
    if (!mr)
        return NULL;
    uint64_t offset = request.address - (uintptr_t)mr->handle;
    uint64_t size = (uintptr_t)mr->descriptor - (uintptr_t)mr->handle;
    return offset <= size && request.size <= size - offset ? (unsigned char *)mr->handle + offset
                                                           : NULL;
}

static struct copy_request copy_of(const volatile struct copy_request *request)
{
    return (struct copy_request){request->address, request->key, request->size};
}

static void bounce(struct local *local, struct inbound *inbound)
{
    struct segment *segment = inbound->segment;
    uint32_t slot = inbound->bounces_answered % BOUNCES;
    struct copy_request request = copy_of(&segment->bounce_requests[slot]);
    const void *source =
        request.size > 0 && request.size <= LONG_BOUNCE_SIZE ? source_of(local, request) : NULL;
    if (source)
        copy_to_share(segment_bounce(segment, slot, request.size), source, request.size,
                      local->bypasses_cache_from != SIZE_MAX);
    inbound->bounces_failed = (inbound->bounces_failed & ~(1U << slot)) | (unsigned)!source << slot;
    atomic_store_explicit(&segment->bounce_answers,
                          (uint64_t)inbound->bounces_failed << 32 | ++inbound->bounces_answered,
                          memory_order_release);
}

void serving_answer(struct local *local, struct inbound *inbound)
{
    for (int count = 0; count < BOUNCES / 2 &&
                        atomic_load_explicit(&inbound->segment->bounces_asked,
                                             memory_order_acquire) != inbound->bounces_answered;
         count++)
        bounce(local, inbound);
    inbound->connection->reads_unaided =
        atomic_load_explicit(&inbound->segment->reads_unaided, memory_order_relaxed);
    inbound->cells_at_last_look = inbound->cells_taken - 1; /* it is not quiet */
}
