/* Numbers that tell processes whether they are near each other. They are what a process can see by
 * itself, and so may be wrong; boot/hosts.c tests them within a job. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The same for all that share a kernel, and so its cores. It is not 0, and nor are the next two. */
uint64_t host_kernel(void);
/* The same for all that share its loopback interface and abstract sockets too. */
uint64_t host_id(void);
/* host_id with the host's addresses mixed in, which tells clones of one virtual machine apart. It
 * changes when they do. */
uint64_t host_fingerprint(void);
/* The effective user, as it is known outside this process's user namespace. */
uint64_t host_user(void);
/* The reverse: what the kernel calls such a user when it speaks to this process. */
uid_t host_user_inside(uint64_t outside);
/* Whether an id from the kernel can mean nobody but this process's user. */
bool host_is_our_user(uid_t user);

bool host_kernel_is_at_least(unsigned major, unsigned minor);
