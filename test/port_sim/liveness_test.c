/* Jobs whose ranks are killed, stopped, aborted and given up, and what the others then believe. */
#include "world.h"

#include "base/files.h"
#include "job/liveness/state.h"
#include "support/setting.h"
#include "support/watched_rank.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdio.h>

enum { MOST_RANKS = 1024, DIRECTOR = MOST_RANKS };

#define PEER_TIMEOUT (2 * SECOND)

static struct watched_rank ranks[MOST_RANKS];
static bool is_gone[MOST_RANKS];
static unsigned count;

static void open_job(uint64_t seed, unsigned size, uint64_t timeout, bool is_lazy)
{
    world_open(seed, 0);
    count = size ? size : 2 + (unsigned)below(below(3) ? 8 : 48);
    for (unsigned rank = 0; rank < count; rank++) {
        union net_address address = watched_rank_address(rank);
        process_enter(rank);
        is_gone[rank] = false;
        REQUIRE(watched_rank_open(&ranks[rank], rank, count, is_lazy) &&
                    liveness_listen(ranks[rank].liveness, &address, false, NULL) == 0,
                "a rank could not open");
        ranks[rank].context.options.peer_timeout = timeout;
    }
    for (unsigned rank = 0; rank < count; rank++) {
        process_enter(rank);
        REQUIRE(liveness_dial_neighbours(ranks[rank].liveness, NULL) == 0 &&
                    liveness_start(ranks[rank].liveness, NULL) == 0,
                "a rank could not start");
    }
    process_enter(DIRECTOR);
}

static void close_job(void)
{
    for (unsigned rank = 0; rank < count; rank++) {
        process_stop_until(rank, 0);
        if (ranks[rank].liveness)
            watched_rank_close(&ranks[rank]);
    }
}

static bool has_lost(unsigned rank, unsigned other)
{
    return peers_check(ranks[rank].context.peers, other, NULL) < 0;
}

static void expect_all_to_know_the_truth(const char *when)
{
    for (unsigned rank = 0; rank < count; rank++)
        for (unsigned other = 0; other < count && !is_gone[rank]; other++)
            REQUIRE(has_lost(rank, other) == is_gone[other], "%s, rank %u of %u %s rank %u", when,
                    rank, count, is_gone[other] ? "still trusts" : "has lost", other);
}

static void with_peer(unsigned rank, unsigned other, void (*act)(struct peer *peer))
{
    struct peer *peer = peers_hold_slot(ranks[rank].context.peers, other);
    act(peer);
    peer_drop(peer);
}

static void make_contacts(void)
{
    for (unsigned i = 0; i < count; i++)
        with_peer((unsigned)below(count), (unsigned)below(count),
                  below(2) ? peer_contact : peer_doubt);
    world_sleep(below(300 * MILLISECOND));
}

static void kill_some(void)
{
    for (uint64_t victims = 1 + below(below(2) ? 1 : count - 1); victims > 0; victims--) {
        unsigned victim = (unsigned)below(count);
        if (below(4) == 0 && !is_gone[victim])
            peers_abort(ranks[victim].context.peers, "the simulator says so");
        else
            network_kill(victim);
        is_gone[victim] = true;
    }
    world_sleep(SECOND);
    expect_all_to_know_the_truth("a second after some deaths");
}

static void stop_one(void)
{
    unsigned victim = (unsigned)below(count);
    process_stop_until(victim, world.now + PEER_TIMEOUT / 2);
    world_sleep(PEER_TIMEOUT + SECOND / 2);
    expect_all_to_know_the_truth("after a short stop");
    process_stop_until(victim, NEVER);
    is_gone[victim] = true;
    world_sleep(PEER_TIMEOUT + SECOND / 2);
    expect_all_to_know_the_truth("after a long stop");
    process_stop_until(victim, 0);
    world_sleep(SECOND);
    expect_all_to_know_the_truth("when a stopped rank has gone on");
    for (unsigned other = 0; other < count; other++)
        REQUIRE(other == victim || has_lost(victim, other),
                "a rank that was lost still trusts rank %u", other);
}

/* As when a host or a container is frozen. The survivors go on making contacts, or close. */
static void stop_a_run(void)
{
    unsigned first = (unsigned)below(count);
    for (uint64_t left = 1 + below(count - 1); left > 0; left--) {
        process_stop_until((first + (unsigned)left) % count, NEVER);
        is_gone[(first + left) % count] = true;
    }
    make_contacts();
    for (unsigned rank = 0, closes = (unsigned)below(2); rank < count && closes; rank++)
        liveness_begin_closing(ranks[rank].liveness);
    world_sleep(2 * PEER_TIMEOUT + log2_ceil(count) * SECOND / 2);
    expect_all_to_know_the_truth("after a run of ranks has stopped");
}

static void evict(struct peer *peer)
{
    peer_fail(peer, "the simulator says so");
}

static void evict_one(void)
{
    unsigned judge = (unsigned)below(count);
    unsigned victim = (judge + 1 + (unsigned)below(count - 1)) % count;
    with_peer(judge, victim, evict);
    world_sleep(2 * SECOND);
    for (unsigned rank = 0; rank < count; rank++)
        for (unsigned other = 0; other < count; other++)
            REQUIRE(has_lost(rank, other) ==
                        (rank + other == judge + victim && (rank == judge || rank == victim)),
                    "after %u evicted %u, rank %u is wrong about rank %u", judge, victim, rank,
                    other);
}

