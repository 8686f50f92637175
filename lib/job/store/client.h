/* A connection to a store, shared by any number of threads. One of those that are waiting reads the
 * socket for all, and hands each answer to its call. */
#pragma once

#include "base/await.h"
#include "base/list.h"
#include "job/security/socket.h"
#include "job/store/address.h"
#include "job/store/protocol.h"

#include <pthread.h>

struct connect_request {
    const char *addresses;
    struct credentials *credentials;
    struct wait_limit limit;
    bool is_of_server; /* this process serves the store */
    bool was_there;    /* so if nothing listens now, it has gone */
    bool needs_room;   /* the other clients will not leave, so a full store is not waited for */
    /* Optional. It runs before each round of attempts, and may set `is_of_server`, or fail. */
    int (*before_round)(struct connect_request *request, parcel_error *error);
    void *arg;
};

/* Work that must go on while a call waits. */
struct progress_hook {
    int (*check)(void *arg, parcel_error *error); /* may refuse the call */
    void (*run)(void *arg);
    void *arg;
};

struct parcel_store {
    struct secure_socket socket; /* under the mutex, but for its descriptor */
    struct credentials *credentials;
    struct store_address reached;
    char address[STORE_ADDRESS_SIZE];
    bool is_of_server;
    struct store_server *server;   /* if this handle serves the store */
    struct progress_hook hook;     /* if it is a port's */
    const atomic_bool *is_aborted; /* or NULL */
    unsigned fork_generation;

    pthread_mutex_t mutex; /* for the rest */
    pthread_cond_t changed;
    bool has_reader;
    struct bytes input, output, changes;
    unsigned listings; /* under way */
    size_t listed;     /* of the changes, those that a watch began with, which are no lag */
    struct list calls;
    uint32_t last_tag;
    parcel_error failure; /* its code is 0 while the connection lasts */
};

struct store_call {
    struct store_frame request;
    uint64_t deadline;
    /* The results. store_call_end frees them. */
    int64_t number;
    char *value; /* with a NUL after it */
    size_t size;
    struct bytes entries;

    struct list in_store;
    int status;
    bool is_answered;
};

/* Both fail as parcel_store_connect does. The first only gives a new handle its `socket`. */
int store_connect(struct connect_request *request, parcel_store *store, parcel_error *error);
int store_open(struct connect_request *request, parcel_store **store, parcel_error *error);
/* Whether this is a forked child, and the handle is its parent's. */
bool store_is_inherited(const parcel_store *store);
/* NULL is ignored, and so is an inherited handle, which another thread may have been changing. */
void store_free(parcel_store *store);

int store_call(parcel_store *store, struct store_call *call, parcel_error *error);
void store_call_end(struct store_call *call);
/* Waits for changes, and takes them all as frames. */
int store_take_changes(parcel_store *store, uint64_t deadline, struct bytes *changes,
                       parcel_error *error);

/* parcel_store_barrier, with the protocol's flags. */
int store_barrier(parcel_store *store, const char *name, parcel_peer rank, size_t ranks,
                  unsigned flags, uint64_t deadline, parcel_error *error);
