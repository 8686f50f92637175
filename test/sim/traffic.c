/* One schedule: random weather, a program for each port, and their turns in a random order.
 *
 * A port with nothing to do sleeps as a thread would, so a lost wake-up shows as a deadlock. */
#include "ledger.h"

#include "core/core.h"

#include <inttypes.h>
#include <string.h>

#define LONGEST_RUN (3600 * SECOND)
enum { MOST_TURNS = 2000000 };

enum stage { SENDING, FLUSHING, IN_BARRIER, DRAINING, LEAVING, GONE };

struct program {
    enum stage stage;
    uint32_t channel;
    parcel_peer to, flushed; /* ranks */
    uint64_t sends_left;
    unsigned barriers_left, barriers_entered;
    struct flush flush;
    struct marks marks;
    uint64_t leaves_by;
    uint64_t learns_loss_at[MOST_PORTS]; /* as a liveness channel would tell it */
    unsigned losses[MOST_PORTS];
    bool awaits_room, was_told_of_loss;
};

static struct program programs[MOST_PORTS];
static unsigned barrier_count;

static struct program *program_of(const struct sim_port *port)
{
    return &programs[port - world.ports];
}

static bool peers_may_be_lost(void)
{
    return world.weather.loss || world.weather.death;
}

static unsigned sometimes(unsigned most)
{
    return below(3) == 0 ? 1 + (unsigned)below(most) : 0;
}

static void choose_weather(void)
{
    size_t packet_size = (size_t)256 << below(6);
    world.weather = (struct weather){0};
    struct weather *weather = &world.weather;
    weather->packet_delay = MICROSECOND << below(10);
    weather->completion_delay = MICROSECOND << below(13);
    weather->reorders = below(4) > 0;
    weather->refusal = sometimes(200);
    weather->send_failure = sometimes(25);
    weather->read_failure = sometimes(25);
    weather->mr_failure = sometimes(200);
    weather->allocation_failure = sometimes(100);
    weather->done_at_once = sometimes(1000);
    weather->stall = sometimes(10);
    weather->loss = below(10) == 0 ? 5 : 0;
    weather->death = below(8) == 0 ? 3 : 0;
    weather->receive_buffers = 4 + below(30);
    struct link_traits *traits = &weather->traits;
    traits->packet_size = traits->batch_size = packet_size;
    traits->inject_size = below(4) == 0 ? 16 : min_u64((size_t)64 << below(7), packet_size);
    traits->packet_cost = (size_t)256 << below(8);
    traits->gather_size = below(4) == 0 ? SIZE_MAX : (size_t)1 << below(9);
    traits->small_chunk = pattern_size(&world.random, 10);
    traits->read_size = (size_t)1024 << below(8);
    traits->read_ahead = below(2) ? 4 * MIB : 1 + pattern_size(&world.random, 16);
    traits->read_window = traits->read_size << below(6);
    traits->needs_local_mr = below(2);
    traits->reads_in_order = below(2);
    weather->sends_by_copying = !traits->needs_local_mr && below(2);
    traits->read_segments = traits->needs_local_mr ? 0 : below(6);
    traits->loses_first_packets = below(2);
    traits->finishes_begun_reads = below(2);
}

static void tell_of_loss(parcel_peer listener, parcel_peer lost)
{
    uint64_t *at = &programs[listener].learns_loss_at[lost];
    *at = min_u64(*at, world.now + below(2) * below(2 * SECOND));
}

static void on_event(const parcel_event *event, void *arg)
{
    struct sim_port *port = arg;
    struct program *program = program_of(port);
    size_t other = ledger_rank_of(port, event->peer);
    if (event->kind == PARCEL_EVENT_ROOM && other == program->to &&
        event->channel == program->channel)
        program->awaits_room = false;
    if (event->kind != PARCEL_EVENT_PEER_LOST)
        return;
    REQUIRE(peers_may_be_lost(), "%s", event->error->text);
    REQUIRE(program->losses[other]++ == (event->peer != other), "a peer was lost twice");
    world.evictions += strstr(event->error->text, "evicted") != NULL;
    tell_of_loss(other, port->context.rank);
}

/* A pair rejoins once at most. */
static void try_to_rejoin(struct sim_port *port)
{
    struct sim_port *other = &world.ports[below(world.port_count)];
    size_t rank = port->context.rank;
    size_t other_rank = (size_t)(other - world.ports);
    if (other == port || !other->is_open || program_of(port)->losses[other_rank] != 1 ||
        program_of(other)->losses[rank] != 1 || ledger_id(port, other_rank) != other_rank)
        return;
    ledger_rejoin(port, other);
    program_of(port)->learns_loss_at[other_rank] = program_of(other)->learns_loss_at[rank] = NEVER;
    if (program_of(port)->stage == SENDING)
        program_of(port)->sends_left += 10;
}

