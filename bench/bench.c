/* Failure, waiting, threads and memory for parcel-bench's tests. */
#include "bench.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

void bench_fail(const struct bench *bench, const char *format, ...)
{
    char text[640];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (bench->port && parcel_ranks(bench->port) > 0)
        fprintf(stderr, "parcel-bench: rank %" PRIu64 ": %s\n", parcel_rank(bench->port), text);
    else
        fprintf(stderr, "parcel-bench: %s\n", text);
    _exit(1); /* other threads may be inside the library */
}

void bench_check(const struct bench *bench, int status, const parcel_error *error)
{
    if (status < 0)
        bench_fail(bench, "%s", error ? error->text : parcel_strerror(status));
}

static void on_event(const parcel_event *event, void *bench)
{
    if (event->error)
        bench_fail(bench, "%s", event->error->text);
}

static _Atomic uint64_t agreed;

static void on_agreement(parcel *p, void *arg)
{
    (void)arg;
    agreed = *(const uint64_t *)parcel_body(p);
}

uint64_t bench_agree(const struct bench *bench, uint64_t value)
{
    parcel_error error;
    bench_drain(bench);
    for (parcel_peer to = 0; bench->rank == 0 && to < parcel_ranks(bench->port); to++)
        bench_check(bench,
                    parcel_send_wait(bench->port, to, parcel_action_named("agree"), &value,
                                     sizeof value, PATIENCE_MS, &error),
                    &error);
    bench_drain(bench);
    return agreed;
}

void bench_start(struct bench *bench)
{
    parcel_error error;
    bench_check(bench, parcel_on(bench->port, parcel_action_named("agree"), on_agreement, NULL),
                NULL);
    bench_check(bench, parcel_watch(bench->port, on_event, bench), NULL);
    bench_check(bench, parcel_start(bench->port, PATIENCE_MS, &error), &error);
    bench->rank = parcel_rank(bench->port);
    /* No handler of ours may run before the rank is known. */
    bench_check(bench, parcel_barrier(bench->port, PATIENCE_MS, &error), &error);
    parcel_get(bench->port, "provider", bench->provider, sizeof bench->provider);
    parcel_get(bench->port, "fabric", bench->fabric, sizeof bench->fabric);
}

void bench_start_pair(struct bench *bench)
{
    bench_start(bench);
    if (parcel_ranks(bench->port) != 2)
        bench_fail(bench, "%s needs 2 ranks, and this job has %zu", bench->settings.test_name,
                   parcel_ranks(bench->port));
}

void bench_await(const struct bench *bench, bool (*until)(void *arg), void *arg, const char *what)
{
    uint64_t earlier = UINT64_MAX;
    uint64_t packets = 0;
    while (parcel_wait(bench->port, until, arg, PATIENCE_MS / 2, NULL) < 0) {
        parcel_counter(bench->port, "packets_received", &packets);
        if (packets == earlier)
            bench_fail(bench, "timed out waiting for %s", what);
        earlier = packets;
    }
}

void bench_drain(const struct bench *bench)
{
    parcel_error error;
    bench_check(bench, parcel_drain(bench->port, PATIENCE_MS, &error), &error);
}

struct worker {
    pthread_t thread;
    unsigned index;
    void (*work)(void *arg, unsigned thread);
    void *arg;
};

static void *run_worker(void *arg)
{
    struct worker *worker = arg;
    worker->work(worker->arg, worker->index);
    return NULL;
}

void bench_in_threads(const struct bench *bench, void (*work)(void *arg, unsigned thread),
                      void *arg)
{
    struct worker workers[MAX_THREADS];
    unsigned count = (unsigned)bench->settings.threads;
    for (unsigned i = 1; i < count; i++) {
        workers[i] = (struct worker){.index = i, .work = work, .arg = arg};
        if (pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]) != 0)
            bench_fail(bench, "cannot start a thread");
    }
    work(arg, 0);
    for (unsigned i = 1; i < count; i++)
        pthread_join(workers[i].thread, NULL);
}

void *bench_take_memory(const struct bench *bench, size_t size)
{
    bool from_pool = bench->settings.pool_memory;
    void *memory = from_pool ? parcel_alloc(bench->port, size)
                             : aligned_alloc(CACHE_LINE, round_up(size + 1, CACHE_LINE));
    if (!memory)
        bench_fail(bench, "cannot allocate %zu bytes%s", size,
                   from_pool ? " from the pool: raise PARCEL_POOL_MAX" : "");
    return memory;
}

void bench_give_memory(const struct bench *bench, void *memory)
{
    if (bench->settings.pool_memory)
        parcel_free(bench->port, memory);
    else
        free(memory);
}

struct result bench_result(const struct bench *bench)
{
    return (struct result){
        .provider = bench->provider, .fabric = bench->fabric, .ranks = parcel_ranks(bench->port)};
}
