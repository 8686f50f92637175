/* The simulator: many real cores in one thread, on a simulated link and clock, from one seed.
 *
 *   world.c      the clock, the ports and their turns     link.c    delays, reordering and faults
 *   traffic.c    what the ports do, and the contract      memory.c  counted and failing allocation
 */
#pragma once

#include "pattern.h"
#include "port/context.h"
#include "support/replay.h"

/* What goes wrong in one run. Chances are in thousandths. */
struct weather {
    uint64_t packet_delay, completion_delay; /* the longest of each */
    bool reorders;
    bool sends_by_copying; /* so a send is done within its call, or refused */
    bool is_lockstep;      /* everything takes one round, for counting rounds */
    unsigned refusal, send_failure, read_failure, mr_failure, allocation_failure, stall;
    unsigned done_at_once;
    unsigned next_reads_fail; /* how many, whatever the chance */
    unsigned loss, death;     /* after which peers may be lost */
    size_t receive_buffers;
    struct link_traits traits;
};

struct sim_port {
    struct context context;
    struct host host;
    struct sim_link *links[4];
    bool is_open, is_asleep;
    uint64_t wakes_at, stalled_until;
};

struct world {
    uint64_t seed, random, now;
    struct weather weather;
    struct sim_port *ports;
    size_t port_count;
    /* What the run has met, so that a test can tell that its faults really happened. */
    struct counters totals;
    uint64_t acks_before_completions, allocations_failed, rejoins, done_at_once;
    uint64_t withdrawals, evictions, range_fetches, windows_returned;
    uint64_t call_outcomes[32]; /* by the negative of their code */
};

extern struct world world;

static inline uint64_t below(uint64_t bound)
{
    return pattern_below(&world.random, bound);
}

static inline bool chance(unsigned thousandths)
{
    return thousandths > 0 && below(1000) < thousandths;
}

static inline int sim_send_body(struct context *context, parcel_peer to, const void *body,
                                size_t size)
{
    return send_message(context, &(parcel_message){to, .body = body, .body_size = size}, NULL);
}

/* world.c. `configure` sets each port's options and handlers. */
void world_open(uint64_t seed, size_t port_count, void (*configure)(struct sim_port *port));
void world_close_port(struct sim_port *port);
/* Checks that nothing has leaked. */
void world_close(void);
/* One pass over one of the port's lanes, or all of them. */
bool port_pass(struct sim_port *port, unsigned lane);
bool port_pass_all(struct sim_port *port);
/* Puts the port to sleep as a thread would, if its lanes allow. */
void port_try_to_sleep(struct sim_port *port);
/* When the port next has reason to run; NEVER if only another port can give it one. */
uint64_t port_due(const struct sim_port *port);

/* link.c */
struct sim_link *sim_link_open(size_t port, unsigned lane);
struct link *sim_link_wrapped(struct sim_link *link);
uint64_t sim_link_due(const struct sim_link *link);
/* Fails the run if the port's links could still touch, or expose, any of the range. */
void sim_links_must_not_hold(const struct sim_port *port, const void *data, size_t size);

/* memory.c. Allocation fails only while `is_fallible`, which the simulator's own code turns off. */
struct allocations {
    bool is_fallible;
    int64_t blocks, bytes;
    uint64_t calls;
};
extern struct allocations allocations;
void *sim_allocate(size_t size);

/* traffic.c: runs one schedule, and checks the contract. */
void traffic_run(uint64_t seed);
