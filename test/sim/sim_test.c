/* Runs the simulator: random schedules, a very large job, and the cost of the small path. */
#include "sim.h"

#include "core/core.h"

#include "base/clock.h"
#include "support/setting.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/resource.h>

static void name_the_seed(int number)
{
    // NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): the process is dying anyway
    fail_with_replay(world.seed, "the core died of signal %d", number);
}

/* A sanitizer that finds a fault aborts too, given abort_on_error. */
Test(simulation, every_schedule_keeps_the_contract)
{
    uint64_t schedules =
        setting("TEST_SCHEDULES", quick_or_thorough(is_slow_machine() ? 1000 : 4000, 100000));
    signal(SIGABRT, name_the_seed);
    if (!is_slow_machine())
        signal(SIGSEGV, name_the_seed);
    for (uint64_t i = 0; i < schedules; i++)
        traffic_run(test_seed() + i);

    const uint64_t *of = world.totals.of;
    printf("%" PRIu64 " schedules: %" PRIu64 " parcels, %" PRIu64 " retries, %" PRIu64
           " failed allocations, %" PRIu64 " lost peers, %" PRIu64 " rejoins\n",
           schedules, of[PARCELS_HANDLED], of[RETRIES], world.allocations_failed, of[PEERS_LOST],
           world.rejoins);
    static const enum counter must_occur[] = {
        PARCELS_NO_ACTION,       PACKETS_INJECTED, PACKETS_SENT,
        PACKETS_GATHERED,        PACKETS_DROPPED,  READS,
        STALLS_BACKLOG,          STALLS_CREDIT,    STALLS_LINK,
        STALLS_MEMORY,           RETRIES,          POOL_MISSES,
        REGISTRATIONS_ON_DEMAND, PEERS_LOST,       LATE_REPLIES};
    for (size_t i = 0; i < count_of(must_occur) && schedules >= 1000; i++)
        cr_expect_gt(of[must_occur[i]], 0, "no schedule had any %s",
                     counter_names[must_occur[i]].name);
    static const int endings[] = {0,
                                  PARCEL_EREMOTE,
                                  PARCEL_ENOREPLY,
                                  PARCEL_ENOACTION,
                                  PARCEL_ETIMEDOUT,
                                  PARCEL_ECANCELED,
                                  PARCEL_EPEER,
                                  PARCEL_ECLOSED};
    for (size_t i = 0; i < count_of(endings) && schedules >= 1000; i++)
        cr_expect_gt(world.call_outcomes[-endings[i]], 0, "no call ended with %d", endings[i]);
    cr_assert(schedules < 1000 || (world.withdrawals > 0 && world.evictions > 0 &&
                                   world.range_fetches > 0 && world.windows_returned > 0));
    cr_assert(schedules < 1000 || (world.rejoins > 0 && world.done_at_once > 0));
    cr_assert(schedules < 1000 ||
              (world.acks_before_completions > 0 && world.allocations_failed > 0));
}

/* ---- Calm weather, in lockstep ---- */

static uint64_t handled;

static void count_parcel(parcel *p, void *arg)
{
    (void)p, (void)arg;
    handled++;
}

static void configure_plainly(struct sim_port *port)
{
    actions_set(&port->context, 0, count_parcel, NULL, false);
}

static void open_calm_world(size_t port_count)
{
    world.weather = (struct weather){.is_lockstep = true,
                                     .receive_buffers = 64,
                                     .traits = {.inject_size = 256,
                                                .packet_size = 4096,
                                                .batch_size = 4096,
                                                .packet_cost = 4096,
                                                .gather_size = KIB,
                                                .read_size = MIB,
                                                .read_window = 8 * MIB,
                                                .read_ahead = MIB}};
    world_open(0, port_count, configure_plainly);
}

static bool pass_barrier(struct sim_port *port)
{
    return collective_is_over(&port->context, COLLECTIVE_BARRIER);
}

static bool drain_and_close(struct sim_port *port)
{
    if (!collective_is_over(&port->context, COLLECTIVE_CLOSE) ||
        collective_say_goodbye(&port->context) != GOODBYE_OVER)
        return false;
    REQUIRE(collective_end(&port->context, COLLECTIVE_CLOSE, NULL) == 0, "the drain failed");
    world_close_port(port);
    return true;
}

/* A round lets every port act once, and what it sends arrives in the next. */
static uint64_t rounds_for(enum collective_kind kind, bool (*is_through)(struct sim_port *port))
{
    uint64_t rounds = 0;
    for (size_t rank = 0; rank < world.port_count; rank++)
        collective_begin(&world.ports[rank].context, kind, NULL);
    for (size_t waiting = 1; waiting > 0; rounds++, world.now++) {
        REQUIRE(rounds < 1000, "the collective does not end");
        waiting = 0;
        for (struct sim_port *port = world.ports; port < world.ports + world.port_count; port++)
            if (port->is_open) {
                port_pass_all(port);
                waiting += !is_through(port);
            }
    }
    return rounds;
}

