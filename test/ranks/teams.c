/* Collectives: their results, their teams, and their failures. */
#include "service.h"

#include "pattern.h"
#include "support/collectives.h"

#include <math.h>
#include <signal.h>
#include <unistd.h>

static const parcel_reduction sum = {PARCEL_INT64, .op = PARCEL_SUM};
static parcel_team *job;

static void open_job(const char *settings)
{
    create_service(settings);
    start();
    OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
}

static int run_trial(parcel_team *team, uint64_t seed)
{
    struct trial trial = trial_make(team, seed, is_slow_machine() ? 12 : 17);
    int status = trial_start(&trial, team, NULL, PATIENCE_MS, &error);
    if (status == 0 && !trial_is_right(&trial))
        fail_at(__FILE__, __LINE__, "kind %d of %zu words is wrong among %zu", trial.kind,
                trial.count, trial.members);
    trial_free(&trial);
    return status;
}

/* The teams are of the last ranks, in reverse. */
SCENARIO(collectives_match_a_serial_reference_on_teams_of_every_size)
{
    parcel_peer members[MOST_MEMBERS];
    open_job("peer_timeout=off");
    for (size_t size = 1; size <= ranks; size++) {
        parcel_team *team = NULL;
        members[size - 1] = ranks - size;
        if (rank < ranks - size)
            continue;
        OK(parcel_team_create(job, members, size, 0, &team, &error));
        CHECK(parcel_team_size(team) == size &&
              parcel_team_rank(team, parcel_team_index(team)) == rank);
        for (uint64_t turn = 0; turn < 2 * TRIAL_KINDS; turn++)
            OK(run_trial(team, test_seed() + 100 * size + turn));
        OK(parcel_team_free(team));
    }
}

/* Rank r gives r - 1, so with three ranks a sign matters. */
#define CHECK_TYPE(type, id, op, expected)                                                         \
    do {                                                                                           \
        type value = (type)((int)rank - 1);                                                        \
        OK(parcel_allreduce(job, &value, &value, 1, &(parcel_reduction){id, op, NULL, 0, NULL},    \
                            NULL, PATIENCE_MS, &error));                                           \
        CHECK(value == (type)(expected));                                                          \
    } while (0)
#define CHECK_ARITHMETIC(type, id, least, most)                                                    \
    CHECK_TYPE(type, id, PARCEL_SUM, 0);                                                           \
    CHECK_TYPE(type, id, PARCEL_PRODUCT, 0);                                                       \
    CHECK_TYPE(type, id, PARCEL_MIN, least);                                                       \
    CHECK_TYPE(type, id, PARCEL_MAX, most)
