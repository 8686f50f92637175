/* Broadcast, allgather and all-to-all. Trees and rings go through the members host by host, so that
 * the same bytes cross to another host only once. */
#include "layers/collective/algorithms.h"

#include "base/util.h"

#define WORTH_A_RING (32 * KIB) /* for each member: below it, the ring's many steps cost more */
#define USUAL_SCRATCH (4 * MIB) /* for an all-to-all in place, unless one block is larger */
enum { EXCHANGES_AT_ONCE = 16 };

/* ---- The ring ---- */

/* Blocks of `block` bytes in the members' order, of which the last may be cut short by `total`. */
struct blocks {
    unsigned char *bytes;
    size_t block, total;
};

static parcel_chunk block_of(struct blocks blocks, size_t member)
{
    size_t at = min_u64(member * blocks.block, blocks.total);
    return parcel_chunk_of(blocks.bytes + at, min_u64(blocks.block, blocks.total - at));
}

static size_t member_ahead(const struct layout *layout, size_t places)
{
    return layout->by_host[(layout->place[layout->own] + places) % layout->size];
}

/* Each member has its own block. `complete` has them all already, or is EVERY_MEMBER for none. */
static void pass_round(struct schedule *schedule, const struct layout *layout, struct blocks blocks,
                       size_t complete)
{
    size_t size = layout->size;
    for (size_t step = 0; step + 1 < size; step++) {
        parcel_chunk leaving = block_of(blocks, member_ahead(layout, size - step));
        parcel_chunk coming = block_of(blocks, member_ahead(layout, size - step - 1));
        if (member_ahead(layout, 1) != complete)
            schedule_send(schedule, member_ahead(layout, 1), leaving.data, leaving.size);
        if (layout->own != complete)
            schedule_receive(schedule, member_ahead(layout, size - 1), coming.data, coming.size);
        schedule_wait(schedule, STEP_WAIT_RECEIVES);
    }
}

/* ---- Broadcast ---- */

/* The places from `first` up to `end` have the bytes only at `holder`. They are cut in two, between
 * hosts for as long as there are several, and the holder gives the bytes to the other part. */
static void spread_by_halves(struct schedule *schedule, const struct layout *layout,
                             parcel_chunk bytes, size_t holder)
{
    size_t own = layout->place[layout->own];
    for (size_t first = 0, end = layout->size; end - first > 1;) {
        size_t middle = (first + end) / 2;
        if (layout->host_start[end - 1] > first)
            middle = layout->host_start[middle] > first ? layout->host_start[middle]
                                                        : layout->host_start[end - 1];
        size_t heir = holder < middle ? middle : first;
        if (own == holder)
            schedule_send(schedule, layout->by_host[heir], bytes.data, bytes.size);
        if (own == heir) {
            schedule_receive(schedule, layout->by_host[holder], bytes.data, bytes.size);
            schedule_wait(schedule, STEP_WAIT_RECEIVES);
        }
        holder = (own < middle) == (holder < middle) ? holder : heir;
        *(own < middle ? &end : &first) = middle;
    }
}

/* Van de Geijn's: the root scatters the bytes, and a ring gathers them everywhere. */
static void scatter_and_gather(struct schedule *schedule, const struct layout *layout,
                               parcel_chunk bytes, size_t root)
{
    struct blocks blocks = {bytes.data, round_up(bytes.size / layout->size + 1, CACHE_LINE),
                            bytes.size};
    for (size_t member = 0; member < layout->size; member++) {
        parcel_chunk block = block_of(blocks, member);
        if (layout->own == root && member != root)
            schedule_send(schedule, member, block.data, block.size);
        else if (layout->own == member && member != root)
            schedule_receive(schedule, root, block.data, block.size);
    }
    schedule_wait(schedule, STEP_WAIT_RECEIVES);
    pass_round(schedule, layout, blocks, root);
}

void plan_broadcast(struct schedule *schedule, const struct layout *layout, void *data, size_t size,
                    size_t root)
{
    static const unsigned char zeroes[LARGEST_IN_BARRIER];
    if (size <= LARGEST_IN_BARRIER) {
        bool is_root = layout->own == root;
        plan_reduce(schedule, layout, is_root ? data : zeroes, is_root ? schedule->unwanted : data,
                    size, 1, EVERY_MEMBER);
        return;
    }
    plan_barrier(schedule, layout);
    schedule_wait(schedule, STEP_WAIT_RECEIVES);
    if (layout->size > 4 && size / layout->size >= WORTH_A_RING)
        scatter_and_gather(schedule, layout, parcel_chunk_of(data, size), root);
    else
        spread_by_halves(schedule, layout, parcel_chunk_of(data, size), layout->place[root]);
}

