/* Ranks that are killed, stopped or busy. These jobs run with --keep-going, and each survivor says
 * so. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static void close_and_survive(const char *words)
{
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, words);
    port = NULL;
    printf("survived\n");
}

/* Returns when the process has ended, which for a large one is a while after the signal. */
static uint64_t kill_and_await(pid_t pid)
{
    struct pollfd process = {(int)syscall(SYS_pidfd_open, pid, 0), POLLIN, 0};
    CHECK(process.fd >= 0 && kill(pid, SIGKILL) == 0 && poll(&process, 1, PATIENCE_MS) == 1);
    close(process.fd);
    return clock_now();
}

enum moment { BEFORE_CONTACT, WHEN_IDLE, UNDER_LOAD };

/* With the time-out off, only the closing of its sockets can show that rank 1 has died. */
static void kill_rank_one(enum moment moment)
{
    size_t large = is_slow_machine() ? 256 * KIB : 4 * MIB;
    struct load doomed = {.to = 1, .request_sizes = {64, large}, .reply_sizes = {large, 64}};
    struct load healthy = {.to = 2, .request_sizes = {64, large}, .reply_sizes = {64, 64}};
    skip_on_shm();
    publish_pid();
    create_service("peer_timeout=off");
    start();
    signal_outside(rank == 1 ? "victim started" : "started");
    if (rank != 0) {
        FAILS(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error), PARCEL_ESTOPPED, NULL);
        close_and_survive("peer 1 is lost");
        return;
    }
    await_outside("victim started");
    load_start(&healthy, 64);
    if (moment == WHEN_IDLE)
        census_of(1);
    if (moment == UNDER_LOAD) {
        load_start(&doomed, 64);
        await_count(&doomed.succeeded, 10 + test_seed() % 20);
    }
    uint64_t killed_at = kill_and_await(pid_of_rank(1));
    if (moment != UNDER_LOAD)
        load_start(&doomed, 64);
    await_count(&peers_lost, 1);
    CHECK_AT_MOST(clock_now() - killed_at, (is_slow_machine() ? 20 : 1) * SECOND);
    load_stop(&doomed);
    CHECK(doomed.first_failure.code == PARCEL_EPEER &&
          strstr(doomed.first_failure.text, "peer 1 is lost"));
    FAILS(parcel_send(port, 1, QUIT, NULL, 0), PARCEL_EPEER, NULL);
    FAILS(parcel_peer_state(port, 1, &error), PARCEL_EPEER, "peer 1 is lost");
    await_count(&healthy.succeeded, healthy.succeeded + 70);
    load_stop(&healthy);
    CHECK(healthy.first_failure.code == 0 && peers_lost == 1 && last_loss.peer == 1);
    OK(parcel_send(port, 2, QUIT, NULL, 0));
    close_and_survive("peer 1 is lost");
}

SCENARIO(rank_killed_before_first_contact)
{
    kill_rank_one(BEFORE_CONTACT);
}

SCENARIO(rank_killed_when_idle)
{
    kill_rank_one(WHEN_IDLE);
}

SCENARIO(rank_killed_under_load)
{
    kill_rank_one(UNDER_LOAD);
}

/* The seed picks the rank, and whether the others wait for it in a barrier before they close. */
SCENARIO(rank_killed_during_close)
{
    char words[32];
    parcel_peer victim = 1 + test_seed() % (ranks - 1);
    skip_on_shm();
    create_service("");
    start();
    barrier();
    let_others_go_first(victim);
    if (rank == victim) {
        compute_for(test_seed() % 50);
        raise(SIGKILL);
    }
    snprintf(words, sizeof words, "peer %d is lost", (int)victim);
    if (test_seed() % 2)
        FAILS(parcel_barrier(port, PATIENCE_MS, &error), PARCEL_EPEER, words);
    close_and_survive(words);
}

SCENARIO(load_and_computing_evict_nobody)
{
    size_t size = quick_or_thorough(is_slow_machine() ? MIB : 16 * MIB, 64 * MIB);
    struct load load = {
        .to = (rank + 1) % ranks, .request_sizes = {size, size}, .reply_sizes = {8, 8}};
    uint64_t pause_ms = timeout_ms() * quick_or_thorough(3, 6) / 2;
    create_service("stall_timeout=1s");
    start();
    load_start(&load, 2);
    await_count(&load.succeeded, 1);
    if (rank == 1)
        compute_for(pause_ms);
    FAILS(parcel_wait(port, NULL, NULL, (int)quick_or_thorough(rank == 1 ? 0 : pause_ms, 24000),
                      &error),
          PARCEL_ETIMEDOUT, NULL);
    load_stop(&load);
    drain();
    CHECK(peers_lost == 0 && load.first_failure.code == 0);
}

/* Returns the status of a barrier that spans the stop. */
static int stop_rank_one(const char *settings, uint64_t most_ms)
{
    skip_on_shm();
    publish_pid();
    create_service(settings);
    start();
    barrier();
    if (rank == 1) {
        signal_outside("past the barrier");
        return parcel_barrier(port, PATIENCE_MS, &error);
    }
    await_inside("past the barrier");
    CHECK(kill(pid_of_rank(1), SIGSTOP) == 0);
    uint64_t end = clock_now() + most_ms * MILLISECOND;
    while (peers_lost == 0 && clock_now() < end)
        OK(parcel_progress(port, 10));
    CHECK(kill(pid_of_rank(1), SIGCONT) == 0);
    return parcel_barrier(port, PATIENCE_MS, &error);
}

SCENARIO(stopped_rank_is_lost_and_told_so)
{
    FAILS(stop_rank_one("", quick_or_thorough((uint64_t)PATIENCE_MS, timeout_ms() + 1000)),
          PARCEL_EPEER, "it has been silent for");
    close_and_survive(rank == 0 ? "peer 1 is lost: it has been silent"
                                : "it has declared this port lost");
}

SCENARIO(detector_can_be_switched_off)
{
    OK(stop_rank_one("peer_timeout=0", timeout_ms() * quick_or_thorough(3, 6) / 2));
}
