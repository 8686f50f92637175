/* Runs random collectives on a team, and shrinks it when a member is lost. */
#include "loans.h"
#include "parts.h"

enum { OPERATIONS_BETWEEN_VOTES = 4 };

/* The members roll the same dice for all but the last two fields. */
struct operation {
    parcel_team *team;
    size_t members, index, root;
    enum kind kind;
    uint64_t key;
    size_t size; /* of one member's share */
    bool is_in_place;
    const parcel_completion *completion;
};

static const parcel_reduction sum = {.type = PARCEL_UINT64, .op = PARCEL_SUM};

/* The member whose loss would explain a failure; or this rank, if there is none. */
static parcel_peer weak_member(const parcel_team *team)
{
    for (size_t i = 0; i < parcel_team_size(team); i++)
        if (is_doomed(parcel_team_rank(team, i)))
            return victim;
    return me;
}

static int broadcast(const struct operation *op, struct loan *loan, parcel_error *error)
{
    if (op->index == op->root)
        pattern_fill(loan->bytes, op->size, op->key);
    pattern_fill(loan_expect(loan), op->size, op->key);
    return parcel_broadcast(op->team, loan->bytes, op->size, op->root, op->completion, PATIENCE_MS,
                            error);
}

static int reduce(const struct operation *op, struct loan *loan, parcel_error *error)
{
    size_t count = op->size / sizeof(uint64_t);
    size_t out_at = op->is_in_place ? 0 : count;
    bool gets_result = op->kind == ALLREDUCE || op->index == op->root;
    uint64_t *in = (void *)loan->bytes;
    uint64_t *out = gets_result ? in + out_at : NULL;
    uint64_t factors = 0;
    for (size_t member = 0; member < op->members; member++)
        factors += pattern_mix(op->key, member);
    uint64_t factor = pattern_mix(op->key, op->index);
    for (size_t i = 0; i < count; i++)
        in[i] = factor * (i + 1);
    uint64_t *expected = (void *)loan_expect(loan);
    for (size_t i = 0; gets_result && i < count; i++)
        expected[out_at + i] = factors * (i + 1);
    if (op->kind == ALLREDUCE)
        return parcel_allreduce(op->team, in, out, count, &sum, op->completion, PATIENCE_MS, error);
    return parcel_reduce(op->team, in, out, count, &sum, op->root, op->completion, PATIENCE_MS,
                         error);
}

static int allgather(const struct operation *op, struct loan *loan, parcel_error *error)
{
    unsigned char *mine = loan->bytes + (op->is_in_place ? op->index : op->members) * op->size;
    pattern_fill(mine, op->size, op->key + op->index);
    unsigned char *expected = loan_expect(loan);
    for (size_t member = 0; member < op->members; member++)
        pattern_fill(expected + member * op->size, op->size, op->key + member);
    return parcel_allgather(op->team, mine, loan->bytes, op->size, op->completion, PATIENCE_MS,
                            error);
}

/* Writes what one member sends to another, and returns its size. */
static size_t fill_share(const struct operation *op, size_t from, size_t to, void *data)
{
    uint64_t key = pattern_mix(op->key, from * MOST_RANKS + to);
    size_t size = key % (op->size + 1);
    pattern_fill(data, size, key);
    return size;
}

static int alltoall(const struct operation *op, struct loan *loan, parcel_error *error)
{
    parcel_chunk to[MOST_RANKS];
    parcel_chunk from[MOST_RANKS];
    for (size_t member = 0; member < op->members; member++) {
        unsigned char *data = loan->bytes + member * op->size;
        to[member] = parcel_chunk_of(data, fill_share(op, op->index, member, data));
    }
    unsigned char *expected = loan_expect(loan);
    for (size_t member = 0; member < op->members; member++) {
        size_t at = (op->members + member) * op->size;
        from[member] =
            parcel_chunk_of(loan->bytes + at, fill_share(op, member, op->index, expected + at));
    }
    return parcel_alltoall(op->team, to, from, op->completion, PATIENCE_MS, error);
}

static int start(const struct operation *op, struct loan *loan, parcel_error *error)
{
    switch (op->kind) {
    case BROADCAST:
        return broadcast(op, loan, error);
    case REDUCE:
    case ALLREDUCE:
        return reduce(op, loan, error);
    case ALLGATHER:
        return allgather(op, loan, error);
    case ALLTOALL:
        return alltoall(op, loan, error);
    default:
        return parcel_team_barrier(op->team, op->completion, PATIENCE_MS, error);
    }
}

/* The kinds take turns, since a collective is too slow for a round to wait on the dice. */
static int run_one(parcel_team *team, uint64_t seed, uint64_t turn)
{
    uint64_t common = pattern_mix(seed, turn);
    struct operation op = {.team = team,
                           .members = parcel_team_size(team),
                           .index = parcel_team_index(team),
                           .kind = (enum kind)(BARRIER + turn % (KINDS - BARRIER)),
                           .key = common,
                           .is_in_place = one_in(2)};
    op.root = pattern_below(&common, op.members);
    op.size =
        pattern_below(&common, 4) ? pattern_size(&common, 15) : pattern_below(&common, 1 << 18);

    struct loan *loan = loan_create(op.kind, weak_member(team), 2 * op.members * op.size);
    parcel_completion completion;
    if (one_in(2)) {
        completion = loan_completion(loan);
        op.completion = &completion;
    }
    parcel_error error;
    int status = start(&op, loan, &error);
    return status == 0 && op.completion ? loan_await(loan) : loan_end(loan, status, &error);
}

struct ballot {
    uint64_t turn, wants_to_stop;
};

/* A loss can leave the members at different turns, and they hear of the end at different times. */
static int vote(parcel_team *team, struct ballot *ballot)
{
    static const parcel_reduction most = {.type = PARCEL_UINT64, .op = PARCEL_MAX};
    parcel_error error;
    /* A team that has yet to shrink may not stop, or some would wait in the shrink for the rest. */
    ballot->wants_to_stop = board->stage == OVER && !is_doomed(weak_member(team));
    int status = parcel_allreduce(team, ballot, ballot, 2, &most, NULL, PATIENCE_MS, &error);
    succeeded("a vote", weak_member(team), 0, status, &error);
    return status;
}

static parcel_team *shrink(parcel_team *team)
{
    parcel_team *survivors;
    parcel_error error;
    must("a shrink", parcel_team_shrink(team, &survivors, PATIENCE_MS, &error), &error);
    REQUIRE(parcel_team_size(survivors) == ranks - 1 && !is_doomed(weak_member(survivors)),
            "a shrink left the wrong members");
    must("freeing a team", parcel_team_free(team), NULL);
    return survivors;
}

void run_collectives(parcel_team *team, uint64_t seed)
{
    /* Not on the stack, since a vote may still have it after an abort. */
    static struct ballot ballots[TEAMS];
    static atomic_size_t ballots_taken;
    struct ballot *ballot = &ballots[ballots_taken++];
    for (;;) {
        int status = vote(team, ballot);
        if (status == 0 && ballot->wants_to_stop)
            break;
        for (int i = 0; status == 0 && i < OPERATIONS_BETWEEN_VOTES; i++)
            status = run_one(team, seed, ballot->turn++);
        if (status < 0 && is_doomed(me))
            return;
        if (status < 0)
            team = shrink(team);
    }
    must("freeing a team", parcel_team_free(team), NULL);
}
