/* IP addresses with ports, as text and as sockets want them. */
#pragma once

#include <netinet/in.h>
#include <parcel/parcel.h>

union net_address {
    struct sockaddr any; /* its family is AF_UNSPEC for none */
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct net_text {
    char text[INET6_ADDRSTRLEN + 32];
};

/* "host:port", "1.2.3.4:port" or "[::1]:port". A name may be looked up. Fails with EINVAL. */
int net_parse(const char *text, union net_address *address, parcel_error *error);
struct net_text net_print(const union net_address *address);
socklen_t net_size(const union net_address *address);
bool net_is_loopback(const union net_address *address);
bool net_is_wildcard(const union net_address *address);
bool net_same_host(const struct sockaddr *a, const struct sockaddr *b);

/* Our own address on the way to `far`, with no port. It sends nothing. False, leaving `own` alone,
 * if there is no way or it is loopback. */
bool net_route_to(const union net_address *far, union net_address *own);
/* Whether this host has the address. */
bool net_is_own(const union net_address *address);
/* A non-blocking listener of any family; or -1, with errno set. A port of 0 is filled in. */
int net_listen(struct sockaddr *address, socklen_t size);
/* Has the kernel notice within half a minute that the other host has gone. */
void net_keep_alive(int socket);
