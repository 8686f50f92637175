/* Reads a process's place from /proc. */
#include "base/host.h"

#include "base/files.h"
#include "base/hash.h"
#include "base/interfaces.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

enum { MOST_ADDRESSES = 16 };
enum { UNMAPPED_USER = 65534 }; /* what a user namespace calls every user that it does not know */

uint64_t host_kernel(void)
{
    char id[64] = "";
    if (!file_read_text("/proc/sys/kernel/random/boot_id", id, sizeof id))
        gethostname(id, sizeof id);
    return hash_bytes(id, sizeof id) | 1;
}

uint64_t host_id(void)
{
    struct stat network = {0};
    stat("/proc/thread-self/ns/net", &network);
    return hash_pair(host_kernel(), network.st_ino) | 1;
}

/* Hosts that can talk to each other have different addresses, whatever else they share. */
uint64_t host_fingerprint(void)
{
    union net_address addresses[MOST_ADDRESSES];
    uint64_t id = host_id();
    int count = interfaces_list_routable(0, addresses, MOST_ADDRESSES);
    for (int i = 0; i < count; i++)
        id = hash_pair(id, hash_bytes(&addresses[i], net_size(&addresses[i]))) | 1;
    return id;
}

/* Each line of the map is a range: its first id inside, its first id outside, and its length. A
 * kernel without user namespaces has no map. */
static uint64_t map_user(uint64_t user, bool is_outward, uint64_t if_unmapped)
{
    char map[1024];
    if (!file_read_text("/proc/self/uid_map", map, sizeof map))
        return user;
    for (char *at = map;;) {
        uint64_t inside = strtoull(at, &at, 10);
        uint64_t outside = strtoull(at, &at, 10);
        uint64_t length = strtoull(at, &at, 10);
        uint64_t offset = user - (is_outward ? inside : outside);
        if (length == 0)
            return if_unmapped;
        if (offset < length)
            return (is_outward ? outside : inside) + offset;
    }
}

uint64_t host_user(void)
{
    return map_user(geteuid(), true, geteuid());
}

uid_t host_user_inside(uint64_t outside)
{
    return (uid_t)map_user(outside, false, UNMAPPED_USER);
}

bool host_is_our_user(uid_t user)
{
    char map[64];
    return user == geteuid() &&
           (user != UNMAPPED_USER ||
            (file_read_text("/proc/self/uid_map", map, sizeof map) && strstr(map, " 4294967295")));
}

bool host_kernel_is_at_least(unsigned major, unsigned minor)
{
    struct utsname system;
    char wanted[32];
    snprintf(wanted, sizeof wanted, "%u.%u", major, minor);
    return uname(&system) == 0 && strverscmp(system.release, wanted) >= 0;
}