static void configure(struct sim_port *port)
{
    struct options *options = &port->context.options;
    options->lanes = below(2) ? 1 : 1 + below(3);
    options->channels = CHANNELS;
    options->batching = below(5) > 0;
    options->backlog = 4 * KIB << below(6);
    options->send_budget = 64 * KIB << below(4);
    options->receive_budget = (4 * CREDIT_MEMORY_FACTOR * world.port_count * CHANNELS)
                              << (WIRE_MIN_WINDOW_LOG2 + below(2) * below(8));
    options->pool_max = 4 * KIB << below(7);
    options->stall_timeout = 10 * SECOND;
    ledger_attach(port);
    watchers_add(&port->context.watchers, on_event, port);
    struct program *program = program_of(port);
    *program = (struct program){.sends_left = below(4) == 0 ? below(150) : below(30),
                                .barriers_left = barrier_count};
    for (size_t peer = 0; peer < MOST_PORTS; peer++)
        program->learns_loss_at[peer] = NEVER;
}

/* Replies and the oversize parcels are outside the budgets. */
static void check_memory(struct sim_port *port)
{
    const struct options *options = &port->context.options;
    uint64_t held = 0;
    uint64_t backlog = 0;
    for (unsigned lane = 0; lane < port->context.lane_count; lane++) {
        const struct lane *its = &port->context.lanes[lane];
        held += its->receive_budget.used;
        backlog +=
            its->send_budgets[ACCOUNT_ORDINARY].used + its->send_budgets[ACCOUNT_OVERDRAFT].used;
        list_each (struct stream, stream, &its->streams, in_lane)
            held += stream->credit.held;
    }
    REQUIRE(held <= options->receive_budget + (uint64_t)world.port_count * CHANNELS *
                                                  peers_may_be_lost() * CREDIT_MEMORY_FACTOR *
                                                  (1U << WIRE_GUEST_WINDOW_LOG2),
            "a port holds %" PRIu64 " bytes of received parcels", held);
    REQUIRE(backlog <= options->send_budget +
                           world.port_count * CHANNELS * 2 * world.weather.traits.packet_size,
            "a port holds %" PRIu64 " bytes of unsent parcels", backlog);
}

static void leave(struct sim_port *port)
{
    struct program *program = program_of(port);
    if (program->stage == FLUSHING)
        flush_end(&program->flush, NULL);
    program->stage = GONE;
    world_close_port(port);
    for (parcel_peer other = 0; other < world.port_count && peers_may_be_lost(); other++)
        tell_of_loss(other, (parcel_peer)(port - world.ports));
}

static void check_ending(int status, const parcel_error *error)
{
    bool is_excused = status == PARCEL_ENOACTION ||
                      (status == PARCEL_EPEER && peers_may_be_lost()) ||
                      (status == PARCEL_ENOMEM && world.weather.allocation_failure);
    REQUIRE(status == 0 || is_excused, "%s", error->text);
}

static void begin_something(struct sim_port *port, struct program *program)
{
    if (program->sends_left > 0 && !chance(60)) {
        if (below(3) == 0) {
            program->to = below(world.port_count);
            program->channel = (uint32_t)below(CHANNELS);
        }
        int status =
            ledger_send(port, program->to, program->channel, chance(200) ? (unsigned)below(5) : 0);
        program->awaits_room = status == PARCEL_EAGAIN;
        program->sends_left -= status != PARCEL_EAGAIN;
    } else if (below(2)) {
        program->marks = ledger_marks(port);
        program->flushed = below(2) ? PARCEL_ALL_PEERS : below(world.port_count);
        flush_begin(&program->flush, &port->context,
                    program->flushed == PARCEL_ALL_PEERS ? PARCEL_ALL_PEERS
                                                         : ledger_id(port, program->flushed),
                    false);
        program->stage = FLUSHING;
    } else if (program->barriers_left > 0) {
        program->barriers_left--;
        program->barriers_entered++;
        collective_begin(&port->context, COLLECTIVE_BARRIER, NULL);
        program->stage = IN_BARRIER;
    } else if (program->sends_left == 0) {
        collective_begin(&port->context, COLLECTIVE_CLOSE, NULL);
        program->stage = DRAINING;
    }
}

static void end_flush(struct sim_port *port, struct program *program)
{
    parcel_error error;
    int status = flush_end(&program->flush, &error);
    check_ending(status, &error);
    /* A loss is reported by one flush of all peers, and not again by later ones. */
    if (status == 0 && (program->flush.peer != PARCEL_ALL_PEERS || !program->was_told_of_loss))
        ledger_check_flushed(port, program->flushed, &program->marks);
    program->was_told_of_loss |= status < 0 && peers_may_be_lost();
    program->stage = SENDING;
}

static void end_collective(struct sim_port *port, struct program *program,
                           enum collective_kind kind)
{
    parcel_error error;
    int status = collective_end(&port->context, kind, &error);
    check_ending(status, &error);
    for (size_t other = 0; status == 0 && kind == COLLECTIVE_BARRIER && other < world.port_count;
         other++)
        REQUIRE(programs[other].barriers_entered >= program->barriers_entered,
                "a barrier returned before rank %zu entered it", other);
    if (status == 0 && kind == COLLECTIVE_CLOSE && !peers_may_be_lost())
        ledger_check_drained();
    program->stage = kind == COLLECTIVE_BARRIER ? SENDING : LEAVING;
    program->leaves_by = NEVER;
}