/* ---- Allgather ---- */

/* Bruck's: what a member has doubles at each step, in a copy that begins with its own block. */
static void gather_by_doubling(struct schedule *schedule, const struct layout *layout,
                               struct blocks blocks, unsigned char *copy)
{
    size_t size = layout->size;
    schedule_copy(schedule, copy, block_of(blocks, layout->own).data, blocks.block);
    for (size_t have = 1; have < size; have *= 2) {
        size_t bytes = min_u64(have, size - have) * blocks.block;
        schedule_send(schedule, member_ahead(layout, size - have), copy, bytes);
        schedule_receive(schedule, member_ahead(layout, have), copy + have * blocks.block, bytes);
        schedule_wait(schedule, STEP_WAIT_RECEIVES);
    }
    for (size_t places = 1; places < size; places++)
        schedule_copy(schedule, block_of(blocks, member_ahead(layout, places)).data,
                      copy + places * blocks.block, blocks.block);
}

void plan_allgather(struct schedule *schedule, const struct layout *layout, const void *mine,
                    void *all, size_t size)
{
    struct blocks blocks = {all, size, size * layout->size};
    bool uses_ring = size >= WORTH_A_RING;
    /* Before the barrier, which then needs no more of it. */
    unsigned char *copy = schedule_scratch(schedule, uses_ring ? 0 : blocks.total);
    plan_barrier(schedule, layout);
    if (!copy || size == 0)
        return;
    schedule_wait(schedule, STEP_WAIT_RECEIVES);
    schedule_copy(schedule, block_of(blocks, layout->own).data, mine, size);
    if (uses_ring)
        pass_round(schedule, layout, blocks, EVERY_MEMBER);
    else
        gather_by_doubling(schedule, layout, blocks, copy);
}

/* ---- All-to-all ---- */

/* In each round the members pair off, and one of them may sit out. */
static size_t partner_in(const struct layout *layout, size_t round)
{
    return layout->by_host[(round + layout->size - layout->place[layout->own]) % layout->size];
}

/* The room that a member's block needs while the answer to it arrives. */
static size_t scratch_for(const struct layout *layout, const parcel_chunk *to,
                          const parcel_chunk *from, size_t member)
{
    return member != layout->own && chunks_are_in_place(to[member], from[member]) ? to[member].size
                                                                                  : 0;
}

/* Pairwise, a few at a time, so that no member has all the others' bytes coming at once. A block
 * that is replaced in place is sent from a copy. */
void plan_alltoall(struct schedule *schedule, const struct layout *layout, const parcel_chunk *to,
                   const parcel_chunk *from)
{
    size_t largest = 0;
    size_t total = 0;
    for (size_t member = 0; member < layout->size; member++) {
        largest = max_u64(largest, scratch_for(layout, to, from, member));
        total = min_u64(total + scratch_for(layout, to, from, member), USUAL_SCRATCH);
    }
    size_t room = max_u64(largest, total);
    /* Before the barrier, which then needs no more of it. */
    unsigned char *scratch = schedule_scratch(schedule, room);
    plan_barrier(schedule, layout);
    schedule_wait(schedule, STEP_WAIT_RECEIVES);
    schedule_copy(schedule, from[layout->own].data, to[layout->own].data, to[layout->own].size);
    for (size_t round = 0, used = 0; scratch && round < layout->size; round++) {
        size_t partner = partner_in(layout, round);
        size_t copied = scratch_for(layout, to, from, partner);
        if (copied > room - used) {
            schedule_wait(schedule, STEP_WAIT_ALL);
            used = 0;
        }
        if (partner != layout->own) {
            schedule_copy(schedule, scratch + used, to[partner].data, copied);
            schedule_receive(schedule, partner, from[partner].data, from[partner].size);
            schedule_send(schedule, partner, copied ? scratch + used : to[partner].data,
                          to[partner].size);
        }
        used += copied;
        if ((round + 1) % EXCHANGES_AT_ONCE == 0)
            schedule_wait(schedule, STEP_WAIT_RECEIVES);
    }
}
