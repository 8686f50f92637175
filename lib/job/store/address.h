/* A store's address: IP or UNIX, as text and as sockets want it. */
#pragma once

#include "base/net.h"

#include <sys/un.h>

enum { STORE_ADDRESS_SIZE = 400 }; /* as text, with all its alternatives */

#define STORE_TLS_SCHEME "tls://"

struct store_address {
    union {
        struct sockaddr any;
        union net_address ip;
        struct sockaddr_un local;
    };
    socklen_t size;
};

/* Fails as net_resolve does. */
int store_address_parse(const char *text, struct store_address *address, parcel_error *error);
void store_address_print(const struct store_address *address, char text[STORE_ADDRESS_SIZE]);

static inline bool store_address_is_file(const struct store_address *address)
{
    return address->any.sa_family == AF_UNIX && address->local.sun_path[0] != '\0';
}
