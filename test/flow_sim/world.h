/* A simulated world for the flow library. The real lib/layers/flow runs on stand-ins for the public
 * parcel and store functions. Its threads are real, but only one runs at a time, and a seed picks
 * which. Time all but stands still until every thread is waiting. */
#pragma once

#include "base/clock.h"
#include "base/list.h"
#include "support/replay.h"

#include <parcel/flow.h>
#include <pthread.h>

enum { MOST_MEMBERS = 8, MOST_PORTS = 64, MOST_ACTIONS = 5 };

struct parcel_port {
    size_t index;
    bool is_dead;   /* nothing more leaves it or reaches it */
    bool is_frozen; /* it makes no progress, and nobody can connect to it, yet it is not lost */
    uint64_t stopped_at; /* or NEVER. None of its threads runs, and its peers will lose it */
    struct {
        parcel_action id;
        parcel_handler *handler;
        void *arg;
    } actions[MOST_ACTIONS];
    parcel_watcher *watcher;
    void *watcher_arg;
    struct list ends; /* of its connections, the first of which is to itself */
    struct list loans;
    uint64_t wakes;
    bool owes_room, is_running_callback;
    parcel_store *store;
};

extern struct world {
    uint64_t seed, random, turns, now, peer_timeout;
    bool traces;
    unsigned refusal; /* of a post, in a thousand */
    parcel_port ports[MOST_PORTS];
    enum { STORE_IS_UP, STORE_IS_FROZEN, STORE_IS_DEAD } store;
} world;

uint64_t below(uint64_t bound);

/* world.c */
void world_begin(uint64_t seed);
void world_end(void);
/* NULL if the port has died. */
parcel_flow *world_join(parcel_port *port, const char *member);
pthread_t world_spawn(void *(*run)(void *), size_t port);
/* Runs the schedules that the settings ask for, or else `usual` of them. Returns how many. */
uint64_t world_run(void (*schedule)(uint64_t seed), uint64_t usual);

/* For a blocking call that can fail only on a dead port. It needs a `port` and an `error`. */
#define MUST(call) REQUIRE((call) == 0 || port->is_dead, "%s: %s", #call, error.text)

/* threads.c. The caller becomes the first thread. */
void threads_begin(uint64_t seed);
/* Lets any thread run, perhaps this one. Too many turns are a hang. */
void threads_yield(void);
/* The same, but this one waits until `is_ready`, which may be NULL, or until the deadline. It is a
 * hang if all threads wait for ever. */
void threads_wait(bool (*is_ready)(void *arg), void *arg, uint64_t deadline);
/* Says whose the next new thread is. Otherwise it has its maker's port. */
void threads_give_next_to(parcel_port *port);

/* ports.c */
parcel_port *port_open(size_t index);
void port_kill(parcel_port *port);
void port_close(parcel_port *port);
void port_resume(parcel_port *port);
/* Makes progress for that many turns, and one more. */
void port_spin(parcel_port *port, uint64_t turns);

/* store.c */
/* The store loses the connection, and what was claimed on it. */
void store_cut(parcel_store *store);
void store_clear(void);
/* How many keys have the prefix. */
size_t store_count(const char *prefix);
