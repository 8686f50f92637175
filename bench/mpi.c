/* parcel-bench's pingpong and stream, on MPI. The flags and the output are the same. */
#include "results.h"

#include "base/clock.h"
#include "mpi_many.h"
#include "pattern.h"

#include <mpi.h>
#include <stdlib.h>

enum { PAYLOAD, LOAD };

static const char usage[] =
    "usage: mpiexec -n 2 parcel-bench-MPI TEST [FLAG...]\n"
    "The tests are pingpong, stream, threads, alltoall, put, get, atomic and allreduce.\n"
    "The flags are parcel-bench's.\n";

static struct settings settings;
static int rank;
static unsigned char *buffers[2][MAX_WINDOW]; /* to send from, and to receive into */
static unsigned char *load;
static uint32_t *samples;

static void check(const void *bytes, int size, uint64_t seed)
{
    if (settings.verify && !pattern_holds(bytes, (size_t)size, seed))
        tool_fail(1, "a message arrived damaged");
}

/* Waits for a message while the load goes on. requests[0] is the message's. The load's sends are
 * synchronous, as libparcel's are: eager ones would pile up at the receiver without bound. */
static void receive_under_load(int size, MPI_Request *requests)
{
    MPI_Irecv(buffers[1][0], size, MPI_BYTE, 1 - rank, PAYLOAD, MPI_COMM_WORLD, requests);
    for (int index = 1; index != 0;) {
        for (MPI_Request *next = requests + 1; next <= requests + LOAD_IN_FLIGHT; next++) {
            if (*next == MPI_REQUEST_NULL && rank == 0)
                MPI_Issend(load, (int)settings.load, MPI_BYTE, 1, LOAD, MPI_COMM_WORLD, next);
            else if (*next == MPI_REQUEST_NULL)
                MPI_Irecv(load, (int)settings.load, MPI_BYTE, 0, LOAD, MPI_COMM_WORLD, next);
        }
        MPI_Waitany(1 + LOAD_IN_FLIGHT, requests, &index, MPI_STATUS_IGNORE);
    }
}

/* Rank 0 sends one empty message for each receive that rank 1 may have posted. */
static void end_load(MPI_Request *requests)
{
    MPI_Status status;
    int empty = 0;
    for (int index = 1, size = 0; index <= LOAD_IN_FLIGHT; index++) {
        bool is_posted = requests[index] != MPI_REQUEST_NULL;
        MPI_Wait(&requests[index], &status);
        if (rank == 0)
            MPI_Send(load, 0, MPI_BYTE, 1, LOAD, MPI_COMM_WORLD);
        else if (is_posted && MPI_Get_count(&status, MPI_BYTE, &size) == MPI_SUCCESS)
            empty += size == 0;
    }
    for (int size = 0; rank == 1 && empty < LOAD_IN_FLIGHT; empty += size == 0) {
        MPI_Recv(load, (int)settings.load, MPI_BYTE, 0, LOAD, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &size);
    }
}

