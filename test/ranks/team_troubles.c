/* Collectives beside whatever could starve them, and around the loss or the leaving of a rank. */
#include "service.h"

#include "pattern.h"

#include <parcel/collective.h>
#include <parcel/rma.h>
#include <signal.h>

enum { TASK, MOST_KEPT = 1 << 16 };

static const parcel_reduction sum = {PARCEL_UINT8, .op = PARCEL_SUM};
static parcel_team *job;
static parcel *kept[MOST_KEPT];
static atomic_ulong kept_count, done;

static void open_job(const char *settings)
{
    create_service(settings);
    start();
    OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
}

static void close_after_a_loss(void)
{
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    printf("survived\n");
}

static void sum_ones(parcel_team *team, size_t size)
{
    unsigned char *ones = memset(malloc(size), 1, size);
    OK(parcel_allreduce(team, ones, ones, size, &sum, NULL, PATIENCE_MS, &error));
    CHECK(ones[0] == parcel_team_size(team) && ones[size - 1] == ones[0]);
    free(ones);
}

/* ---- Starvation ---- */

static void keep_task(parcel *p, void *arg)
{
    (void)arg;
    if (!was_signalled("released") && kept_count < MOST_KEPT)
        kept[kept_count++] = parcel_keep(p);
}

/* Each rank keeps the other's tasks, until credit, receive_budget and the backlog are all full. */
SCENARIO(kept_parcels_starve_no_collective_and_no_window)
{
    static unsigned char task[200 * KIB];
    parcel_window *window = NULL;
    parcel_remote *remote = NULL;
    parcel_rkey rkeys[2];
    create_service("peer_timeout=off,receive_budget=4M,backlog=256k");
    OK(parcel_on(port, TASK, keep_task, NULL));
    start();
    for (size_t size = sizeof task; size >= 64; size /= 16)
        while (parcel_send_wait(port, !rank, TASK, task, size, BRIEF_MS, &error) == 0)
            continue;
    CHECK(error.code == PARCEL_ETIMEDOUT);
    OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
    for (size_t size = 8; size <= 8 * MIB; size *= 32)
        sum_ones(job, size);
    OK(parcel_window_expose(port,
                            &(parcel_window_spec){.size = sizeof task, .access = PARCEL_RMA_WRITE},
                            &window, &error));
    rkeys[rank] = parcel_window_rkey(window);
    OK(parcel_allgather(job, &rkeys[rank], rkeys, sizeof *rkeys, NULL, PATIENCE_MS, &error));
    OK(parcel_remote_open(port, !rank, 0, &rkeys[!rank], &remote, &error));
    OK(parcel_rma_put(remote, 0, task, sizeof task, PATIENCE_MS, &error));
    OK(parcel_remote_flush(remote, PATIENCE_MS, &error));
    OK(parcel_team_barrier(job, NULL, PATIENCE_MS, &error));
    CHECK(kept_count > 0);
    signal_outside("released");
    while (kept_count > 0)
        parcel_release(kept[--kept_count]);
}

/* Rank 0 starts an operation on each of many teams, and rank 1 takes them in the other order. */
SCENARIO(teams_that_are_ahead_starve_no_other)
{
    enum { TEAMS = 600 };
    static const size_t sizes[] = {4000, 100 * KIB, 300 * KIB};
    static parcel_team *teams[TEAMS];
    static unsigned char *arrays[TEAMS];
    open_job("peer_timeout=off,receive_budget=1M,backlog=64k");
    for (size_t i = 0; i < TEAMS; i++)
        OK(parcel_team_create(job, (parcel_peer[]){0, 1}, 2, i, &teams[i], &error));
    parcel_completion completion = count_success(&done);
    for (size_t i = 0; i < TEAMS && rank == 0; i++) {
        arrays[i] = memset(malloc(sizes[i % 3]), 1, sizes[i % 3]);
        OK(parcel_allreduce(teams[i], arrays[i], arrays[i], sizes[i % 3], &sum, &completion, 0,
                            &error));
    }
    for (size_t i = TEAMS; rank == 1 && i-- > 0;)
        sum_ones(teams[i], sizes[i % 3]);
    await_count(&done, rank == 0 ? TEAMS : 0);
    for (size_t i = 0; i < TEAMS; i++)
        free(arrays[i]);
}

/* Rank 1 makes the team only once rank 0 has had its buffer back. */
SCENARIO(a_team_that_was_never_made_holds_no_buffer)
{
    static unsigned char array[MIB];
    parcel_team *team = NULL;
    open_job("");
    if (rank == 1)
        await_inside("cancelled");
    OK(parcel_team_create(job, (parcel_peer[]){0, 1}, 2, 0, &team, &error));
    if (rank == 0) {
        FAILS(parcel_allreduce(team, array, array, MIB, &sum, NULL, BRIEF_MS, &error),
              PARCEL_ETIMEDOUT, NULL);
        parcel_team_cancel(team);
    }
    FAILS(parcel_team_wait(team, PATIENCE_MS, &error), PARCEL_ECANCELED, "rank 0 has cancelled");
    signal_outside("cancelled");
}

/* Ranks 0 and 3 are no partners, so the news must pass through one that has not made the team. */
SCENARIO(a_cancellation_passes_through_members_that_never_made_the_team)
{
    parcel_team *team = NULL;
    parcel_completion completion = {.release = free};
    open_job("");
    if (rank % 3 == 0) {
        OK(parcel_team_create(job, (parcel_peer[]){0, 1, 2, 3}, 4, 0, &team, &error));
        OK(parcel_team_barrier(team, &completion, 0, &error));
    }
    drain();
    if (rank == 0)
        parcel_team_cancel(team);
    if (rank % 3 == 0)
        FAILS(parcel_team_wait(team, PATIENCE_MS, &error), PARCEL_ECANCELED, "rank 0");
    barrier();
}

