/* Names the files of libfabric's shm endpoints, and clears away those of killed processes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* `unique` keeps apart the endpoints of one process, and of containers that share /dev/shm. */
void shm_files_name(char *name, size_t size, uint64_t unique);
/* Removes the files whose owner was in this pid namespace and is gone. */
void shm_files_sweep(void);
