/* Reaches a store and greets it, trying again until a deadline. */
#pragma once

#include "base/await.h"
#include "store/address.h"

struct dialling {
    const char *addresses, *access_key;
    bool is_of_host;
    struct wait_limit limit;
    bool was_there; /* so if nothing listens now, it has gone */
};

/* Returns a socket, or fails as parcel_store_connect does. */
int store_dial(const struct dialling *dialling, struct store_address *reached, parcel_error *error);
