/* Numbers that tell processes whether they are near each other. Neither is 0. */
#pragma once

#include <stdint.h>

/* The same for all that share this kernel, and so its cores. */
uint64_t host_kernel(void);
/* The same for all that share its loopback interface and abstract sockets too. */
uint64_t host_id(void);

static inline uint64_t host_place(void)
{
    return host_id();
}
