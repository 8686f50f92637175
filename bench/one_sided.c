/* put, get and atomic: rank 0 operates on a window of rank 1's. And allreduce, of doubles. */
#include "bench.h"
#include "operation.h"

#include <parcel/collective.h>
#include <parcel/rma.h>
#include <stdlib.h>

static struct bench *bench;
static parcel_error error;
static parcel_team *team;
static parcel_remote *remote;
static unsigned char *mine, *sums;
static uint64_t additions;

static void check(int status)
{
    if (unlikely(status < 0))
        bench_check(bench, status, &error);
}

static void put(size_t size, size_t offset)
{
    /* As in a stream, only what is worth it is lent. */
    static const parcel_completion lent = {.release = free};
    check(size <= LARGEST_BODY
              ? parcel_rma_put(remote, offset, mine, size, PATIENCE_MS, &error)
              : parcel_rma_put_pages(
                    remote,
                    &(parcel_transfer){&(parcel_page){mine, size, offset}, 1, .completion = lent},
                    PATIENCE_MS, &error));
}

static void get(size_t size, size_t offset)
{
    check(parcel_rma_get(remote, offset, mine + offset, size, PATIENCE_MS, &error));
}

static void add(size_t size, size_t offset)
{
    (void)size;
    additions++;
    check(parcel_rma_atomic(
        remote, &(parcel_atomic){PARCEL_FETCH_ADD, offset, 1, .result = (void *)(mine + offset)},
        PATIENCE_MS, &error));
}

static void flush(void)
{
    check(parcel_remote_flush(remote, PATIENCE_MS, &error));
}

static void allreduce(size_t size, size_t offset)
{
    static const parcel_reduction sum = {.type = PARCEL_DOUBLE, .op = PARCEL_SUM};
    check(parcel_allreduce(team, mine + offset, sums, size / sizeof(double), &sum, NULL,
                           PATIENCE_MS, &error));
}

static void do_nothing(void)
{
}

static uint64_t agree(uint64_t value)
{
    check(parcel_broadcast(team, &value, sizeof value, 0, NULL, PARCEL_FOREVER, &error));
    return value;
}

static void verify_window(size_t size)
{
    uint64_t total = 0;
    if (bench->settings.test == TEST_ATOMIC) {
        get(LEAST_WINDOW, 0);
    } else {
        pattern_fill(mine, size, size);
        put(size, 0);
        flush();
        memset(mine, 0, size);
        get(size, 0);
    }
    flush();
    for (size_t i = 0; i < LEAST_WINDOW / sizeof total; i++)
        total += ((const uint64_t *)(const void *)mine)[i];
    if (bench->settings.test == TEST_ATOMIC ? total != additions : !pattern_holds(mine, size, size))
        bench_fail(bench, "the window does not hold what was written");
}

static void verify_sums(size_t size)
{
    for (size_t i = 0; i < size / sizeof(double); i++)
        if (((const double *)(const void *)sums)[i] != (double)(i * parcel_team_size(team)))
            bench_fail(bench, "sum %zu is wrong", i);
}

/* The library allocates and shares it, as MPI_Win_allocate does, unless the heap is asked for. */
static void *open_window(size_t size)
{
    void *memory =
        bench->settings.names_heap ? memset(bench_take_memory(bench, size), 0, size) : NULL;
    parcel_window *window = NULL;
    check(parcel_window_expose(bench->port,
                               &(parcel_window_spec){memory, size,
                                                     .access = PARCEL_RMA_READ | PARCEL_RMA_WRITE |
                                                               PARCEL_RMA_ATOMIC |
                                                               (memory ? 0 : PARCEL_RMA_SHARED)},
                               &window, &error));
    parcel_rkey rkey = parcel_window_rkey(window);
    memset(parcel_window_memory(window), 0, size);
    check(parcel_broadcast(team, &rkey, sizeof rkey, 1, NULL, PATIENCE_MS, &error));
    check(parcel_remote_open(bench->port, 1, 0, &rkey, &remote, &error));
    return memory;
}

void one_sided_run(struct bench *given)
{
    static void (*const starts[])(size_t, size_t) = {
        [TEST_PUT] = put, [TEST_GET] = get, [TEST_ATOMIC] = add, [TEST_ALLREDUCE] = allreduce};
    const struct settings *settings = &given->settings;
    bool reduces = settings->test == TEST_ALLREDUCE;
    size_t size = operations_window(settings);
    bench = given;
    (reduces ? bench_start : bench_start_pair)(bench);
    check(parcel_team_of_job(bench->port, &team, PATIENCE_MS, &error));
    mine = bench_take_memory(bench, size);
    for (size_t i = 0; i < size / sizeof(double); i++)
        ((double *)(void *)mine)[i] = (double)i;
    sums = reduces ? memset(bench_take_memory(bench, size), 0, size) : open_window(size);
    struct operations operations = {settings, starts[settings->test], reduces ? do_nothing : flush,
                                    agree, .takes_part = reduces || bench->rank == 0};
    for (size_t index = 0; index < settings->size_count; index++) {
        struct result result = bench_result(bench);
        operations_measure(&operations, settings->sizes[index], &result);
        if (settings->verify && operations.takes_part)
            (reduces ? verify_sums : verify_window)(result.size);
        if (bench->rank == 0)
            results_print(settings, &result, index == 0);
    }
    agree(0);
    bench_drain(bench);
    bench_give_memory(bench, mine);
    bench_give_memory(bench, sums);
}
