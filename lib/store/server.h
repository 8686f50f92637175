/* A store's sockets and event loop. Its owner either waits on the descriptor and calls
 * store_server_serve, or gives it a thread with store_server_start. */
#pragma once

#include <parcel/parcel.h>

struct store_server;

/* Fails as parcel_store_serve does. */
int store_server_open(const char *address, const char *access_key, size_t capacity,
                      struct store_server **server, parcel_error *error);
const char *store_server_address(const struct store_server *server);
int store_server_descriptor(const struct store_server *server);
/* Does what can be done without waiting. */
void store_server_serve(struct store_server *server);
int store_server_start(struct store_server *server, parcel_error *error);
/* With a thread, it goes on serving the clients that it has until they leave or `deadline` comes.
 * Returns how many it cut off. NULL is ignored. */
size_t store_server_close(struct store_server *server, uint64_t deadline);
