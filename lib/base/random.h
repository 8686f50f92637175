/* Unguessable numbers from the kernel, fetched in batches. All zeroes is a valid state. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/random.h>

struct random {
    uint64_t stock[32]; /* 256 bytes: the most that getrandom promises never to cut short */
    unsigned left;
};

static inline bool random_take(struct random *random, uint64_t *number)
{
    if (random->left == 0) {
        if (getrandom(random->stock, sizeof random->stock, 0) != sizeof random->stock)
            return false;
        random->left = sizeof random->stock / sizeof random->stock[0];
    }
    *number = random->stock[--random->left];
    return true;
}
