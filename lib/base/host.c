/* Host names will not do, since containers on one kernel each have their own. */
#include "base/host.h"

#include "base/files.h"
#include "base/hash.h"

#include <sys/stat.h>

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
