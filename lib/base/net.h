/* IP addresses with ports, as text and as sockets want them. */
#pragma once

#include <netdb.h>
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

/* The TCP ports that a listener may pick from. Zeroes mean any. */
struct port_range {
    uint16_t low, high;
};

/* "20000-20099", "20000 - 20099", "20000:20099", one number, or "any". */
bool net_parse_port_range(const char *text, struct port_range *range);

/* "host:port", "1.2.3.4:port" or "[::1]:port". A name may be looked up. Fails with EINVAL. */
int net_parse(const char *text, union net_address *address, parcel_error *error);
/* The same, but a name that is not known, or not yet, gives EAGAIN, and a shortage ESYSTEM. */
int net_resolve(const char *text, union net_address *address, parcel_error *error);
struct net_text net_print(const union net_address *address);
/* The two parts of such text, with no look-up. False if it has another form. */
bool net_split(const char *text, char host[NI_MAXHOST], uint16_t *port);
socklen_t net_size(const union net_address *address);
bool net_is_loopback(const union net_address *address);
bool net_is_wildcard(const union net_address *address);
/* It is neither of those, which both lead to this host alone. */
bool net_is_beyond_loopback(const union net_address *address);
/* IPv6 only. Such an address names an interface by an index that other hosts do not share. */
bool net_is_link_local(const union net_address *address);
bool net_same_host(const struct sockaddr *a, const struct sockaddr *b);

/* Our own address on the way to `far`, with no port. It sends nothing. False, leaving `own` alone,
 * if there is no way or it is loopback. */
bool net_route_to(const union net_address *far, union net_address *own);
/* Whether this host has the address. */
bool net_is_own(const union net_address *address);
/* As it is in a new network namespace. */
bool net_loopback_is_down(void);
/* A non-blocking listener of any family, which is closed on fork; or -1, with errno set. A port of
 * 0 is filled in. */
int net_listen(struct sockaddr *address, socklen_t size);
/* The same, but a port of 0 becomes one of `range`. errno is EADDRINUSE if none is free. */
int net_listen_within(struct sockaddr *address, socklen_t size, struct port_range range);
/* fail_errno for either of those. It names a range of ports, or loopback, if that was the cause. */
int net_fail_to_listen(parcel_error *error, int code, const char *doing,
                       const struct sockaddr *address, struct port_range range);
/* The descriptor of this process's connection between two addresses, or with no `far` of its
 * listener; or -1. It tries each. */
int net_find_socket(const union net_address *near, const union net_address *far);
/* Has the kernel notice within half a minute that the other host has gone. */
void net_keep_alive(int socket);