#define CHECK_INTEGERS(bits)                                                                       \
    CHECK_ARITHMETIC(int##bits##_t, PARCEL_INT##bits, -1, 1);                                      \
    CHECK_ARITHMETIC(uint##bits##_t, PARCEL_UINT##bits, 0, -1);                                    \
    CHECK_TYPE(int##bits##_t, PARCEL_INT##bits, PARCEL_BIT_AND, 0);                                \
    CHECK_TYPE(int##bits##_t, PARCEL_INT##bits, PARCEL_BIT_OR, -1);                                \
    CHECK_TYPE(int##bits##_t, PARCEL_INT##bits, PARCEL_BIT_XOR, -2)

SCENARIO(built_in_reductions_are_right_and_reproducible)
{
    enum { COUNT = 5000 };
    static double values[COUNT];
    static double all[3 * COUNT];
    open_job("");
    CHECK_INTEGERS(8);
    CHECK_INTEGERS(16);
    CHECK_INTEGERS(32);
    CHECK_INTEGERS(64);
    CHECK_ARITHMETIC(float, PARCEL_FLOAT, -1, 1);
    CHECK_ARITHMETIC(double, PARCEL_DOUBLE, -1, 1);
    for (size_t count = 5; count <= COUNT; count *= 1000) {
        for (size_t i = 0; i < count; i++)
            values[i] = (rank == 1 ? -1e9 : 1e9) / (double)(i + rank + 3);
        OK(parcel_allgather(job, values, all, count * sizeof *values, NULL, PATIENCE_MS, &error));
        OK(parcel_allreduce(job, values, values, count,
                            &(parcel_reduction){PARCEL_DOUBLE, .op = PARCEL_SUM}, NULL, PATIENCE_MS,
                            &error));
        for (size_t i = 0; i < count; i++)
            CHECK(values[i] == all[i] + all[count + i] + all[2 * count + i]);
    }
}

static atomic_ulong done;

static void refuse_to_block(const parcel_error *failure, void *arg)
{
    CHECK(!failure);
    FAILS(parcel_team_barrier(arg, NULL, 0, &error), PARCEL_ESTATE, NULL);
    done++;
}

/* The ranks start the two teams' operations in opposite orders, and rank 1 comes late. */
SCENARIO(collectives_run_side_by_side_without_blocking)
{
    enum { TRIALS = 24 };
    struct trial trials[TRIALS];
    parcel_team *teams[2];
    open_job("pollers=1");
    for (uint64_t tag = 0; tag < 2; tag++)
        OK(parcel_team_create(job, (parcel_peer[]){2, 0, 1}, 3, tag, &teams[tag], &error));
    if (rank == 1)
        await_inside("started");
    for (size_t turn = 0; turn < TRIALS; turn++) {
        size_t i = rank == 0 ? turn : (turn + TRIALS / 2) % TRIALS;
        parcel_team *team = teams[i / (TRIALS / 2)];
        trials[i] = trial_make(team, test_seed() + i, 13);
        OK(trial_start(&trials[i], team, &(parcel_completion){.done = refuse_to_block, .arg = job},
                       0, &error));
    }
    if (rank == 0) {
        FAILS(parcel_team_wait(teams[0], BRIEF_MS, &error), PARCEL_ETIMEDOUT, "waiting for rank 1");
        FAILS(parcel_team_free(teams[0]), PARCEL_ESTATE, NULL);
        signal_outside("started");
    }
    OK(parcel_team_wait(teams[0], PATIENCE_MS, &error));
    OK(parcel_team_wait(teams[1], PATIENCE_MS, &error));
    CHECK_EQUAL(done, TRIALS);
    for (size_t i = 0; i < TRIALS; i++) {
        CHECK(trial_is_right(&trials[i]));
        trial_free(&trials[i]);
    }
}

static int start_amiss(int mistake, bool is_wrong)
{
    static int64_t words[4096];
    if (mistake == 0)
        return parcel_allreduce(job, words, words, is_wrong ? 4096 : 1, &sum, NULL, PATIENCE_MS,
                                &error);
    if (mistake == 1)
        return parcel_broadcast(job, words, sizeof words, is_wrong, NULL, PATIENCE_MS, &error);
    if (mistake == 2 && !is_wrong)
        return parcel_team_barrier(job, NULL, PATIENCE_MS, &error);
    return parcel_reduce(job, words, words, 1, &sum, is_wrong && mistake == 3 ? 99 : 0, NULL,
                         PATIENCE_MS, &error);
}

SCENARIO(mismatched_arguments_fail_on_every_member)
{
    open_job("");
    for (int mistake = 0; mistake < 4; mistake++) {
        parcel_team *broken = job;
        barrier();
        FAILS(start_amiss(mistake, rank == (size_t)mistake % ranks), PARCEL_EINVAL,
              mistake < 3 ? "does not match" : "must be a member");
        FAILS(run_trial(job, 0), PARCEL_EINVAL, NULL);
        OK(parcel_team_shrink(broken, &job, PATIENCE_MS, &error));
        OK(parcel_team_free(broken));
        OK(run_trial(job, TRIAL_ALLREDUCE));
    }
}

/* Rank 1 comes late to everything. */
SCENARIO(timed_out_collectives_can_be_resumed_or_cancelled)
{
    parcel_team *next = NULL;
    char word[] = "wrong";
    open_job("");
    if (rank == 0)
        FAILS(parcel_team_shrink(job, &next, 1, &error), PARCEL_ETIMEDOUT, "to agree");
    barrier();
    OK(parcel_team_shrink(job, &next, PATIENCE_MS, &error));
    OK(parcel_broadcast(next, rank == 0 ? without_const("const") : word, sizeof word, 0, NULL,
                        PATIENCE_MS, &error));
    CHECK(rank == 0 || strcmp(word, "const") == 0);
    if (rank == 0)
        FAILS(parcel_team_barrier(job, NULL, 1, &error), PARCEL_ETIMEDOUT, "rank 1");
    drain();
    if (rank == 0)
        FAILS(parcel_team_barrier(next, NULL, 1, &error), PARCEL_ETIMEDOUT, "rank 1");
    else
        parcel_team_cancel(job);
    FAILS(parcel_team_wait(job, PATIENCE_MS, &error), PARCEL_ECANCELED, "rank 1 has cancelled");
    drain();
    if (rank == 0)
        FAILS(parcel_team_wait(next, PATIENCE_MS, &error), PARCEL_EINVAL, "rank 1 has freed");
    OK(parcel_team_free(next));
}

/* Rank 1 dies between operations, and rank 3 in the middle of whatever it is doing. */
SCENARIO(survivors_form_a_team_and_go_on)
{
    skip_on_shm();
    open_job("peer_timeout=off");
    let_others_go_first(1);
    if (rank == 1)
        raise(SIGKILL);
    for (uint64_t turn = 0; parcel_team_size(job) > ranks - 2; turn++) {
        if (rank == 3 && turn == 3)
            ualarm(2000, 0);
        int status = run_trial(job, turn);
        CHECK(status == 0 ? turn > 0
                          : status == PARCEL_EPEER && (error.peer == 1 || error.peer == 3));
        if (status == 0)
            continue;
        turn = 0; /* they may have failed in different turns */
        parcel_team *broken = job;
        OK(parcel_team_shrink(broken, &job, PATIENCE_MS, &error));
        OK(parcel_team_free(broken));
    }
    for (uint64_t turn = 0; turn < TRIAL_KINDS; turn++)
        OK(run_trial(job, turn));
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    printf("survived\n");
}

SCENARIO(a_nan_always_comes_out_of_an_extreme)
{
    open_job("");
    for (parcel_op op = PARCEL_MIN; op <= PARCEL_MAX; op++)
        for (size_t odd = 0; odd < ranks; odd++) {
            double zero = op == PARCEL_MIN ? -0.0 : 0.0;
            double doubles[] = {rank == odd ? NAN : (double)rank, rank == odd ? zero : -zero};
            float floats[] = {(float)doubles[0], (float)doubles[1]};
            OK(parcel_allreduce(job, doubles, doubles, 2,
                                &(parcel_reduction){PARCEL_DOUBLE, .op = op}, NULL, PATIENCE_MS,
                                &error));
            OK(parcel_allreduce(job, floats, floats, 2, &(parcel_reduction){PARCEL_FLOAT, .op = op},
                                NULL, PATIENCE_MS, &error));
            CHECK(isnan(doubles[0]) && !signbit(doubles[1]) == !signbit(zero));
            CHECK(isnan(floats[0]) && !signbit(floats[1]) == !signbit(zero));
        }
}

/* Rank 1 does not do it in place, and need not. */
SCENARIO(an_all_to_all_works_in_place)
{
    static const size_t sizes[] = {64, 5000, 70000, 3 * MIB / 2, 5 * MIB};
    parcel_chunk to[MOST_MEMBERS];
    parcel_chunk from[MOST_MEMBERS];
    open_job("peer_timeout=off");
    for (const size_t *size = sizes; size < sizes + count_of(sizes); size++) {
        unsigned char *blocks = malloc(2 * ranks * *size + 1);
        size_t count = ranks;
        for (size_t i = 0; i < count; i++) {
            to[i] = parcel_chunk_of(blocks + i * *size, *size);
            from[i] = rank == 1 ? parcel_chunk_of(blocks + (ranks + i) * *size, *size) : to[i];
            pattern_fill(to[i].data, *size, rank * ranks + i);
        }
        OK(parcel_alltoall(job, to, from, NULL, PATIENCE_MS, &error));
        for (size_t i = 0; i < count; i++)
            CHECK(pattern_holds(from[i].data, *size, i * ranks + rank));
        free(blocks);
    }
}

static int start_overlapping(parcel_team *team, int mistake, bool is_wrong)
{
    static int64_t words[64];
    int64_t *out = is_wrong ? words + 1 : words + 32;
    parcel_chunk to[2] = {parcel_chunk_of(words, 16), parcel_chunk_of(words + 2, 16)};
    parcel_chunk from[2] = {parcel_chunk_of(words + 8, 16), parcel_chunk_of(words + 10, 16)};
    if (mistake == 0)
        return parcel_allreduce(team, words, out, 4, &sum, NULL, PATIENCE_MS, &error);
    if (mistake == 1)
        return parcel_reduce(team, out, words, 4, &sum, 0, NULL, PATIENCE_MS, &error);
    if (mistake == 2) /* the place of another member */
        return parcel_allgather(team, out, words, sizeof *words, NULL, PATIENCE_MS, &error);
    if (is_wrong)
        from[1].data = mistake == 3 ? words + 9 : mistake == 4 ? words + 3 : words;
    return parcel_alltoall(team, to, from, NULL, PATIENCE_MS, &error);
}

SCENARIO(other_overlaps_are_refused)
{
    open_job("");
    for (int mistake = 0; mistake < 6; mistake++) {
        parcel_team *team = NULL;
        OK(parcel_team_create(job, (parcel_peer[]){0, 1}, 2, 0, &team, &error));
        OK(start_overlapping(team, mistake, false));
        barrier();
        FAILS(start_overlapping(team, mistake, rank == 0), PARCEL_EINVAL, "overlaps");
        OK(parcel_team_free(team));
    }
}
