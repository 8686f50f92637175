/* Keeps the library's descriptors from a forked child. A child that lives on would otherwise hold
 * its parent's connections open, and so hide the parent's death. */
#pragma once

#include "base/list.h"

/* Has `descriptor` closed in every child of fork(). Returns it, ignores -1, and keeps errno.
 * It must then be closed by close_if_open or hang_up, and never by close. */
int close_on_fork(int descriptor);
/* Undoes that, for a descriptor that stays open. */
void keep_on_fork(int descriptor);
/* Closes any descriptor, so that a later user of its number does not lose it in a child. */
void close_and_forget(int descriptor);

/* These leave no moment at which another thread's child could inherit the result. It is
 * non-blocking, and is closed on exec too. */
int socket_closed_on_fork(int family, int type);
int accept_closed_on_fork(int listener);
int userfaultfd_closed_on_fork(int flags);

/* It is greater in a child than in its parent. An object that was made in another generation has
 * lost its descriptors and threads, and its locks may be held for good. */
unsigned fork_generation(void);

/* Lets an object mark itself as unusable in a child. `in_child` must be async-signal-safe. */
struct fork_hook {
    struct list node;
    void (*in_child)(struct fork_hook *hook);
};

void fork_hook_add(struct fork_hook *hook);
void fork_hook_remove(struct fork_hook *hook);