Test(simulation, a_large_job_takes_few_rounds_and_little_memory)
{
    size_t ports = setting("TEST_PORTS", quick_or_thorough(400, 4096));
    REQUIRE(ports > 1, "TEST_PORTS must be at least 2");
    uint64_t start = clock_now();
    int64_t bytes_before = allocations.bytes;
    open_calm_world(ports);
    for (size_t rank = 0; rank < ports; rank++) {
        cr_assert_eq(sim_send_body(&world.ports[rank].context, (rank + 1) % ports, "right", 5), 0);
        cr_assert_eq(
            sim_send_body(&world.ports[rank].context, (rank + ports - 1) % ports, "left", 4), 0);
    }
    uint64_t barrier_rounds = rounds_for(COLLECTIVE_BARRIER, pass_barrier);
    /* All of a port's heap is charged to its peers here, so this overstates their cost. */
    uint64_t bytes_per_peer = (uint64_t)(allocations.bytes - bytes_before) / ports / ports;
    uint64_t close_rounds = rounds_for(COLLECTIVE_CLOSE, drain_and_close);
    world_close();

    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("%zu ports: barrier %" PRIu64 " rounds, close %" PRIu64 " rounds, %" PRIu64
           " B per peer, %.2f s, peak %ld MiB\n",
           ports, barrier_rounds, close_rounds, bytes_per_peer, (double)(clock_now() - start) / 1e9,
           usage.ru_maxrss / 1024);
    cr_assert_eq(handled, 2 * ports);
    cr_assert_leq(barrier_rounds, 2 * log2_ceil(ports));
    cr_assert_leq(close_rounds, 4 * log2_ceil(ports));
    cr_assert_lt(bytes_per_peer, 512);
}

static void exchange_small_parcels(int rounds)
{
    for (int round = 0; round < rounds; round++, world.now++)
        for (size_t rank = 0; rank < 2; rank++) {
            for (int i = 0; i < round % 50; i++)
                REQUIRE(
                    sim_send_body(&world.ports[rank].context, 1 - rank, &world, 8 + (size_t)i) == 0,
                    "a send was refused");
            port_pass_all(&world.ports[rank]);
        }
}

Test(simulation, small_parcels_need_no_allocation_or_registration)
{
    struct counters before;
    struct counters after;
    open_calm_world(2);
    exchange_small_parcels(300); /* until a window has grown, which takes a control message */
    context_read_counters(&world.ports[0].context, &before);
    uint64_t calls = allocations.calls;
    exchange_small_parcels(1000);
    context_read_counters(&world.ports[0].context, &after);
    cr_assert_gt(handled, 50000);
    cr_assert_eq(allocations.calls, calls);
    cr_assert(after.of[REGISTRATIONS] == before.of[REGISTRATIONS] &&
              after.of[POOL_BYTES] == before.of[POOL_BYTES]);
    rounds_for(COLLECTIVE_CLOSE, drain_and_close);
    world_close();
}

static uint64_t packets_from(size_t rank)
{
    struct counters counters;
    context_read_counters(&world.ports[rank].context, &counters);
    return counters.of[PACKETS_INJECTED] + counters.of[PACKETS_SENT] +
           counters.of[PACKETS_GATHERED];
}

static void take_turns(int rounds)
{
    for (int round = 0; round < 2 * rounds; round++, world.now++)
        port_pass_all(&world.ports[round % 2]);
}

/* It is just too long for a batch of 1 KiB, so that the first of 2 KiB is nearly empty. */
Test(simulation, a_burst_that_is_repeated_comes_to_need_one_batch)
{
    enum { BURST = 66, ROUNDS_TO_LEARN = 4, ROUNDS = 10 };
    uint64_t before = 0;
    open_calm_world(2);
    for (int round = 0; round < ROUNDS_TO_LEARN + ROUNDS; round++) {
        before = round == ROUNDS_TO_LEARN ? packets_from(0) : before;
        for (int i = 0; i < BURST; i++)
            cr_assert_eq(sim_send_body(&world.ports[0].context, 1, &world, 8), 0);
        take_turns(3);
    }
    cr_assert_eq(packets_from(0) - before, 2 * ROUNDS); /* the first parcel leaves by itself */
    rounds_for(COLLECTIVE_CLOSE, drain_and_close);
    world_close();
}

