/* A rank of the random mix: starts its threads, and checks what is left when they have finished.
 *
 *     TEST_DIRECTORY=$(mktemp -d) parcel-run -n 4 --keep-going mix kill
 *
 * The seed fixes the victim and the choices, but not how the threads interleave. */
#include "loans.h"
#include "parts.h"

#include <inttypes.h>
#include <pthread.h>

enum { THREADS = WORKERS + TEAMS + 1, MOST_OPEN_LOANS = 256 };

parcel_port *port;
parcel_peer me, victim;
size_t ranks;
enum fault fault;

static parcel_team *teams[TEAMS];
static atomic_int threads_finished;

/* ---- The threads ---- */

static void step_serve(unsigned worker, parcel_peer to)
{
    (void)worker;
    (void)to;
    serve_kept();
    uint32_t channel = (uint32_t)below(CHANNELS);
    int status = one_in(2) ? parcel_progress(port, 0) : parcel_progress_channel(port, channel, 0);
    succeeded("progress", me, 0, status, NULL);
}

static void take_step(unsigned worker)
{
    static const struct {
        uint64_t percent;
        void (*take)(unsigned worker, parcel_peer to);
    } steps[] = {{52, step_send},   {20, step_call},           {15, step_serve}, {6, step_transfer},
                 {3, step_atomics}, {3, step_race_revocation}, {1, step_flush}};
    size_t i = 0;
    for (uint64_t roll = below(100); roll >= steps[i].percent; i++)
        roll -= steps[i].percent;
    steps[i].take(worker, below(ranks));
}

static void work(unsigned worker, uint64_t seed)
{
    for (uint64_t step = 0; is_running(); step++) {
        dice_seed(pattern_mix(seed, step)); /* since callbacks roll them at no fixed times */
        take_step(worker);
        atomic_fetch_add_explicit(&board->of[me].steps[worker], 1, memory_order_relaxed);
        AWAIT(loans_open() < MOST_OPEN_LOANS || !is_running(), "operations to end");
    }
}

static void *run_thread(void *arg)
{
    unsigned number = *(const unsigned *)arg;
    uint64_t common_seed = pattern_mix(test_seed(), fault * THREADS + number);
    uint64_t own_seed = pattern_mix(common_seed, me);
    dice_seed(own_seed);
    if (number < WORKERS)
        work(number, own_seed);
    else if (number < WORKERS + TEAMS)
        run_collectives(teams[number - WORKERS], common_seed);
    else
        offer_and_revoke();
    threads_finished++;
    return NULL;
}

static void run_mix(void)
{
    pthread_t threads[THREADS];
    unsigned numbers[THREADS];
    for (unsigned i = 0; i < THREADS; i++) {
        numbers[i] = i;
        REQUIRE(pthread_create(&threads[i], NULL, run_thread, &numbers[i]) == 0, "no more threads");
    }
    faults_play();
    AWAIT(threads_finished == THREADS, "the threads to finish");
    for (unsigned i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    stop_keeping();
}

/* ---- The start ---- */

static enum fault fault_named(const char *name)
{
    static const char *const names[FAULTS] = {"none", "pause", "kill", "stop", "evict", "abort"};
    for (enum fault each = NO_FAULT; each < FAULTS; each++)
        if (strcmp(name, names[each]) == 0)
            return each;
    fail("name a fault: none, pause, kill, stop, evict or abort");
}

static void make_teams(void)
{
    parcel_peer reversed[MOST_RANKS];
    parcel_error error;
    for (size_t i = 0; i < ranks; i++)
        reversed[i] = ranks - 1 - i;
    must("the job's team", parcel_team_of_job(port, &teams[0], PATIENCE_MS, &error), &error);
    must("a team", parcel_team_create(teams[0], reversed, ranks, 1, &teams[1], &error), &error);
}

static void start(void)
{
    parcel_error error;
    port = parcel_create();
    REQUIRE(port, "out of memory");
    must("the join", parcel_join(port, PATIENCE_MS, &error), &error);
    me = parcel_rank(port);
    ranks = parcel_ranks(port);
    REQUIRE(ranks >= 3 && ranks <= MOST_RANKS, "the job must have 3 to %d ranks", MOST_RANKS);
    victim = pattern_mix(test_seed(), fault) % ranks;
    dice_seed(pattern_mix(test_seed(), me));

    board_open();
    faults_prepare();
    receiving_prepare();
    windows_prepare();
    revoking_prepare();
    must("the start", parcel_start(port, PATIENCE_MS, &error), &error);
    make_teams();
    windows_expose();
    meet(READY);
}

/* ---- The end ---- */

static bool has_every_parcel(void)
{
    for (parcel_peer from = 0; from < ranks; from++)
        for (unsigned worker = 0; worker < WORKERS && !is_doomed(from); worker++) {
            const struct account *account = &board->of[from].accounts[worker][me];
            if (account->handled != account->accepted || account->spotted < account->confirmed)
                return false;
        }
    return true;
}

static uint64_t counter(const char *name)
{
    uint64_t value;
    must(name, parcel_counter(port, name, &value), NULL);
    return value;
}

/* After a loss the job cannot be drained, so the survivors wait for the same things themselves. */
static void settle(void)
{
    parcel_error error;
    meet(QUIET);
    if (fault < KILL) {
        must("the drain", parcel_drain(port, PATIENCE_MS, &error), &error);
        REQUIRE(has_every_parcel(), "the drain returned before every parcel was handled");
        REQUIRE(loans_open() == 0, "the drain returned before every operation had ended");
    }
    AWAIT(has_every_parcel(), "a parcel that was accepted");
    meet(SERVED);
    AWAIT(loans_open() == 0, "the last outcomes and releases");
    meet(SETTLED);
    AWAIT(has_every_parcel(), "a parcel that was said to have reached its handler");
    AWAIT(counter("backlog_bytes") == 0, "an empty send budget");
    AWAIT(counter("held_bytes") == 0, "an empty receive budget");
    windows_check();
    meet(CHECKED);
}

static void finish(void)
{
    parcel_error error;
    int status = parcel_close(port, PATIENCE_MS, &error);
    port = NULL;
    bool has_closed = succeeded("the close", victim, 0, status, &error);
    REQUIRE(has_closed == (fault < KILL), "the close succeeded without the victim");
    loans_audit();
}

int main(int argc, char **argv)
{
    fault = fault_named(argc == 2 ? argv[1] : "");
    start();
    run_mix();
    if (!is_doomed(me))
        settle();
    finish();
    printf("rank %" PRIu64 " passed\n", me);
    return 0;
}
