/* Keeps the costs of copying and of reading, and weighs them. */
#include "local/selection.h"

/* Much rarer trials run cold, and so make the way in use look the better for good. */
enum { TURNS_PER_TRIAL = 61 };

static unsigned class_of(size_t size)
{
    return log2_floor(size / SMALLEST_MIDDLING);
}

/* A sample can only double the last, since it may include an interruption. */
static void blend(uint32_t *cost, size_t size, uint64_t nanoseconds)
{
    uint64_t sample = min_u64(nanoseconds * KIB / size + 1, UINT16_MAX);
    *cost = (uint32_t)(sample < *cost / 2 || *cost == 0
                           ? sample
                           : (3 * (uint64_t)*cost + min_u64(sample, 2 * (uint64_t)*cost) + 3) / 4);
}

static void advise(struct selection *selection)
{
    selection->advice = 0;
    for (unsigned index = 0; index < SIZE_CLASSES; index++)
        if (selection->read_costs[index] > 0 && selection->read_costs[index] < selection->copy_cost)
            selection->advice |= 1U << index;
}

void selection_sample_copy(struct selection *selection, size_t size, uint64_t nanoseconds)
{
    blend(&selection->copy_cost, size, nanoseconds);
    advise(selection);
}

void selection_sample_read(struct selection *selection, size_t size, uint64_t nanoseconds)
{
    blend(&selection->read_costs[class_of(size)], size, nanoseconds);
    advise(selection);
}

bool selection_advise_read(uint32_t advice, size_t size)
{
    return advice >> class_of(size) & 1;
}

/* The other way is tried now and then, to keep its cost known. */
bool selection_choose_read(uint32_t advice, size_t size, uint32_t *turn)
{
    return is_middling(size) &&
           selection_advise_read(advice, size) != (++*turn % TURNS_PER_TRIAL == 0);
}
