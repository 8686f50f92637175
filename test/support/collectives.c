/* Its reduction composes linear maps, so any change of order shows. */
#include "support/collectives.h"

#include "pattern.h"

#include <stdlib.h>

static uint64_t word_of(const struct trial *trial, size_t member, size_t index)
{
    return (trial->seed + 977 * member + 1) * PATTERN_STEP * (2 * index + 1) | UINT64_C(1) << 32;
}

/* A word is the map x -> high * x + low, in 32 bits. */
static uint64_t compose(uint64_t first, uint64_t second)
{
    uint64_t factor = second >> 32;
    return factor * (first >> 32) << 32 | (uint32_t)(factor * first + second);
}

static void compose_all(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)arg;
    for (size_t i = 0; i < count; i++)
        ((uint64_t *)out)[i] = compose(((const uint64_t *)left)[i], ((const uint64_t *)right)[i]);
}

struct trial trial_make(const parcel_team *team, uint64_t seed, unsigned bits)
{
    uint64_t state = seed;
    struct trial trial = {seed, (enum trial_kind)(seed % TRIAL_KINDS),
                          .members = parcel_team_size(team), .own = parcel_team_index(team)};
    bool has_parts = trial.kind >= TRIAL_ALLGATHER;
    trial.root = pattern_below(&state, trial.members);
    trial.count = pattern_below(&state, 3) ? pattern_size(&state, bits)
                                           : ((size_t)1 << bits) - pattern_below(&state, 9);
    trial.count >>= has_parts ? 4 : 0;
    trial.is_in_place = trial.kind != TRIAL_ALLTOALL && pattern_below(&state, 2);
    size_t words = trial.count * (has_parts ? trial.members : 1);
    trial.in = calloc(2 * words + 1, sizeof(uint64_t));
    trial.out = trial.in + words;
    return trial;
}

static size_t count_between(const struct trial *trial, size_t from, size_t to)
{
    return trial->count >> (from + 2 * to) % 3 * 6;
}

static int start_alltoall(struct trial *trial, parcel_team *team,
                          const parcel_completion *completion, int timeout_ms, parcel_error *error)
{
    parcel_chunk to[MOST_MEMBERS];
    parcel_chunk from[MOST_MEMBERS];
    for (size_t other = 0; other < trial->members; other++) {
        for (size_t i = 0; i < trial->count; i++)
            trial->in[other * trial->count + i] = word_of(trial, trial->own, i + other);
        to[other] = parcel_chunk_of(trial->in + other * trial->count,
                                    8 * count_between(trial, trial->own, other));
        from[other] = parcel_chunk_of(trial->out + other * trial->count,
                                      8 * count_between(trial, other, trial->own));
    }
    return parcel_alltoall(team, to, from, completion, timeout_ms, error);
}

int trial_start(struct trial *trial, parcel_team *team, const parcel_completion *completion,
                int timeout_ms, parcel_error *error)
{
    static const parcel_reduction composing = {.combine = compose_all, .element_size = 8};
    size_t count = trial->count;
    uint64_t *in = trial->kind == TRIAL_BROADCAST ? trial->out
                   : !trial->is_in_place
                       ? trial->in
                       : trial->out + (trial->kind == TRIAL_ALLGATHER ? trial->own * count : 0);
    for (size_t i = 0; i < count; i++)
        in[i] = word_of(trial, trial->own, i);
    switch (trial->kind) {
    case TRIAL_BARRIER:
        return parcel_team_barrier(team, completion, timeout_ms, error);
    case TRIAL_BROADCAST:
        return parcel_broadcast(team, in, 8 * count, trial->root, completion, timeout_ms, error);
    case TRIAL_REDUCE:
        return parcel_reduce(team, in, trial->own == trial->root ? trial->out : NULL, count,
                             &composing, trial->root, completion, timeout_ms, error);
    case TRIAL_ALLREDUCE:
        return parcel_allreduce(team, in, trial->out, count, &composing, completion, timeout_ms,
                                error);
    case TRIAL_ALLGATHER:
        return parcel_allgather(team, in, trial->out, 8 * count, completion, timeout_ms, error);
    default:
        return start_alltoall(trial, team, completion, timeout_ms, error);
    }
}

static bool is_word_right(const struct trial *trial, size_t i)
{
    bool is_right = true;
    uint64_t sum = word_of(trial, 0, i);
    for (size_t member = 0; member < trial->members; member++) {
        sum = member > 0 ? compose(sum, word_of(trial, member, i)) : sum;
        if (trial->kind == TRIAL_ALLGATHER)
            is_right &= trial->out[member * trial->count + i] == word_of(trial, member, i);
        if (trial->kind == TRIAL_ALLTOALL)
            is_right &= trial->out[member * trial->count + i] ==
                        (i < count_between(trial, member, trial->own)
                             ? word_of(trial, member, i + trial->own)
                             : 0);
    }
    if (trial->kind == TRIAL_ALLREDUCE ||
        (trial->kind == TRIAL_REDUCE && trial->own == trial->root))
        return trial->out[i] == sum;
    return trial->kind == TRIAL_BROADCAST ? trial->out[i] == word_of(trial, trial->root, i)
                                          : is_right;
}

bool trial_is_right(const struct trial *trial)
{
    for (size_t i = 0; i < trial->count; i++)
        if (!is_word_right(trial, i))
            return false;
    return true;
}

void trial_free(struct trial *trial)
{
    free(trial->in);
    trial->in = NULL;
}
