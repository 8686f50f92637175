/* Whether this process can use the RDMA devices that it holds open. */
#pragma once

#include <stdbool.h>

/* librdmacm opens each device once and for all, so a child of fork gets its parent's. Set-up then
 * succeeds, and nothing that is sent arrives. Ask once libfabric has listed the devices. */
bool uverbs_are_all_inherited(void);
