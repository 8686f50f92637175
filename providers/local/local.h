/* The same-host link: rings in shared memory, with no lock between processes. */
#pragma once

#include "link.h"

struct local_request {
    size_t packet_size, read_size; /* or 0 for the usual */
    bool may_use_cma;              /* the kernel's cross-memory attach: process_vm_readv */
    /* The memory that peers may map, and the file that it is a mapping of; or -1. */
    int pool_file;
    const void *pool_base;
    size_t pool_size;
};

/* Opens `count` links, or none. The pool's file must outlast them. */
int local_open(const struct local_request *request, struct link **links, size_t count,
               parcel_error *error);
