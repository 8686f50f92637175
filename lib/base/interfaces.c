/* Questions that getifaddrs can answer. */
#include "base/interfaces.h"

#include "base/error.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>

static bool read_address(const struct ifaddrs *entry, sa_family_t family,
                         union net_address *address)
{
    if (!entry->ifa_addr || entry->ifa_addr->sa_family != family)
        return false;
    *address = (union net_address){.v6 = {.sin6_family = family}};
    memcpy(address, entry->ifa_addr, net_size(address));
    return true;
}

int interfaces_list_routable(unsigned interface, union net_address *addresses, size_t most)
{
    static const sa_family_t families[] = {AF_INET, AF_INET6};
    struct ifaddrs *all = NULL;
    size_t count = 0;
    if (getifaddrs(&all) != 0)
        return -1;
    for (size_t i = 0; i < count_of(families); i++)
        for (const struct ifaddrs *at = all; at && count < most; at = at->ifa_next) {
            union net_address address;
            if (read_address(at, families[i], &address) && (at->ifa_flags & IFF_RUNNING) &&
                !net_is_loopback(&address) && !net_is_link_local(&address) &&
                (interface == 0 || if_nametoindex(at->ifa_name) == interface))
                addresses[count++] = address;
        }
    freeifaddrs(all);
    return (int)count;
}

void interfaces_correct_scope(union net_address *address)
{
    struct ifaddrs *all = NULL;
    if (!net_is_link_local(address) || getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
        union net_address own;
        if (read_address(at, AF_INET6, &own) && net_same_host(&own.any, &address->any))
            address->v6.sin6_scope_id = own.v6.sin6_scope_id;
    }
    freeifaddrs(all);
}

void interfaces_append_down(parcel_error *error)
{
    enum { MOST_NAMED = 6 };
    struct ifaddrs *all = NULL;
    size_t count = 0;
    if (getifaddrs(&all) != 0)
        return;
    /* Each interface has one entry for its hardware, with no address if it has no such thing. */
    for (const struct ifaddrs *at = all; at && count < MOST_NAMED; at = at->ifa_next)
        if ((!at->ifa_addr || at->ifa_addr->sa_family == AF_PACKET) &&
            !(at->ifa_flags & IFF_RUNNING))
            error_append(error, "%s%s",
                         count++ ? ", " : "; these interfaces are down: ", at->ifa_name);
    freeifaddrs(all);
}
