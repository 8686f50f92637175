/* A simulated world for the flow library. The real lib/layers/flow runs on stand-ins for the public
 * parcel and store functions. Its threads are real, but only one runs at a time, and a seed picks
 * which. */
#pragma once

#include "base/list.h"
#include "support/replay.h"

#include <parcel/flow.h>
#include <pthread.h>

enum { MOST_MEMBERS = 8, MOST_ACTIONS = 4 };

struct connection;

struct parcel_port {
    size_t index;
    bool is_dead;   /* nothing more leaves it or reaches it */
    bool is_frozen; /* it makes no progress, and connecting to it takes until it thaws */
    struct {
        parcel_action id;
        parcel_handler *handler;
        void *arg;
    } actions[MOST_ACTIONS];
    parcel_watcher *watcher;
    void *watcher_arg;
    struct list arriving[MOST_MEMBERS]; /* by sender */
    struct list loans;
    bool owes_room, is_running_callback;
    bool owes_loss[MOST_MEMBERS], knows_loss[MOST_MEMBERS];
    parcel_store *store;
};

extern struct world {
    uint64_t seed, random, turns;
    unsigned refusal; /* of a post, in a thousand */
    parcel_port ports[MOST_MEMBERS];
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

/* ports.c */
parcel_port *port_open(size_t index);
void port_kill(parcel_port *port);
void port_close(parcel_port *port);

/* store.c */
/* The store loses the connection, and what was claimed on it. */
void store_cut(parcel_store *store);
void store_clear(void);
