/* One collective operation of any kind, made from a seed and checked against a serial reference. */
#pragma once

#include <parcel/collective.h>

enum { MOST_MEMBERS = 40 };

enum trial_kind {
    TRIAL_BARRIER,
    TRIAL_BROADCAST,
    TRIAL_REDUCE,
    TRIAL_ALLREDUCE,
    TRIAL_ALLGATHER,
    TRIAL_ALLTOALL,
    TRIAL_KINDS
};

struct trial {
    uint64_t seed;
    enum trial_kind kind;
    bool is_in_place;
    size_t members, own, root, count; /* of 8-byte words */

    uint64_t *in, *out;
};

/* Every member gets the same operation from the same seed. `bits` bounds its count. */
struct trial trial_make(const parcel_team *team, uint64_t seed, unsigned bits);
int trial_start(struct trial *trial, parcel_team *team, const parcel_completion *completion,
                int timeout_ms, parcel_error *error);
bool trial_is_right(const struct trial *trial);
void trial_free(struct trial *trial);
