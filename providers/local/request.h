/* What a local link is opened with. */
#pragma once

#include "link.h"

struct local_request {
    size_t packet_size, read_size; /* or 0 for the usual */
    bool may_use_cma;              /* with process_vm_readv and process_vm_writev */
    /* The memory that peers may map, and the file that it is a mapping of; or -1. */
    int pool_file;
    const void *pool_base;
    size_t pool_size;
};
