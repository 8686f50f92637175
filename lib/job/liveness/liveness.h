/* Liveness and handshakes. libfabric says nothing when a peer dies, so each guest, and some of the
 * ranks (overlay.c), are also held by a socket. The kernel closes it with its process, and pings
 * find a silent one.
 *
 * One thread serves them. It never enters libfabric or takes a lane's lock, so it answers while the
 * application computes, and goes on working if a link wedges. */
#pragma once

#include "base/bytes.h"
#include "base/net.h"
#include "core/core.h"
#include "job/security/handshake.h"
#include "job/security/keyring.h"

struct liveness;
struct join_request;

/* For finding the addresses of ranks that were only presumed (lookup.c). */
struct lookup_setup {
    struct bytes record; /* this port's own, which liveness_close frees */
    int (*introduce)(void *arg, parcel_peer rank, const unsigned char *record, size_t size,
                     parcel_error *error);
    void *arg;
};

/* How long a guest's way through the fabric may take to show that it works. */
#define LIVENESS_TRIAL_TIME (2 * SECOND)

/* One of the links for guests beside the fabric. It never changes once the thread can see it. */
struct guest_link {
    struct bytes record;     /* an address record, as if it were the port's fabric */
    struct keyring *keyring; /* NULL unless it encrypts */
};

/* What the port fills in as it learns it. Only what is atomic, and the last, may change once there
 * is a connection. */
struct liveness_setup {
    struct credentials *credentials[KEY_KINDS]; /* a job of one has none of its own */
    struct keyring *keyring; /* where guests' secrets go; NULL unless the port encrypts */
    struct credentials *_Atomic beyond_loopback;     /* the guests', for those there */
    const struct guest_link *_Atomic guest_links[2]; /* by whether they encrypt; or NULL */
    atomic_bool fabric_stays_on_host;
    uint64_t host;
    struct lookup_setup lookup;
    bool can_wedge; /* a link may spin for ever on a death, so the thread must announce losses */
    /* The fabric can take only so many more addresses in all. Once the id is set, later guests get
     * the local link, which has it. */
    atomic_size_t fabric_room;
    _Atomic uint64_t overflow_host_id;
    bool is_leaving_early; /* the last drain has failed, and the ranks that go on must hear so */
};

/* `setup` must outlast it. NULL if memory is short. */
struct liveness *liveness_create(struct context *context, struct liveness_setup *setup);
/* Each rank's address must then be set. */
int liveness_expect_ranks(struct liveness *liveness, size_t ranks, parcel_error *error);
void liveness_set_rank(struct liveness *liveness, parcel_peer rank,
                       const union net_address *address);
int liveness_listen(struct liveness *liveness, const union net_address *address, bool takes_guests,
                    parcel_error *error);
/* Where it listens; or NULL if it does not. */
const union net_address *liveness_address(const struct liveness *liveness);
/* All ranks do this before any of them starts its thread. Each then holds its neighbours before the
 * program can die, or use up its descriptors. */
int liveness_dial_neighbours(struct liveness *liveness, parcel_error *error);
/* Then each finishes those handshakes, so that it can hear last words even if it is stopped at
 * once. Any that are slow are left to the thread. */
void liveness_greet_neighbours(struct liveness *liveness, uint64_t deadline);
/* Starts the thread, unless it runs already. */
int liveness_start(struct liveness *liveness, parcel_error *error);
/* Once the thread runs, it can also call `accept_all` for another listener, which must then accept
 * until there are none. The listener must stay open until liveness_close. */
void liveness_serve_listener(struct liveness *liveness, int listener, void (*accept_all)(void *arg),
                             void *arg);
/* The last drain has begun, so a rank that does not answer may simply have finished it. */
void liveness_begin_closing(struct liveness *liveness);
/* Tells every peer that this port has left, or its ranks that it has failed them, and frees all. */
void liveness_close(struct liveness *liveness, bool leaves_cleanly);

/* The core's hooks. */
void liveness_watch_rank(struct liveness *liveness, const struct peer *rank, bool is_doubted);
void liveness_review(struct liveness *liveness);

/* `text` is the address as it was given. NULL if memory is short. When the request is over, the
 * core's host is woken. */
struct join_request *liveness_begin_request(struct liveness *liveness,
                                            const union net_address *address, const char *text);
bool liveness_request_is_over(const struct join_request *request);
/* A guest on a fabric that may not reach it, where tcp would do; or 0. The host is woken for this
 * too, and the request waits for the outcome. */
parcel_peer liveness_guest_on_trial(const struct join_request *request);
void liveness_end_trial(struct liveness *liveness, struct join_request *request, bool fabric_works);
/* Frees it, and returns its result: a time-out, if it is not over. */
int liveness_collect_request(struct liveness *liveness, struct join_request *request,
                             parcel_peer *peer, parcel_error *error);
