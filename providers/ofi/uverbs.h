/* Whether this process can send through an RDMA device that it holds open. */
#pragma once

#include <stdbool.h>

/* librdmacm opens each device once, so a child of fork gets its parent's. A software device's
 * doorbell is a write, which the kernel allows only under the credentials that opened it. Set-up
 * then succeeds, and nothing is sent. Ask once libfabric has listed the devices. */
bool uverbs_is_doorbell_refused(const char *device);
