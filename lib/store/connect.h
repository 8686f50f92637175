/* Reaches a store and greets it, trying again until a deadline. */
#pragma once

#include "base/await.h"
#include "store/address.h"

struct connect_request {
    const char *addresses, *access_key;
    bool is_of_server;
    struct wait_limit limit;
    bool was_there; /* so if nothing listens now, it has gone */
};

/* Returns a socket, or fails as parcel_store_connect does. */
int store_connect(const struct connect_request *request, struct store_address *reached,
                  parcel_error *error);
