/* Writes a member's schedule for each operation.
 *
 * Every operation begins with the same pattern of messages, that of recursive doubling, whatever
 * its arguments. Each message carries a hash of those, so a mismatch is always met before anyone
 * waits for a message that will not come. And no member can finish before all have begun. */
#pragma once

#include "layers/collective/schedule.h"

struct layout {
    size_t size, own;
    /* The members with each host's together; the place of each in that order; and for each place,
     * the first place of its host. */
    uint32_t *by_host, *place, *host_start;
};

#define EVERY_MEMBER SIZE_MAX

void plan_barrier(struct schedule *schedule, const struct layout *layout);
/* `root` may be EVERY_MEMBER. */
void plan_reduce(struct schedule *schedule, const struct layout *layout, const void *in, void *out,
                 size_t count, size_t element_size, size_t root);
/* Its combiner must be a bitwise or. */
void plan_broadcast(struct schedule *schedule, const struct layout *layout, void *data, size_t size,
                    size_t root);
void plan_allgather(struct schedule *schedule, const struct layout *layout, const void *mine,
                    void *all, size_t size);
void plan_alltoall(struct schedule *schedule, const struct layout *layout, const parcel_chunk *to,
                   const parcel_chunk *from);

static inline bool chunks_are_in_place(parcel_chunk to, parcel_chunk from)
{
    return to.data == from.data && to.size == from.size;
}

/* Those with which this member exchanges messages in that first pattern. Returns how many. */
enum { MOST_PARTNERS = 65 };
size_t plan_partners(const struct layout *layout, size_t partners[MOST_PARTNERS]);
