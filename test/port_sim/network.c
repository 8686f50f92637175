/* Gives each simulated process its TCP sockets, as UNIX ones named after the port. */
#include "world.h"

#include "base/net.h"

#include <stdio.h>
#include <sys/un.h>
#include <unistd.h>

enum { MOST_DESCRIPTORS = 1 << 15 };

/* The process of each, + 1. An entry stays when its descriptor is closed. */
static unsigned owners[MOST_DESCRIPTORS];

static bool is_owned(int socket, unsigned process)
{
    return owners[socket] == process + 1 &&
           getsockopt(socket, SOL_SOCKET, SO_TYPE, &(int){0}, &(socklen_t){sizeof(int)}) == 0;
}

void network_kill(unsigned process)
{
    process_stop_until(process, NEVER);
    for (int socket = 0; socket < MOST_DESCRIPTORS; socket++)
        if (is_owned(socket, process)) {
            shutdown(socket, SHUT_RDWR);
            for (int waiting;
                 (waiting = accept(socket, NULL, NULL)) >= 0;) /* TCP would reset these */
                close(waiting);
        }
}

unsigned network_sockets_of(unsigned process)
{
    unsigned count = 0;
    for (int socket = 0; socket < MOST_DESCRIPTORS; socket++)
        count += is_owned(socket, process);
    return count;
}

static int own(int socket)
{
    if (socket >= 0 && socket < MOST_DESCRIPTORS)
        owners[socket] = process_current() + 1;
    return socket;
}

static struct sockaddr_un name_of(const struct sockaddr *address)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "port-simulator-%d-%d", (int)getpid(),
             ((const union net_address *)(const void *)address)->v4.sin_port);
    return name;
}

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's names
WRAP(int, socket, (int family, int type, int protocol))
{
    return family == AF_INET ? own(__real_socket(AF_UNIX, type, 0))
                             : __real_socket(family, type, protocol);
}

WRAP(int, accept4, (int listener, struct sockaddr *address, socklen_t *size, int flags))
{
    return own(__real_accept4(listener, address, size, flags));
}

WRAP(int, bind, (int socket, const struct sockaddr *address, socklen_t size))
{
    struct sockaddr_un name = name_of(address);
    return address->sa_family == AF_INET
               ? __real_bind(socket, (struct sockaddr *)&name, sizeof name)
               : __real_bind(socket, address, size);
}

WRAP(int, connect, (int socket, const struct sockaddr *address, socklen_t size))
{
    struct sockaddr_un name = name_of(address);
    return address->sa_family == AF_INET
               ? __real_connect(socket, (struct sockaddr *)&name, sizeof name)
               : __real_connect(socket, address, size);
}

/* Every listener is given its port, so its address is already right. */
WRAP(int, getsockname, (int socket, struct sockaddr *address, socklen_t *size))
{
    return address->sa_family == AF_INET ? 0 : __real_getsockname(socket, address, size);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)
