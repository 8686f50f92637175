/* Reads a process's place from /proc. */
#include "base/host.h"

#include "base/files.h"
#include "base/hash.h"
#include "base/interfaces.h"

#include <stdlib.h>
#include <sys/stat.h>

enum { MOST_ADDRESSES = 16 };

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

/* Each line of the map is a range: its first id inside, its first id outside, and its length. */
uint64_t host_user(void)
{
    char map[1024];
    uint64_t user = geteuid();
    file_read_text("/proc/self/uid_map", map, sizeof map);
    for (char *at = map;;) {
        uint64_t inside = strtoull(at, &at, 10);
        uint64_t outside = strtoull(at, &at, 10);
        uint64_t length = strtoull(at, &at, 10);
        if (length == 0)
            return user;
        if (user >= inside && user - inside < length)
            return outside + (user - inside);
    }
}