/* All but one of the others have stopped watching it. */
static void evict_and_kill(void)
{
    unsigned victim = (unsigned)below(count);
    unsigned last = (victim + 1 + (unsigned)below(count - 1)) % count;
    process_stop_until(victim, NEVER);
    for (unsigned rank = 0; rank < count; rank++)
        if (rank != victim && rank != last)
            with_peer(rank, victim, evict);
    world_sleep(below(SECOND));
    network_kill(victim);
    is_gone[victim] = true;
    world_sleep(SECOND);
    expect_all_to_know_the_truth("after the death of an evicted rank");
}

/* The news of the first death is told to ranks that never pass it on. */
static void kill_in_turn(void)
{
    unsigned first = (unsigned)below(count);
    for (unsigned rank = 0; rank < count; rank++)
        if ((is_gone[rank] = rank == first || below(2)))
            process_stop_until(rank, NEVER);
    network_kill(first);
    world_sleep(SECOND / 4);
    for (unsigned rank = 0; rank < count; rank++)
        if (is_gone[rank])
            network_kill(rank);
    world_sleep(SECOND);
    expect_all_to_know_the_truth("after deaths that cut the news off");
}

static void leave_after_a_loss(void)
{
    unsigned leaver = (unsigned)below(count);
    unsigned victim = (leaver + 1 + (unsigned)below(count - 1)) % count;
    network_kill(victim);
    world_sleep(SECOND);
    process_enter(leaver);
    ranks[leaver].setup.is_leaving_early = true;
    watched_rank_close(&ranks[leaver]);
    process_enter(DIRECTOR);
    ranks[leaver].liveness = NULL;
    is_gone[victim] = is_gone[leaver] = true;
    world_sleep(SECOND);
    expect_all_to_know_the_truth("after a rank has left a broken job");
}

/* The asker has more questions than it may ask at once, so some wait until their ranks have gone.
 */
Test(liveness, a_rank_that_has_closed_is_not_taken_for_dead_by_a_late_question)
{
    files_make_room(4096);
    open_job(test_seed(), 48, PEER_TIMEOUT, false);
    world_sleep(SECOND / 4);
    for (unsigned other = 1; other < count; other++)
        with_peer(0, other, peer_doubt);
    for (unsigned rank = 0; rank < count; rank++)
        liveness_begin_closing(ranks[rank].liveness);
    for (unsigned rank = 1; rank < count; rank++) {
        process_enter(rank);
        watched_rank_close(&ranks[rank]);
        ranks[rank].liveness = NULL;
    }
    process_enter(DIRECTOR);
    world_sleep(SECOND);
    cr_assert_eq(peers_first_lost_rank(ranks[0].context.peers), PARCEL_NO_PEER);
    close_job();
}

static void expect_address(struct peer *peer)
{
    REQUIRE(peer_has_address(peer) && peer_lives(peer), "rank %d was not found", (int)peer->id);
}

Test(liveness, addresses_are_found_round_a_stopped_or_dead_rank)
{
    files_make_room(4096);
    for (uint64_t i = 0; i < setting("TEST_SCHEDULES", quick_or_thorough(6, 500)); i++) {
        open_job(test_seed() + i, 20 + 5 * (unsigned)(i % 12), 0, true);
        unsigned victim = (unsigned)below(count);
        unsigned asker = (victim + 1 + (unsigned)below(3)) % count;
        world_sleep(SECOND / 4);
        if (below(2))
            network_kill(victim);
        process_stop_until(victim, NEVER);
        for (int turn = 0; turn < 2; turn++, world_sleep(8 * SECOND))
            for (unsigned other = 0; other < count; other++)
                if (other != victim)
                    with_peer(asker, other, turn == 0 ? peer_contact : expect_address);
        close_job();
    }
}

Test(liveness, every_survivor_learns_the_truth_in_time)
{
    static void (*const troubles[])(void) = {kill_some,          kill_some,      stop_one,
                                             evict_one,          evict_and_kill, kill_in_turn,
                                             leave_after_a_loss, stop_a_run};
    files_make_room(4096);
    for (uint64_t i = 0; i < setting("TEST_SCHEDULES", quick_or_thorough(64, 3000)); i++) {
        open_job(test_seed() + i, 0, PEER_TIMEOUT, false);
        make_contacts();
        troubles[below(count_of(troubles))]();
        close_job();
    }
}

Test(liveness, a_large_job_holds_few_sockets_and_sends_few_pings)
{
    unsigned size = (unsigned)min_u64(setting("TEST_PORTS", 100), MOST_RANKS);
    unsigned most_neighbours = 2 * ((log2_ceil(size) + 1) / 2);
    files_make_room(24 * (size_t)size);
    open_job(test_seed(), size, 30 * SECOND, true);
    for (unsigned other = 0; other < size; other++) {
        with_peer(0, other, peer_contact);
        with_peer(other, 0, peer_contact);
    }
    world_sleep(SECOND / 4);
    uint64_t frames = ranks[0].liveness->frames_sent;
    world_sleep(4 * SECOND);
    frames = ranks[0].liveness->frames_sent - frames;
    unsigned sockets = network_sockets_of(0);
    printf("%u ranks: %u liveness sockets in each, and %" PRIu64 " frames in 4 s\n", size, sockets,
           frames);
    cr_assert(sockets <= 1 + most_neighbours && frames <= 4 * most_neighbours);
    network_kill(size / 2);
    is_gone[size / 2] = true;
    world_sleep(SECOND);
    expect_all_to_know_the_truth("a second after a death");
    close_job();
}
