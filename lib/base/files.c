/* Thin wrappers of system calls. */
#include "base/files.h"

#include "base/fork.h"
#include "base/hash.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

void close_if_open(int file)
{
    int cause = errno;
    if (file >= 0)
        close_and_forget(file);
    errno = cause;
}

void hang_up(int socket)
{
    if (socket >= 0)
        shutdown(socket, SHUT_RDWR);
    close_if_open(socket);
}

bool files_have_room(unsigned count)
{
    int files[8];
    unsigned opened = 0;
    while (opened < count && opened < sizeof files / sizeof *files &&
           (files[opened] = eventfd(0, EFD_CLOEXEC)) >= 0)
        opened++;
    for (unsigned i = 0; i < opened; i++)
        close_if_open(files[i]);
    return opened == count;
}

void file_absolute_path(const char *path, char absolute[PATH_MAX])
{
    char here[PATH_MAX];
    const char *rest = strncmp(path, "./", 2) == 0 ? path + 2 : path;
    if (path[0] == '/' || path[0] == '\0' || !getcwd(here, sizeof here) ||
        snprintf(absolute, PATH_MAX, "%s/%s", here[1] ? here : "", rest) >= PATH_MAX)
        snprintf(absolute, PATH_MAX, "%s", path);
}

uint64_t file_identity(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 ? hash_pair(file.st_dev, file.st_ino) : 0;
}

bool file_read_text(const char *path, char *text, size_t size)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = file >= 0 ? read(file, text, size - 1) : -1;
    close_if_open(file);
    text[got > 0 ? got : 0] = '\0';
    return got > 0;
}

void *mapping_keep_to_process(void *memory, size_t size)
{
    madvise(memory, size, MADV_DONTFORK);
    madvise(memory, size, MADV_DONTDUMP);
    return memory;
}

void *shared_file_create(const char *label, size_t size, int *file)
{
    struct rlimit largest;
    /* Growing a file past the limit would raise SIGXFSZ. */
    bool is_allowed = getrlimit(RLIMIT_FSIZE, &largest) != 0 || size <= largest.rlim_cur;
    errno = EFBIG;
    *file = is_allowed ? close_on_fork(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING)) : -1;
    void *memory = *file >= 0 && ftruncate(*file, (off_t)size) == 0 &&
                           fcntl(*file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0
                       ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *file, 0)
                       : MAP_FAILED;
    if (memory != MAP_FAILED)
        return mapping_keep_to_process(memory, size);
    close_if_open(*file);
    *file = -1;
    return NULL;
}

void files_make_room(size_t count)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0 || count < files.rlim_cur / 2)
        return;
    files.rlim_cur = min_u64(files.rlim_cur + count, files.rlim_max);
    setrlimit(RLIMIT_NOFILE, &files);
}