static void pingpong(int size, uint64_t iterations)
{
    MPI_Request requests[1 + LOAD_IN_FLIGHT];
    for (size_t i = 0; i < count_of(requests); i++)
        requests[i] = MPI_REQUEST_NULL;
    uint64_t last = clock_now();
    for (uint64_t step = 0; step < 2 * iterations; step++) {
        bool sends = (int)(step % 2) == rank;
        if (sends && settings.verify)
            pattern_fill(buffers[0][0], (size_t)size, step);
        if (sends)
            MPI_Send(buffers[0][0], size, MPI_BYTE, 1 - rank, PAYLOAD, MPI_COMM_WORLD);
        else if (load)
            receive_under_load(size, requests);
        else
            MPI_Recv(buffers[1][0], size, MPI_BYTE, 1 - rank, PAYLOAD, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        if (!sends)
            check(buffers[1][0], size, step);
        if (samples && step % 2)
            samples[step / 2] = results_lap(&last);
    }
    if (load)
        end_load(requests);
}

static void *buffer_for(uint64_t step)
{
    return buffers[rank][settings.verify && settings.window > 1 ? step % settings.window : 0];
}

static void stream_blocking(int size, uint64_t iterations)
{
    for (uint64_t step = 0; rank == 0 && step < iterations; step++) {
        if (settings.verify)
            pattern_fill(buffers[0][0], (size_t)size, step);
        MPI_Send(buffers[0][0], size, MPI_BYTE, 1, PAYLOAD, MPI_COMM_WORLD);
    }
    for (uint64_t step = 0; rank == 1 && step < iterations; step++) {
        MPI_Recv(buffers[1][0], size, MPI_BYTE, 0, PAYLOAD, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(buffers[1][0], size, step);
    }
}

static void stream_windowed(int size, uint64_t iterations)
{
    MPI_Request requests[MAX_WINDOW];
    uint64_t window = settings.window;
    for (uint64_t step = 0, slot = 0; step < iterations + window;
         step++, slot = slot + 1 < window ? slot + 1 : 0) {
        if (step >= window)
            MPI_Wait(&requests[slot], MPI_STATUS_IGNORE);
        if (step >= window && rank == 1)
            check(buffer_for(step), size, step - window);
        if (step < iterations && rank == 0 && settings.verify)
            pattern_fill(buffer_for(step), (size_t)size, step);
        if (step < iterations && rank == 0)
            MPI_Isend(buffer_for(step), size, MPI_BYTE, 1, PAYLOAD, MPI_COMM_WORLD,
                      &requests[slot]);
        else if (step < iterations)
            MPI_Irecv(buffer_for(step), size, MPI_BYTE, 0, PAYLOAD, MPI_COMM_WORLD,
                      &requests[slot]);
    }
}

/* As the OSU benchmarks do: a window of messages, and then an answer. */
static void stream_acknowledged(int size, uint64_t iterations)
{
    MPI_Request requests[MAX_WINDOW];
    MPI_Status statuses[MAX_WINDOW];
    for (uint64_t done = 0; done < iterations; done += settings.ack_every) {
        int count = (int)min_u64(iterations - done, settings.ack_every);
        for (int i = 0; i < count; i++)
            if (rank == 0)
                MPI_Isend(buffers[0][0], size, MPI_BYTE, 1, PAYLOAD, MPI_COMM_WORLD, &requests[i]);
            else
                MPI_Irecv(buffers[1][0], size, MPI_BYTE, 0, PAYLOAD, MPI_COMM_WORLD, &requests[i]);
        MPI_Waitall(count, requests, statuses);
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_BYTE, 1, PAYLOAD, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(NULL, 0, MPI_BYTE, 0, PAYLOAD, MPI_COMM_WORLD);
    }
}

/* Both ranks get rank 0's time, so that they choose the same rounds. */
static uint64_t run_round(void *size, uint64_t iterations)
{
    MPI_Barrier(MPI_COMM_WORLD);
    uint64_t took = clock_now();
    if (settings.test == TEST_PINGPONG) {
        pingpong((int)*(uint64_t *)size, iterations);
    } else {
        (settings.ack_every     ? stream_acknowledged
         : settings.window == 1 ? stream_blocking
                                : stream_windowed)((int)*(uint64_t *)size, iterations);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    took = clock_now() - took;
    MPI_Bcast(&took, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    return took;
}

static void *touched_memory(size_t size)
{
    void *memory = aligned_alloc(CACHE_LINE, round_up(size + 1, CACHE_LINE));
    if (!memory || size > INT32_MAX)
        tool_fail(1, "cannot have buffers of %zu bytes", size);
    return memset(memory, 1, size);
}

static void measure(size_t index)
{
    static uint32_t all_samples[MAX_SAMPLES];
    struct result result = {
        .provider = "mpi", .fabric = "none", .ranks = 2, .size = settings.sizes[index]};
    size_t count = settings.verify ? settings.window : 1;
    for (size_t i = 0; i < 2 * count; i++)
        buffers[i % 2][i / 2] = touched_memory(result.size);
    uint64_t iterations = settings_warm_up(&settings, run_round, &result.size);
    result.nanoseconds = run_round(&result.size, iterations);
    results_count(&result, iterations * (settings.test == TEST_PINGPONG ? 2 : 1), result.size);
    if (settings.test == TEST_PINGPONG) {
        result.samples_ns = samples = all_samples;
        result.sample_count = min_u64(iterations, MAX_SAMPLES);
        run_round(&result.size, result.sample_count);
        samples = NULL;
    }
    if (rank == 0)
        results_print(&settings, &result, index == 0);
    for (size_t i = 0; i < 2 * count; i++)
        free(buffers[i % 2][i / 2]);
}

int main(int argc, char **argv)
{
    int ranks = 0;
    settings_parse(&settings, argc, argv, usage);
    MPI_Init_thread(&argc, &argv, settings.threads > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE,
                    &(int){0});
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (settings.test >= TEST_THREADS) {
        (settings.test >= TEST_PUT ? one_sided_run : many_run)(&settings);
        return MPI_Finalize();
    }
    if (ranks != 2 || settings.test > TEST_STREAM)
        usage_exit(usage, false);
    load = settings.load ? touched_memory(settings.load) : NULL;
    for (size_t index = 0; index < settings.size_count; index++)
        measure(index);
    free(load);
    return MPI_Finalize();
}
