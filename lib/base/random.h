/* Unguessable numbers from the kernel, fetched in batches. All zeroes is a valid state. */
#pragma once

#include "base/error.h"

#include <sys/random.h>

struct random {
    uint64_t stock[32]; /* 256 bytes: the most that getrandom promises never to cut short */
    unsigned left;
};

/* Fails with ESYSTEM. */
static inline int random_take(struct random *random, uint64_t *number, parcel_error *error)
{
    if (random->left == 0) {
        if (getrandom(random->stock, sizeof random->stock, 0) != sizeof random->stock) {
            fail_errno(error, PARCEL_ESYSTEM, "getrandom");
            return PARCEL_ESYSTEM;
        }
        random->left = count_of(random->stock);
    }
    *number = random->stock[--random->left];
    return 0;
}
