/* The rendezvous store's server. It has no thread: its owner waits on the descriptor and calls
 * store_server_serve. */
#pragma once

#include <parcel/parcel.h>

struct store_server;

/* NULL on failure. `job_key` must outlive the server. */
struct store_server *store_server_open(const char *address, const char *job_key,
                                       parcel_error *error);
int store_server_descriptor(const struct store_server *server);
/* Does what can be done without waiting. */
void store_server_serve(struct store_server *server);
void store_server_close(struct store_server *server);
