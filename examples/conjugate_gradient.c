/* Solves Poisson's equation on a square by conjugate gradients, split among the ranks by rows. A
 * rank puts its edge rows into its neighbours' halos, and the dot products are allreduces.
 *
 *     parcel-run -n 4 conjugate-gradient SIDE
 *
 * The right-hand side is made from a known solution, against which the result is checked. */
#include <parcel/collective.h>
#include <parcel/rma.h>
#include <stdlib.h>

enum { PATIENCE_MS = 120000, ABOVE = 0, BELOW = 1 };

static parcel_error error;
static parcel_team *team;
static size_t side, first, rows;

/* The window has a counter for each neighbour, and then the halo row from each. */
static parcel_window *window;
static parcel_remote *neighbours[2];
static uint64_t exchanges;

static void must(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "%s\n", error.text);
    exit(1);
}

static size_t halo_offset(int from)
{
    return 2 * sizeof(uint64_t) + (size_t)from * side * sizeof(double);
}

static void open_halos(parcel_port *port)
{
    size_t rank = parcel_rank(port);
    parcel_rkey *rkeys = calloc(parcel_ranks(port), sizeof *rkeys);
    must(parcel_window_expose(port,
                              &(parcel_window_spec){.size = halo_offset(2),
                                                    .access = PARCEL_RMA_WRITE | PARCEL_RMA_SHARED},
                              &window, &error));
    rkeys[rank] = parcel_window_rkey(window);
    must(parcel_allgather(team, &rkeys[rank], rkeys, sizeof *rkeys, NULL, PATIENCE_MS, &error));
    if (rank > 0)
        must(parcel_remote_open(port, rank - 1, 0, &rkeys[rank - 1], &neighbours[ABOVE], &error));
    if (rank + 1 < parcel_ranks(port))
        must(parcel_remote_open(port, rank + 1, 0, &rkeys[rank + 1], &neighbours[BELOW], &error));
    free(rkeys);
}

/* An allreduce comes between any two of these, so no halo is overwritten while it is in use. */
static void exchange_edges(double *grid)
{
    exchanges++;
    for (int to = ABOVE; to <= BELOW; to++) {
        int from = to == ABOVE ? BELOW : ABOVE; /* as that neighbour sees us */
        parcel_page edge = {.size = side * sizeof *grid, .offset = halo_offset(from)};
        parcel_transfer put = {&edge, 1, PARCEL_RMA_COUNT | PARCEL_NOW,
                               .counter = (size_t)from * sizeof(uint64_t)};
        edge.data = grid + (to == ABOVE ? 0 : rows - 1) * side;
        if (neighbours[to])
            must(parcel_rma_put_pages(neighbours[to], &put, PATIENCE_MS, &error));
    }
    for (int from = ABOVE; from <= BELOW; from++)
        if (neighbours[from])
            must(parcel_window_wait(window, (size_t)from * sizeof(uint64_t), exchanges,
                                    parcel_team_index(team) + (from == ABOVE ? -1UL : 1),
                                    PATIENCE_MS, &error));
}

/* The five-point Laplacian. The halos beyond the square stay zero. */
static void multiply(double *out, double *in)
{
    const double *halos = (const void *)((char *)parcel_window_memory(window) + halo_offset(ABOVE));
    exchange_edges(in);
    for (size_t row = 0, i = 0; row < rows; row++)
        for (size_t column = 0; column < side; column++, i++)
            out[i] = 4 * in[i] - (row > 0 ? in[i - side] : halos[column]) -
                     (row + 1 < rows ? in[i + side] : halos[side + column]) -
                     (column > 0 ? in[i - 1] : 0) - (column + 1 < side ? in[i + 1] : 0);
}

static double dot(const double *a, const double *b)
{
    double sum = 0;
    for (size_t i = 0; i < rows * side; i++)
        sum += a[i] * b[i];
    must(parcel_allreduce(team, &sum, &sum, 1,
                          &(parcel_reduction){.type = PARCEL_DOUBLE, .op = PARCEL_SUM}, NULL,
                          PATIENCE_MS, &error));
    return sum;
}

static double solution_at(size_t i)
{
    return (double)((first * side + i) * 7919 % 101) / 100;
}

/* Returns the sum of the squares of the errors. */
static double solve(void)
{
    size_t count = rows * side;
    double *x = calloc(4 * count, sizeof *x);
    double *residual = x + count, *direction = residual + count, *product = direction + count;
    for (size_t i = 0; i < count; i++)
        direction[i] = solution_at(i);
    multiply(residual, direction);
    for (size_t i = 0; i < count; i++)
        direction[i] = residual[i];
    double norm = dot(residual, residual);
    for (size_t step = 0; step < 20 * side && norm > 1e-20; step++) {
        multiply(product, direction);
        double length = norm / dot(direction, product);
        for (size_t i = 0; i < count; i++) {
            x[i] += length * direction[i];
            residual[i] -= length * product[i];
        }
        double earlier = norm;
        norm = dot(residual, residual);
        for (size_t i = 0; i < count; i++)
            direction[i] = residual[i] + norm / earlier * direction[i];
    }
    for (size_t i = 0; i < count; i++)
        x[i] -= solution_at(i);
    norm = dot(x, x);
    free(x);
    return norm;
}

int main(int argc, char **argv)
{
    parcel_port *port = parcel_create();
    must(parcel_start(port, PATIENCE_MS, &error));
    side = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    if (side < parcel_ranks(port) || side > 20000) {
        fprintf(stderr, "usage: conjugate-gradient SIDE, from the number of ranks to 20000\n");
        return 2;
    }
    first = side * parcel_rank(port) / parcel_ranks(port);
    rows = side * (parcel_rank(port) + 1) / parcel_ranks(port) - first;
    must(parcel_team_of_job(port, &team, PATIENCE_MS, &error));
    open_halos(port);
    bool is_right = solve() < 1e-12;
    if (parcel_rank(port) == 0)
        printf("the solution is %s\n", is_right ? "right" : "wrong");
    must(parcel_close(port, PATIENCE_MS, &error));
    return !is_right;
}