/* Returns false if the program has to wait. */
static bool run_program(struct sim_port *port, struct program *program)
{
    enum collective_kind kind =
        program->stage == IN_BARRIER ? COLLECTIVE_BARRIER : COLLECTIVE_CLOSE;
    if (program->stage == SENDING) {
        if (program->awaits_room)
            return false;
        begin_something(port, program);
    } else if (program->stage == FLUSHING) {
        if (!flush_is_over(&program->flush))
            return false;
        end_flush(port, program);
    } else if (program->stage != LEAVING) {
        if (!collective_is_over(&port->context, kind))
            return false;
        end_collective(port, program, kind);
    } else {
        enum goodbye goodbye = collective_say_goodbye(&port->context);
        if (goodbye == GOODBYE_COURTEOUS)
            program->leaves_by = min_u64(program->leaves_by, world.now + 200 * MILLISECOND);
        if (goodbye != GOODBYE_OVER && world.now < program->leaves_by)
            return false;
        leave(port);
    }
    return true;
}

static void learn_of_losses(struct sim_port *port, struct program *program)
{
    for (uint32_t peer = 0; peer < world.port_count; peer++) {
        if (program->learns_loss_at[peer] > world.now)
            continue;
        program->learns_loss_at[peer] = NEVER;
        struct peer *lost = NULL;
        if (peers_hold(port->context.peers, ledger_id(port, peer), &lost, NULL) < 0)
            continue;
        peer_fail(lost, "the simulator says so");
        peer_drop(lost);
    }
}

static void take_turn(struct sim_port *port)
{
    struct program *program = program_of(port);
    port->is_asleep = false;
    learn_of_losses(port, program);
    if (chance(world.weather.death)) {
        leave(port);
        return;
    }
    if (chance(30))
        ledger_cancel(port);
    if (chance(60))
        ledger_withdraw(port);
    if (chance(20))
        lanes_defer(&port->context, WORK_RECLAIM_CREDIT);
    if (world.port_count > 1 && chance(world.weather.loss))
        tell_of_loss(port->context.rank,
                     (port->context.rank + 1) % world.port_count); /* a false alarm */
    if (peers_may_be_lost())
        try_to_rejoin(port);
    if (chance(world.weather.stall))
        port->stalled_until = world.now + below(below(4) == 0 ? 20 * SECOND : MILLISECOND);
    bool is_busy = chance(200) && ledger_use_kept(port);
    for (uint64_t steps = 1 + below(6); steps > 0 && port->is_open && run_program(port, program);
         steps--)
        is_busy = true;
    if (!port->is_open)
        return;
    check_memory(port);
    if (is_busy && below(2))
        return;
    if (!port_pass_all(port) && !is_busy && !ledger_use_kept(port)) {
        port_try_to_sleep(port);
        if (run_program(port, program)) /* as a waiting thread tests its condition once more */
            port->is_asleep = false;
    }
}

static uint64_t due_of(const struct sim_port *port)
{
    const struct program *program = program_of(port);
    uint64_t due = program->stage == LEAVING ? program->leaves_by : NEVER;
    for (size_t peer = 0; peer < world.port_count; peer++)
        due = min_u64(due, program->learns_loss_at[peer]);
    return port->is_open ? min_u64(port_due(port), max_u64(due, port->stalled_until)) : NEVER;
}

/* Any port that is due, or else the one that is due soonest. NULL when all have gone. */
static struct sim_port *next_port(uint64_t turns)
{
    struct sim_port *soonest = NULL;
    size_t first = below(world.port_count);
    for (size_t i = 0; i < world.port_count; i++) {
        struct sim_port *port = &world.ports[(first + i) % world.port_count];
        if (port->is_open &&
            (!soonest || max_u64(due_of(port), world.now) < max_u64(due_of(soonest), world.now)))
            soonest = port;
    }
    if (!soonest)
        return NULL;
    world.now = max_u64(world.now, due_of(soonest));
    REQUIRE(world.now < LONGEST_RUN && turns < MOST_TURNS, "%s: rank %td is in stage %d",
            turns < MOST_TURNS ? "deadlock" : "livelock", soonest - world.ports,
            program_of(soonest)->stage);
    world.now += below(MICROSECOND);
    return soonest;
}

void traffic_run(uint64_t seed)
{
    world.random = pattern_mix(seed, 0);
    choose_weather();
    barrier_count = (unsigned)below(3);
    ledger_open();
    world_open(seed, below(8) == 0 ? 1 + below(MOST_PORTS) : 2 + below(2), configure);
    allocations.is_fallible = true;
    struct sim_port *port;
    for (uint64_t turns = 0; (port = next_port(turns)) != NULL; turns++)
        take_turn(port);
    allocations.is_fallible = false;
    ledger_close();
    world_close();
}
