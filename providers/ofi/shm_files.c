/* A file's name holds its owner's pid namespace and pid, so that anyone can tell when
 * it is stale. */
#include "ofi/shm_files.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns the length written. */
static size_t write_prefix(char *name, size_t size)
{
    struct stat namespace = {0};
    stat("/proc/self/ns/pid", &namespace);
    return (size_t)snprintf(name, size, "parcel-%ju-", (uintmax_t) namespace.st_ino);
}

void shm_files_name(char *name, size_t size, uint64_t unique)
{
    size_t length = write_prefix(name, size);
    snprintf(name + length, size - length, "%d-%016" PRIx64, (int)getpid(), unique);
}

void shm_files_sweep(void)
{
    char prefix[40];
    size_t length = write_prefix(prefix, sizeof prefix);
    DIR *directory = opendir("/dev/shm");
    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory)) != NULL;) {
        long pid = strncmp(entry->d_name, prefix, length) == 0
                       ? strtol(entry->d_name + length, NULL, 10)
                       : 0;
        if (pid > 0 && kill((pid_t)pid, 0) != 0 && errno == ESRCH)
            unlinkat(dirfd(directory), entry->d_name, 0);
    }
    closedir(directory);
}
