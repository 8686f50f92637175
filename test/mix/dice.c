/* Makes a thread's random choices. */
#include "mix.h"

/* Static, since GCC's UBSan can mistake the address of an extern thread-local for NULL. */
static _Thread_local uint64_t state;

void dice_seed(uint64_t seed)
{
    state = seed;
}

uint64_t below(uint64_t bound)
{
    return pattern_below(&state, bound);
}

bool one_in(uint64_t odds)
{
    return below(odds) == 0;
}
