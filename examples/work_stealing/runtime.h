/* A small task runtime on libparcel: futures, several workers on each rank, and work stealing. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct runtime;

struct future {
    atomic_bool is_ready;
    uint64_t value;
};

typedef uint64_t task_function(struct runtime *runtime, const void *argument, size_t size);

/* Starts this rank's workers, the calling thread being one. Every rank gives the same function.
 * Like the rest of this runtime, it ends the process if anything fails. */
struct runtime *runtime_start(task_function *function, unsigned workers);
bool runtime_is_first_rank(const struct runtime *runtime);

/* Runs the function on a copy of the argument, on whichever rank gets to it first. */
void runtime_spawn(struct runtime *runtime, struct future *future, const void *argument,
                   size_t size);
/* Runs other tasks until the future is ready. */
uint64_t runtime_get(struct runtime *runtime, struct future *future);

/* The first rank ends the job by calling this; the others work in it until then.
 * Returns how many tasks this rank stole. */
uint64_t runtime_finish(struct runtime *runtime);
