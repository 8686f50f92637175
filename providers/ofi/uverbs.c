/* Asks the kernel whether this process can send through an RDMA device that it holds open.
 *
 * librdmacm opens each device once, so a child of fork gets its parent's. A software device's
 * doorbell is a write, which the kernel allows only under the credentials that opened it. Set-up
 * then succeeds, and nothing is sent. */
#include "ofi/setup.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_device(const char *link)
{
    static const char prefix[] = "/dev/infiniband/uverbs";
    char target[sizeof prefix] = "";
    return readlink(link, target, sizeof target - 1) > 0 && strcmp(target, prefix) == 0;
}

/* Nothing tells which are libfabric's. */
static bool are_all_inherited(void)
{
    glob_t links = {0};
    size_t devices = 0;
    size_t inherited = 0;
    glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++) {
        if (!is_device(links.gl_pathv[i]))
            continue;
        devices++;
        int descriptor = (int)strtol(strrchr(links.gl_pathv[i], '/') + 1, NULL, 10);
        /* The kernel checks who opened the file before it finds the command too short. */
        inherited += write(descriptor, "", 0) < 0 && errno == EACCES;
    }
    globfree(&links);
    return devices > 0 && inherited == devices;
}

/* Only a software device has a parent interface. */
bool uverbs_is_doorbell_refused(const char *device)
{
    char parent[256];
    snprintf(parent, sizeof parent, "/sys/class/infiniband/%s/parent", device);
    return access(parent, F_OK) == 0 && are_all_inherited();
}
