/* What parcel-bench's tests share. They reach the library through its public headers alone. */
#pragma once

#include "base/util.h"
#include "results.h"

#include <parcel/parcel.h>
#include <stdatomic.h>

/* The longest that anything may take with no progress before the run counts as failed. */
enum { PATIENCE_MS = 120000 };

/* A larger payload is a chunk. */
enum { LARGEST_BODY = 2048 };

struct bench {
    struct settings settings;
    parcel_port *port;
    parcel_peer rank;
    bool has_pollers;
    char provider[64], fabric[192];
};

/* Each calls bench_start. */
void pair_run(struct bench *bench);
void soak_run(struct bench *bench);
void idle_run(struct bench *bench);
void call_run(struct bench *bench);
void mixed_run(struct bench *bench);
void flow_run(struct bench *bench);
void updates_run(struct bench *bench);
void threads_run(struct bench *bench);
void contend_run(struct bench *bench);
void alltoall_run(struct bench *bench);
void one_sided_run(struct bench *given);

void bench_start(struct bench *bench);
/* The same, for a test that needs two ranks. */
void bench_start_pair(struct bench *bench);
_Noreturn void bench_fail(const struct bench *bench, const char *format, ...) PRINTF_LIKE(2, 3);
/* `error` may be NULL. */
void bench_check(const struct bench *bench, int status, const parcel_error *error);
/* Makes progress until the condition holds, and fails if the port falls silent first. */
void bench_await(const struct bench *bench, bool (*until)(void *arg), void *arg, const char *what);
void bench_drain(const struct bench *bench);
/* Rank 0's value, on every rank, so that all choose the same rounds. */
uint64_t bench_agree(const struct bench *bench, uint64_t value);
/* Runs `work` on --threads threads, this one among them. */
void bench_in_threads(const struct bench *bench, void (*work)(void *arg, unsigned thread),
                      void *arg);

/* From the heap or the pool, as --memory says. */
void *bench_take_memory(const struct bench *bench, size_t size);
void bench_give_memory(const struct bench *bench, void *memory);
struct result bench_result(const struct bench *bench);
