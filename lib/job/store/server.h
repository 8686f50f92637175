/* A store's sockets and event loop. Its owner either waits on the descriptor and calls
 * store_server_serve, or gives it a thread. */
#pragma once

#include "base/net.h"
#include "job/security/credentials.h"

struct store_server;

struct server_request {
    const char *address;
    struct credentials *credentials; /* the server holds them */
    size_t capacity;                 /* 0 for the default */
    struct port_range ports;         /* for an address whose port is 0 */
    bool has_thread;
};

/* Fails as parcel_store_serve does; but with EAGAIN for a name that does not resolve, and with
 * EREFUSED for an address that is not this host's or this user's to listen at. */
int store_server_open(const struct server_request *request, struct store_server **server,
                      parcel_error *error);
const char *store_server_address(const struct store_server *server);
int store_server_descriptor(const struct store_server *server);
/* Does what can be done without waiting. */
void store_server_serve(struct store_server *server);
/* With a thread, it goes on serving the clients that it has until they leave or `deadline` comes.
 * Returns how many it cut off. NULL is ignored, and so is the server of a forked child's parent. */
size_t store_server_close(struct store_server *server, uint64_t deadline);
