/* The same-host link: rings in shared memory, with no lock between processes. */
#pragma once

#include "local/request.h"

/* Opens `count` links, or none. The pool's file must outlast them. */
int local_open(const struct local_request *request, struct link **links, size_t count,
               parcel_error *error);
