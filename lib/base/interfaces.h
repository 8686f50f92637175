/* This host's network interfaces. A "routable" address is neither loopback nor IPv6 link-local, so
 * it means the same on other hosts. */
#pragma once

#include "base/net.h"

/* Up to `most` routable addresses of running interfaces, IPv4 first. `interface` is an index, or 0
 * for all. Returns how many, or -1 with errno set. */
int interfaces_list_routable(unsigned interface, union net_address *addresses, size_t most);
/* Gives a link-local address of this host's the scope that it has here. */
void interfaces_correct_scope(union net_address *address);
/* Names those that are down or have no carrier, if any are. */
void interfaces_append_down(parcel_error *error);
