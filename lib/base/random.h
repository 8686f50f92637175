/* Unguessable numbers from the kernel, fetched in batches. All zeroes is a valid state. */
#pragma once

#include "base/error.h"

#include <sys/random.h>

struct random {
    uint64_t stock[32]; /* 256 bytes: the most that getrandom promises never to cut short */
    unsigned left;
};

/* Both fail with ESYSTEM. `size` may be that of the stock at most. */
static inline int random_fill(void *bytes, size_t size, parcel_error *error)
{
    if (getrandom(bytes, size, 0) == (ssize_t)size)
        return 0;
    fail_errno(error, PARCEL_ESYSTEM, "getrandom");
    return PARCEL_ESYSTEM;
}

static inline int random_take(struct random *random, uint64_t *number, parcel_error *error)
{
    if (random->left == 0) {
        if (random_fill(random->stock, sizeof random->stock, error) < 0)
            return PARCEL_ESYSTEM;
        random->left = count_of(random->stock);
    }
    *number = random->stock[--random->left];
    return 0;
}
