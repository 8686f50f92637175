/* Heat spreading over a square plate, split among the ranks by rows. Each step, a rank lends its
 * edge rows to its neighbours, which fetch them straight into their halos.
 *
 *     parcel-run -n 4 heat SIDE STEPS
 *
 * It prints a hash of every bit of the result, which is the same for any number of ranks. */
#include <inttypes.h>
#include <parcel/parcel.h>
#include <stdlib.h>
#include <string.h>

enum { EDGE, HASH };
enum { PATIENCE_MS = 120000 };

/* Rows 1 to `rows` are this rank's, and the two beyond are halos. Steps use the grids in turn. */
static struct plate {
    size_t side, first, rows;
    double *grids[2];
    int awaited[2]; /* for each grid: edges not yet fetched, by us or from us */
    uint64_t hash;
} plate;
static parcel_port *port;
static parcel_error error;

static void check(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "heat: %s\n", error.code == status ? error.text : parcel_strerror(status));
    exit(1);
}

static double *row_of(size_t grid, size_t row)
{
    return plate.grids[grid] + row * plate.side;
}

static void on_moved(const parcel_error *failure, void *awaited)
{
    if (failure)
        error = *failure;
    check(failure ? failure->code : 0);
    --*(int *)awaited;
}

/* A neighbour can be one step ahead at most, so the halo that it fills is not in use. */
static void on_edge(parcel *p, void *arg)
{
    (void)arg;
    size_t grid = *(const size_t *)parcel_body(p);
    size_t halo = parcel_source(p) < parcel_rank(port) ? 0 : plate.rows + 1;
    parcel_chunk into = {.data = row_of(grid, halo), .size = plate.side * sizeof(double)};
    check(parcel_fetch(p, &into, 1,
                       &(parcel_completion){.done = on_moved, .arg = &plate.awaited[grid]}, NULL));
}

static void lend_edge(parcel_peer to, size_t grid, size_t row)
{
    parcel_chunk edge = {.data = row_of(grid, row), .size = plate.side * sizeof(double)};
    parcel_message message = {to,
                              EDGE,
                              .flags = PARCEL_NOW,
                              .body = &grid,
                              .body_size = sizeof grid,
                              .chunks = &edge,
                              .chunk_count = 1,
                              .completion = {.done = on_moved, .arg = &plate.awaited[grid]}};
    plate.awaited[grid] += 2;
    check(parcel_post(port, &message, PATIENCE_MS, &error));
}

static bool is_zero(void *count)
{
    return *(int *)count == 0;
}

static void step(size_t grid)
{
    if (parcel_rank(port) > 0)
        lend_edge(parcel_rank(port) - 1, grid, 1);
    if (parcel_rank(port) + 1 < parcel_ranks(port))
        lend_edge(parcel_rank(port) + 1, grid, plate.rows);
    check(parcel_wait(port, is_zero, &plate.awaited[grid], PATIENCE_MS, &error));
    for (size_t row = 1; row <= plate.rows; row++) {
        const double *above = row_of(grid, row - 1), *at = row_of(grid, row),
                     *below = row_of(grid, row + 1);
        double *next = row_of(!grid, row);
        for (size_t x = 1; x + 1 < plate.side; x++)
            next[x] = at[x] + 0.2 * (above[x] + below[x] + at[x - 1] + at[x + 1] - 4 * at[x]);
    }
}

/* A sum, so that it does not matter how the cells are split. */
static uint64_t hash_of(size_t grid)
{
    uint64_t sum = 0;
    for (size_t cell = 0; cell < plate.rows * plate.side; cell++) {
        uint64_t bits;
        memcpy(&bits, row_of(grid, 1) + cell, sizeof bits);
        bits = (bits + plate.first * plate.side + cell) * UINT64_C(0x9e3779b97f4a7c15);
        sum += bits ^ bits >> 29;
    }
    return sum;
}

static void on_hash(parcel *p, void *sum)
{
    *(uint64_t *)sum += *(const uint64_t *)parcel_body(p);
}

int main(int argc, char **argv)
{
    size_t steps = argc == 3 ? strtoul(argv[2], NULL, 10) : 0;
    plate.side = argc == 3 ? strtoul(argv[1], NULL, 10) : 0;
    port = parcel_create();
    parcel_on_body(port, EDGE, on_edge, NULL);
    parcel_on(port, HASH, on_hash, &plate.hash);
    check(parcel_start(port, PATIENCE_MS, &error));
    size_t rank = parcel_rank(port), ranks = parcel_ranks(port);
    if (plate.side < ranks || plate.side > 1000000) {
        fprintf(stderr, "usage: heat SIDE STEPS, with a SIDE of at least the number of ranks\n");
        return 2;
    }
    plate.first = plate.side * rank / ranks;
    plate.rows = plate.side * (rank + 1) / ranks - plate.first;
    for (size_t grid = 0; grid < 2; grid++)
        check((plate.grids[grid] = calloc(plate.rows + 2, plate.side * sizeof(double)))
                  ? 0
                  : PARCEL_ENOMEM);
    for (size_t row = 1; row <= plate.rows; row++)
        for (size_t x = 1; x + 1 < plate.side; x++)
            row_of(0, row)[x] = (double)((plate.first + row) * x % 97);

    for (size_t done = 0; done < steps; done++)
        step(done % 2);
    uint64_t hash = hash_of(steps % 2);
    check(parcel_send_wait(port, 0, HASH, &hash, sizeof hash, PATIENCE_MS, &error));
    check(parcel_close(port, PATIENCE_MS, &error));
    if (rank == 0)
        printf("%016" PRIx64 "\n", plate.hash);
    free(plate.grids[0]);
    free(plate.grids[1]);
    return 0;
}
