/* threads and alltoall, on MPI. Each thread has a communicator of its own. */
#include "mpi_many.h"

#include "footprint.h"

#include <mpi.h>
#include <pthread.h>

enum { BURST = 64 };

static const struct settings *settings;
static int rank, ranks, size;
static uint64_t steps;
static MPI_Comm communicators[MAX_THREADS];

static void *stream(void *communicator)
{
    MPI_Request requests[2 * BURST];
    MPI_Status statuses[2 * BURST];
    char *buffers = calloc(BURST + 1, (size_t)size + 1);
    for (uint64_t sent = 0; sent < steps; sent += BURST) {
        int count = (int)min_u64(steps - sent, BURST);
        for (int i = 0; i < count; i++)
            MPI_Irecv(buffers + (size_t)(i + 1) * (size_t)size, size, MPI_BYTE,
                      (rank + ranks - 1) % ranks, 0, *(MPI_Comm *)communicator, &requests[i]);
        for (int i = 0; i < count; i++)
            MPI_Isend(buffers, size, MPI_BYTE, (rank + 1) % ranks, 0, *(MPI_Comm *)communicator,
                      &requests[count + i]);
        MPI_Waitall(2 * count, requests, statuses);
    }
    free(buffers);
    return NULL;
}

static void stream_in_threads(void)
{
    pthread_t threads[MAX_THREADS] = {0};
    for (uint64_t i = 1; i < settings->threads; i++)
        pthread_create(&threads[i], NULL, stream, &communicators[i]);
    stream(communicators);
    for (uint64_t i = 1; i < settings->threads; i++)
        pthread_join(threads[i], NULL);
}

static void exchange_with_all(void)
{
    char *buffers = calloc(2 * (size_t)ranks, (size_t)size + 1);
    for (uint64_t step = 0; step < steps; step++)
        MPI_Alltoall(buffers, size, MPI_BYTE, buffers + (size_t)ranks * (size_t)size, size,
                     MPI_BYTE, MPI_COMM_WORLD);
    free(buffers);
}

static uint64_t run_round(void *arg, uint64_t iterations)
{
    (void)arg;
    steps = iterations;
    MPI_Barrier(MPI_COMM_WORLD);
    uint64_t took = clock_now();
    (settings->test == TEST_THREADS ? stream_in_threads : exchange_with_all)();
    MPI_Barrier(MPI_COMM_WORLD);
    took = clock_now() - took;
    MPI_Bcast(&took, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    return took;
}

void many_run(const struct settings *given)
{
    settings = given;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (uint64_t i = 0; i < settings->threads; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);
    uint64_t per_step = (uint64_t)ranks *
                        (settings->test == TEST_THREADS ? settings->threads : (uint64_t)ranks - 1);
    for (size_t index = 0; index < settings->size_count; index++) {
        struct result result = {.provider = "mpi", .fabric = "none", .ranks = (size_t)ranks};
        size = (int)min_u64(settings->sizes[index], INT32_MAX);
        uint64_t iterations = settings_warm_up(settings, run_round, NULL);
        result.nanoseconds = run_round(NULL, iterations);
        results_count(&result, iterations * per_step, (uint64_t)size);
        results_add_footprint(&result);
        if (rank == 0)
            results_print(settings, &result, index == 0);
    }
}
