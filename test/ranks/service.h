/* A small service for the scenarios about calls and failure, and the processes that run it. */
#pragma once

#include "rank.h"

#include <sys/types.h>

/* EXCHANGE checks the request's chunk, and replies with one. CENSUS replies with
 * a struct census. */
enum { EXCHANGE = 100, CENSUS, QUIT };

/* A server needs no more, however many clients have come and gone. */
enum { USUAL_DESCRIPTORS = 256 };

/* The peer time-out of the scenarios. An emulator or a sanitizer needs a longer one. */
uint64_t timeout_ms(void);
/* As create, with that time-out and the service's handlers. */
void create_service(const char *settings);

/* All but a few eventfds, which a port makes when it first needs them, and never for a peer. */
uint64_t descriptors_but_eventfds(void);

struct census {
    uint64_t pid, descriptors, guests, pool_used_bytes, held_bytes, backlog_bytes, resident_bytes;
};
struct census census_of(parcel_peer server);

/* Keeps verified calls to one peer in flight, until told to stop or one fails. */
struct load {
    parcel_peer to;
    size_t request_sizes[2], reply_sizes[2]; /* used in turn */
    atomic_bool must_stop;
    atomic_ulong made, ended, succeeded;
    parcel_error first_failure;
};
void load_start(struct load *load, unsigned depth);
/* Waits for every outcome, though not for buffers that a lost peer's link still holds. */
void load_stop(struct load *load);

/* What the port's events have said. */
extern atomic_ulong peers_joined, peers_left, peers_lost;
extern parcel_error last_loss;

/* ---- For scenarios that start processes of their own. They must hold no port meanwhile. ---- */

pid_t spawn(void (*run)(void));
/* It must have exited with 0. */
void reap(pid_t pid);
void kill_and_reap(pid_t pid, int signal);
/* Zeroed, and shared with the processes spawned later. */
void *shared_memory(size_t size);
/* Listens at `address`, overwrites it with the real one, and serves until QUIT. */
void serve_at(char address[static 64], const char *settings);
parcel_peer connect_to(const char *address);
void ask_to_quit(const char *address);

/* For a rank that must be signalled by another. */
void publish_pid(void);
pid_t pid_of_rank(parcel_peer other);
/* libfabric's shm can wedge the survivors of a kill or a stop. */
void skip_on_shm(void);
/* Yama or a seccomp filter may forbid process_vm_writev. Both ranks of a pair must call this. */
void skip_unless_ranks_may_cross(void);
