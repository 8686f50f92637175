/* Learns from the kernel when addresses lose their pages: by munmap, mremap, madvise, brk or a new
 * mapping, whoever makes the call. It uses userfaultfd, and so patches nothing.
 *
 * A mapping can have only one userfaultfd, so all ports of a process share this. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct unmaps;

/* NULL if the kernel cannot tell of every change, or will not. */
struct unmaps *unmaps_open(void);
/* NULL is ignored. */
void unmaps_close(struct unmaps *unmaps);

/* False unless it is all private and anonymous. Any other can lose its pages through its file. */
bool unmaps_watch(struct unmaps *unmaps, uintptr_t base, size_t size);

typedef void unmaps_visitor(void *arg, uintptr_t start, uintptr_t end);
/* Visits the ranges that have changed since the `seen`th, and moves that on. If too many have, it
 * visits all of memory. False if a change is under way, and so may be missing. */
bool unmaps_catch_up(struct unmaps *unmaps, uint64_t *seen, unmaps_visitor *visit, void *arg);
/* Whether a change that has been visited could still take effect. That matters only for memory
 * which the caller does not own. */
bool unmaps_may_be_dropping(const struct unmaps *unmaps, uintptr_t base, size_t size);
