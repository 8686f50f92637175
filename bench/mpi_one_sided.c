/* put, get, atomic and allreduce, on MPI: a window from MPI_Win_allocate, under a shared lock. */
#include "mpi_many.h"

#include "operation.h"

#include <mpi.h>
#include <stdlib.h>

static MPI_Win window;
static unsigned char *mine, *sums;

static void put(size_t size, size_t offset)
{
    MPI_Put(mine, (int)size, MPI_BYTE, 1, (MPI_Aint)offset, (int)size, MPI_BYTE, window);
}

static void get(size_t size, size_t offset)
{
    MPI_Get(mine + offset, (int)size, MPI_BYTE, 1, (MPI_Aint)offset, (int)size, MPI_BYTE, window);
}

static void add(size_t size, size_t offset)
{
    static const uint64_t one = 1;
    (void)size;
    MPI_Fetch_and_op(&one, mine + offset, MPI_UINT64_T, 1, (MPI_Aint)offset, MPI_SUM, window);
}

static void flush(void)
{
    MPI_Win_flush(1, window);
}

static void allreduce(size_t size, size_t offset)
{
    MPI_Allreduce(mine + offset, sums, (int)(size / sizeof(double)), MPI_DOUBLE, MPI_SUM,
                  MPI_COMM_WORLD);
}

static void do_nothing(void)
{
}

static uint64_t agree(uint64_t value)
{
    MPI_Bcast(&value, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    return value;
}

void one_sided_run(const struct settings *settings)
{
    static void (*const starts[])(size_t, size_t) = {
        [TEST_PUT] = put, [TEST_GET] = get, [TEST_ATOMIC] = add, [TEST_ALLREDUCE] = allreduce};
    bool reduces = settings->test == TEST_ALLREDUCE;
    size_t size = operations_window(settings);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    mine = aligned_alloc(CACHE_LINE, size);
    for (size_t i = 0; i < size / sizeof(double); i++)
        ((double *)(void *)mine)[i] = (double)i;
    if (reduces) {
        sums = aligned_alloc(CACHE_LINE, size);
    } else {
        MPI_Win_allocate((MPI_Aint)size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &sums, &window);
        MPI_Win_lock_all(0, window);
    }
    memset(sums, 0, size);
    struct operations operations = {settings, starts[settings->test], reduces ? do_nothing : flush,
                                    agree, .takes_part = reduces || rank == 0};
    for (size_t index = 0; index < settings->size_count; index++) {
        struct result result = {.provider = "mpi", .fabric = "none", .ranks = (size_t)ranks};
        operations_measure(&operations, settings->sizes[index], &result);
        if (rank == 0)
            results_print(settings, &result, index == 0);
    }
    free(mine);
    if (reduces) {
        free(sums);
        return;
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}
