/* Decides when the fault strikes and when the mix ends. The rank after the victim directs. */
#include "parts.h"

#include <inttypes.h>
#include <signal.h>
#include <time.h>

enum { LONGEST_PAUSE_MS = 60 };

static void on_event(const parcel_event *event, void *arg)
{
    (void)arg;
    REQUIRE(event->kind != PARCEL_EVENT_NO_ACTION && event->kind != PARCEL_EVENT_FETCH_FAILED,
            "an event said: %s", event->error->text);
    if (event->kind != PARCEL_EVENT_PEER_LOST)
        return;
    /* A close that fails for want of the victim loses that rank too. */
    if (fault >= KILL && board->of[event->peer].milestone == CHECKED)
        return;
    REQUIRE(is_cut_off(event->peer), "rank %" PRIu64 " was lost for no reason: %s", event->peer,
            event->error->text);
    bool knew = atomic_exchange(&board->of[me].knows_of_loss, true);
    REQUIRE(!knew || is_doomed(me), "the loss was announced twice");
}

void faults_prepare(void)
{
    parcel_error error;
    must("parcel_watch", parcel_watch(port, on_event, NULL), NULL);
    if (fault == STOP)
        must("parcel_set",
             parcel_set(port, "peer_timeout", is_slow_machine() ? "6s" : "2s", &error), &error);
}

/* ---- Rounds ---- */

static const char *missing_kind(void)
{
    for (enum kind kind = 0; kind < KINDS; kind++)
        if (atomic_load_explicit(&board->tallies[kind], memory_order_relaxed) == 0)
            return kind_name(kind);
    return NULL;
}

static void await_steps(uint64_t steps)
{
    for (parcel_peer rank = 0; rank < ranks; rank++)
        for (unsigned worker = 0; worker < WORKERS; worker++)
            board->of[rank].steps[worker] = 0;
    for (parcel_peer rank = 0; rank < ranks; rank++)
        for (unsigned worker = 0; worker < WORKERS; worker++)
            AWAIT(board->of[rank].steps[worker] >= steps || is_cut_off(rank), "a worker's steps");
}

/* Returns once every worker has taken `steps` more, and everything has happened again. */
static void play_round(uint64_t steps)
{
    for (enum kind kind = 0; kind < KINDS; kind++)
        board->tallies[kind] = 0;
    await_steps(steps);
    const char *missing;
    AWAIT((missing = missing_kind()) == NULL, missing);
}

/* ---- Faults ---- */

static void signal_victim(int number)
{
    REQUIRE(kill(board->of[victim].pid, number) == 0, "the victim has gone by itself");
}

/* It stays out of the library, where on shm it could wait for a lock that the victim holds. */
static void pause_victim(uint64_t milliseconds)
{
    signal_victim(SIGSTOP);
    nanosleep(&(struct timespec){.tv_nsec = (long)milliseconds * 1000000}, NULL);
    signal_victim(SIGCONT);
}

/* Each rank's own part, once the fault has struck. */
static void react(void)
{
    parcel_error error;
    if (fault == EVICT && me != victim)
        succeeded("an eviction", victim, 0, parcel_evict(port, victim, "as planned", &error),
                  &error);
    if (fault == ABORT && me == victim) {
        parcel_abort(port, "as planned");
        board->of[me].knows_of_loss = true;
    }
}

static void lose_victim(void)
{
    board->stage = STRUCK;
    if (fault == KILL || fault == STOP)
        signal_victim(fault == KILL ? SIGKILL : SIGSTOP);
    react();
    for (parcel_peer rank = 0; rank < ranks; rank++)
        AWAIT(rank == victim || board->of[rank].knows_of_loss, "the news of the loss");
    if (fault == STOP) /* it goes on with whatever it was doing, which must now harm nobody */
        signal_victim(SIGCONT);
    board->stage = RECOVERING;
}

static void direct(void)
{
    uint64_t own_dice = pattern_mix(test_seed(), fault); /* handlers roll the thread's */
    uint64_t steps = quick_or_thorough(300, 10000) / (is_slow_machine() ? 3 : 1);
    play_round(steps);
    for (uint64_t left = fault == PAUSE ? quick_or_thorough(8, 300) : 0; left > 0; left--) {
        pause_victim(pattern_below(&own_dice, LONGEST_PAUSE_MS));
        await_steps(pattern_below(&own_dice, 30));
    }
    if (fault >= KILL) {
        await_steps(pattern_below(&own_dice, steps / 2));
        lose_victim();
    }
    play_round(steps);
    board->stage = OVER;
}

/* The others need no deadline: they lose a director that has given up. */
void faults_play(void)
{
    if (me == (victim + 1) % ranks) {
        direct();
        return;
    }
    while (board->stage == CALM)
        serve();
    react();
    /* The victim stays until all have lost it, so that its exit is not what tells them. */
    while (is_running() || board->stage == STRUCK)
        serve();
}
