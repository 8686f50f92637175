/* Small things done with descriptors. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#ifndef F_SEAL_FUTURE_WRITE /* before glibc 2.30; a kernel before 5.1 refuses it */
#define F_SEAL_FUTURE_WRITE 0x10
#endif

/* These two ignore -1, keep errno, and undo close_on_fork. */
void close_if_open(int file);
/* Ends a connection even if a child process holds a copy of the socket. */
void hang_up(int socket);

/* Raises the soft limit on open files, if `count` more would take half of it. */
void files_make_room(size_t count);
/* Whether so many could be opened now. If not, errno says why. */
bool files_have_room(unsigned count);
/* A name for the same file that still holds after a chdir. Links in it are not followed. */
void file_absolute_path(const char *path, char absolute[PATH_MAX]);
/* Differs between two files, and is 0 if there is none. */
uint64_t file_identity(const char *path);
/* The start of a small file, with a NUL after it. */
bool file_read_text(const char *path, char *text, size_t size);

/* Leaves a shared mapping out of forked children, who could write to it, and out of core dumps,
 * which would write all of it. Returns `memory`. */
void *mapping_keep_to_process(void *memory, size_t size);
/* Maps a new file that is only in memory, has no name, and can never change its size.
 * NULL on failure, with errno set. */
void *shared_file_create(const char *label, size_t size, int *file);
