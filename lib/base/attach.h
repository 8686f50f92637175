/* How a tool asks a live port for a report. It connects to one of the process's abstract sockets,
 * sends a topic of parcel_report's, and reads the answer until the socket ends. */
#pragma once

#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { ATTACH_MOST_PORTS = 16, ATTACH_TOPIC_SIZE = 32 };

/* The topic whose answer has a line for each likely cause, after the digit of its likelihood. */
#define ATTACH_RANKED_CAUSES "ranked causes"

/* The socket of a process's nth port. Returns its size. */
static inline socklen_t attach_address(struct sockaddr_un *address, long pid, int index)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                          "parcel-attach-%ld-%d", pid, index);
    return (socklen_t)(sizeof address->sun_family + 1 + (size_t)length);
}
