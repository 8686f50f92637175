/* parcel-bench's updates test, on MPI: with one message for each update, or bucketed by hand. */
#include "results.h"

#include "base/clock.h"
#include "table.h"

#include <mpi.h>

enum { BUCKET = 1024, RECEIVES = 16, MOST_RANKS = 64 };

static const char usage[] =
    "usage: mpiexec -n N parcel-updates-MPI updates [--window 1] [--iters N] [--seconds S] "
    "[--json]\n"
    "With --window 1 each update is a message. Otherwise they go in buckets of 1,024.\n";

/* One half of a bucket fills while the other is being sent. */
static struct bucket {
    uint64_t words[2][BUCKET];
    int half, count;
    MPI_Request request;
} buckets[MOST_RANKS];
static uint64_t inboxes[RECEIVES][BUCKET];
static MPI_Request receives[RECEIVES];
static struct table table;
static int capacity, next_receive;
static uint64_t finished_senders; /* each ends with an empty message */

static void receive_all(void)
{
    for (;; next_receive = (next_receive + 1) % RECEIVES) {
        MPI_Status status;
        int has_come = 0, count = 0;
        MPI_Test(&receives[next_receive], &has_come, &status);
        if (!has_come)
            return;
        MPI_Get_count(&status, MPI_UINT64_T, &count);
        for (int i = 0; i < count; i++)
            table_apply(&table, inboxes[next_receive][i]);
        finished_senders += count == 0;
        MPI_Start(&receives[next_receive]);
    }
}

static void await_send(struct bucket *bucket)
{
    for (int is_sent = 0;
         MPI_Test(&bucket->request, &is_sent, MPI_STATUS_IGNORE) == MPI_SUCCESS && !is_sent;)
        receive_all();
}

static void send_bucket(uint64_t owner)
{
    struct bucket *bucket = &buckets[owner];
    await_send(bucket);
    MPI_Isend(bucket->words[bucket->half], bucket->count, MPI_UINT64_T, (int)owner, 0,
              MPI_COMM_WORLD, &bucket->request);
    bucket->half = !bucket->half;
    bucket->count = 0;
}

static uint64_t run_round(void *arg, uint64_t steps)
{
    (void)arg;
    uint64_t steps_per_poll = capacity == 1 ? RECEIVES : BUCKET;
    finished_senders = 1;
    MPI_Barrier(MPI_COMM_WORLD);
    uint64_t took = clock_now();
    for (uint64_t step = 0; step < steps; step++) {
        uint64_t word = table_word(table.rank, step);
        uint64_t owner = table_owner(&table, word);
        struct bucket *bucket = &buckets[owner];
        if (owner == table.rank)
            table_apply(&table, word);
        else
            bucket->words[bucket->half][bucket->count++] = word;
        if (bucket->count == capacity)
            send_bucket(owner);
        if ((step & (steps_per_poll - 1)) == 0)
            receive_all();
    }
    for (uint64_t owner = 0; owner < table.ranks; owner++) {
        if (buckets[owner].count > 0)
            send_bucket(owner);
        if (owner != table.rank)
            send_bucket(owner);
        await_send(&buckets[owner]);
    }
    while (finished_senders < table.ranks)
        receive_all();
    MPI_Barrier(MPI_COMM_WORLD);
    took = clock_now() - took;
    table_verify(&table, steps);
    MPI_Bcast(&took, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    return took;
}

int main(int argc, char **argv)
{
    struct settings settings;
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    settings_parse(&settings, argc, argv, usage);
    if (settings.test != TEST_UPDATES || ranks > MOST_RANKS)
        usage_exit(usage, false);
    table = table_create((uint64_t)rank, (uint64_t)ranks);
    capacity = settings.window == 1 ? 1 : BUCKET;
    for (int owner = 0; owner < ranks; owner++)
        buckets[owner].request = MPI_REQUEST_NULL;
    for (int i = 0; i < RECEIVES; i++) {
        MPI_Recv_init(inboxes[i], capacity, MPI_UINT64_T, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD,
                      &receives[i]);
        MPI_Start(&receives[i]);
    }
    struct result result = {.provider = "mpi", .fabric = "none", .ranks = table.ranks};
    uint64_t steps = settings_warm_up(&settings, run_round, NULL);
    result.nanoseconds = run_round(NULL, steps);
    results_count(&result, steps * table.ranks, sizeof(uint64_t));
    if (rank == 0)
        results_print(&settings, &result, true);
    for (int i = 0; i < RECEIVES; i++) {
        MPI_Cancel(&receives[i]);
        MPI_Wait(&receives[i], MPI_STATUS_IGNORE);
        MPI_Request_free(&receives[i]);
    }
    free(table.entries);
    return MPI_Finalize();
}
