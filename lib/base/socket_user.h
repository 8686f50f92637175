/* Which user holds the other end of a connection, as the kernel knows it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Returns 0; EREMOTE if that end is on another host; ENOENT if it cannot be found, as when it has
 * been closed; or the errno of a shortage. The other process must have accepted the connection. */
int socket_peer_user(int socket, uid_t *user);
/* The same at both ends for one of them, unless something lies between. 0 for a UNIX socket. */
uint64_t socket_end_id(int socket, bool is_far);
/* Whether it is this process's user, or root. */
bool socket_peer_is_our_user(int socket);
