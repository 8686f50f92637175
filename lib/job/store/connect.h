/* Reaches a store and greets it, trying again until a deadline. */
#pragma once

#include "base/await.h"
#include "job/security/socket.h"
#include "job/store/address.h"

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

/* Fails as parcel_store_connect does. */
int store_connect(struct connect_request *request, struct secure_socket *socket,
                  struct store_address *reached, parcel_error *error);