static void count_outcome(const parcel_error *error, void *count)
{
    cr_assert_null(error);
    ++*(unsigned *)count;
}

static bool is_push_due;

static bool set_push_timer(struct host *host, unsigned lane, uint64_t delay)
{
    (void)host, (void)lane;
    is_push_due = delay > 0;
    return true;
}

/* By then their receiver has gone away, and only its pusher is left. */
Test(simulation, acks_of_a_burst_wait_for_its_senders_next_pass)
{
    enum { BURST = 24 };
    static char bytes[3000];
    unsigned completed = 0;
    parcel_message message = {1, .body = bytes, .body_size = sizeof bytes,
                              .completion = {.done = count_outcome, .arg = &completed}};
    open_calm_world(2);
    world.weather.sends_by_copying = true;
    world.ports[1].host.push_after = set_push_timer;
    for (int i = 0; i < BURST; i++, world.now++) {
        cr_assert_eq(send_message(&world.ports[0].context, &message, NULL), 0);
        port_pass_all(&world.ports[1]);
    }
    port_pass_all(&world.ports[1]);
    cr_assert_eq(handled, BURST);
    cr_assert_lt(packets_from(1), BURST / 4);
    for (int round = 0; round < 4; round++, world.now++) {
        struct lane *away = world.ports[1].context.lanes;
        port_pass_all(&world.ports[0]);
        lane_lock(away);
        if (is_push_due)
            pass_push_alone(away);
        lane_unlock(away);
    }
    cr_assert_eq(completed, BURST);
    rounds_for(COLLECTIVE_CLOSE, drain_and_close);
    world_close();
}

static void note_outcome(const parcel_error *error, void *code)
{
    *(int *)code = error ? error->code : 0;
}

static void fetch_and_note(parcel *p, void *code)
{
    static char place[8 * KIB];
    cr_assert_eq(parcel_fetch(p, &(parcel_chunk){.data = place, .size = sizeof place}, 1,
                              &(parcel_completion){.done = note_outcome, .arg = code}, NULL),
                 0);
}

static int outcome_of_fetch(unsigned failures)
{
    static char bytes[8 * KIB];
    int code = 1;
    open_calm_world(2);
    world.weather.next_reads_fail = failures;
    actions_set(&world.ports[1].context, 1, fetch_and_note, &code, true);
    parcel_message message = {1, 1, .chunks = &(parcel_chunk){.data = bytes, .size = sizeof bytes},
                              .chunk_count = 1};
    cr_assert_eq(send_message(&world.ports[0].context, &message, NULL), 0);
    take_turns(40);
    for (int rank = 0; rank < 2; rank++)
        world_close_port(&world.ports[rank]);
    world_close();
    return code;
}

Test(simulation, a_read_is_tried_eight_times_and_then_its_peer_is_lost)
{
    cr_assert_eq(outcome_of_fetch(7), 0);
    cr_assert_eq(outcome_of_fetch(8), PARCEL_EPEER);
}

/* Returns whether rank 1 lives on to handle a parcel that follows these. */
static bool survives(uint16_t control_kind, uint32_t record_flags)
{
    struct stream *stream = NULL;
    unsigned char *record = NULL;
    struct wire_head head = {0, 8 | record_flags << WIRE_SIZE_BITS};
    handled = 0;
    open_calm_world(2);
    struct context *sender = &world.ports[0].context;
    lane_lock(sender->lanes);
    cr_assert(stream_open(sender->lanes, 1, 0, STREAM_PARCELS, &stream, NULL) == 0 &&
              controls_reserve(stream, 1) && outbox_reserve(stream, 16, 16, NULL, &record) == 0);
    controls_send(stream, (struct wire_control){.kind = control_kind});
    memcpy(memset(record, 0, 16), &head, sizeof head);
    outbox_commit(stream, 16, NULL, true);
    lane_unlock(sender->lanes);
    cr_assert_eq(sim_send_body(sender, 1, "behind", 6), 0);
    take_turns(4);
    bool lives = peers_check(world.ports[1].context.peers, 0, NULL) == 0;
    cr_assert_eq(handled, lives ? 2 : 0);
    if (lives)
        rounds_for(COLLECTIVE_CLOSE, drain_and_close);
    for (int rank = 0; rank < 2 && !lives; rank++)
        world_close_port(&world.ports[rank]);
    world_close();
    return lives;
}

Test(simulation, a_peer_that_sends_an_unknown_kind_is_lost)
{
    cr_assert(survives(WIRE_CONTROL_FLUSH, 0));
    cr_assert_not(survives(99, 0));
    cr_assert_not(survives(WIRE_CONTROL_FLUSH, 1 << 6));
}