SCENARIO(a_rank_without_teams_holds_up_no_flush)
{
    create_service("");
    start();
    if (rank == 0) {
        FAILS(parcel_team_of_job(port, &job, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "rank 1");
        OK(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error));
    }
    barrier();
}

/* ---- Losses ---- */

static void shrink(void)
{
    parcel_team *broken = job;
    FAILS(parcel_team_barrier(job, NULL, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    OK(parcel_team_shrink(broken, &job, PATIENCE_MS, &error));
    OK(parcel_team_free(broken));
    CHECK_EQUAL(parcel_team_size(job), ranks - 1);
}

SCENARIO(a_rank_may_die_before_the_first_team)
{
    skip_on_shm();
    create_service("peer_timeout=off");
    start();
    let_others_go_first(2);
    if (rank == 2)
        raise(SIGKILL);
    OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
    shrink();
    sum_ones(job, 8);
    close_after_a_loss();
}

static void lose_rank_zero(void)
{
    skip_on_shm();
    open_job("peer_timeout=off");
    let_others_go_first(0);
    if (rank == 0)
        raise(SIGKILL);
    shrink();
}

/* Without rank 0, no drain holds the others back. The root polls seldom, so that each of them has
 * finished, and has begun to close, before it hears of that. */
SCENARIO(survivors_may_leave_as_soon_as_they_have_finished)
{
    static unsigned char result[MIB];
    parcel_completion completion = count_success(&done);
    lose_rank_zero();
    pattern_fill(result, MIB, rank);
    OK(parcel_broadcast(job, result, MIB, 0, rank == 1 ? &completion : NULL, PATIENCE_MS, &error));
    for (int task = 0; rank == 1 && done == 0; task++) {
        CHECK(task < PATIENCE_MS / BRIEF_MS);
        compute_for(BRIEF_MS);
        CHECK(parcel_progress(port, 0) >= 0);
    }
    CHECK(pattern_holds(result, MIB, 1));
    close_after_a_loss();
}

/* Rank 2 has sent nothing but the answer to a chunk, and its goodbye goes a quicker way. */
SCENARIO(a_rank_that_leaves_is_heard_out)
{
    static unsigned char bytes[MIB];
    parcel_chunk chunk = parcel_chunk_of(bytes, MIB);
    skip_on_shm();
    create_service("peer_timeout=off");
    OK(parcel_on(port, 1, count_parcel, &done));
    start();
    let_others_go_first(0);
    if (rank == 0)
        raise(SIGKILL);
    await_count(&peers_lost, 1);
    if (rank == 1)
        post((parcel_message){2, 1, .flags = PARCEL_NOW, .chunks = &chunk, .chunk_count = 1,
                              .completion = count_success(&done)});
    for (int task = 0; rank == 1 && done == 0; task++) {
        CHECK(task < PATIENCE_MS / BRIEF_MS);
        compute_for(BRIEF_MS);
        CHECK(parcel_progress(port, 0) >= 0);
    }
    await_count(&done, 1);
    close_after_a_loss();
}

SCENARIO(nobody_waits_for_a_member_that_has_left)
{
    parcel_completion completion = {.release = free};
    lose_rank_zero();
    if (rank == 1) {
        OK(parcel_team_barrier(job, &completion, 0, &error));
        census_of(2);
        signal_outside("waiting");
        FAILS(parcel_team_wait(job, PATIENCE_MS, &error), PARCEL_EPEER, "peer 2 has left");
    }
    await_inside("waiting");
    close_after_a_loss();
}

/* The last rank dies. Those of even number have finished, and wait in their close for the others.
 */
static void shrink_beside_closing_ranks(bool have_teams)
{
    skip_on_shm();
    create_service("peer_timeout=off");
    start();
    if (have_teams)
        OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
    let_others_go_first(ranks - 1);
    if (rank == ranks - 1)
        raise(SIGKILL);
    await_count(&peers_lost, 1);
    if (rank % 2 == 1) {
        if (!have_teams)
            OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
        OK(parcel_team_shrink(job, &job, PATIENCE_MS, &error));
        CHECK_EQUAL(parcel_team_size(job), (ranks - 1) / 2);
        sum_ones(job, 8);
    }
    close_after_a_loss();
}

SCENARIO(a_shrink_leaves_out_ranks_that_are_closing)
{
    shrink_beside_closing_ranks(true);
}

SCENARIO(the_first_team_leaves_out_ranks_that_are_closing)
{
    shrink_beside_closing_ranks(false);
}

/* Rank 5 counts rank 2 among the survivors, and the members that it waits for do not. */
SCENARIO(a_shrink_outlasts_a_rank_that_leaves_meanwhile)
{
    parcel_team *survivors = NULL;
    skip_on_shm();
    open_job("peer_timeout=off");
    let_others_go_first(0);
    if (rank == 0)
        raise(SIGKILL);
    await_count(&peers_lost, 1);
    if (rank == 5) {
        FAILS(parcel_team_shrink(job, &survivors, 1, &error), PARCEL_ETIMEDOUT, NULL);
        signal_outside("counted");
    }
    await_inside("counted");
    if (rank != 2) {
        FAILS(parcel_wait_on(port, &(parcel_peer){2}, 1, NULL, NULL, PATIENCE_MS, &error),
              PARCEL_EPEER, "has left");
        OK(parcel_team_shrink(job, &survivors, PATIENCE_MS, &error));
        CHECK_EQUAL(parcel_team_size(survivors), 4);
        sum_ones(survivors, 8);
    }
    close_after_a_loss();
}
