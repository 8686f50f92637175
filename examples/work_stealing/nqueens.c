/* Counts the ways to place N queens, with a task for each placing of the first few.
 *
 *     parcel-run -n 4 nqueens 14 2      # N, and workers on each rank */
#include "runtime.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_QUEENS = 24, ROWS_WITH_TASKS = 3 };

/* The squares of the next row that are attacked, by direction. */
struct board {
    uint32_t all, columns, left, right;
};

static uint32_t free_squares(struct board board)
{
    return board.all & ~(board.columns | board.left | board.right);
}

static struct board place_first_of(struct board board, uint32_t squares)
{
    uint32_t queen = squares & -squares;
    return (struct board){board.all, board.columns | queen, (board.left | queen) << 1,
                          (board.right | queen) >> 1};
}

static uint64_t count_here(struct board board) // NOLINT(misc-no-recursion): one level for each row
{
    uint64_t count = board.columns == board.all;
    for (uint32_t squares = free_squares(board); squares; squares &= squares - 1)
        count += count_here(place_first_of(board, squares));
    return count;
}

static uint64_t count_in_tasks(struct runtime *runtime, const void *argument, size_t size)
{
    struct board board = *(const struct board *)argument;
    if (__builtin_popcount(board.columns) == ROWS_WITH_TASKS || board.columns == board.all)
        return count_here(board);
    struct future futures[MAX_QUEENS];
    size_t spawned = 0;
    for (uint32_t squares = free_squares(board); squares; squares &= squares - 1) {
        struct board next = place_first_of(board, squares);
        runtime_spawn(runtime, &futures[spawned++], &next, size);
    }
    uint64_t count = 0;
    while (spawned > 0)
        count += runtime_get(runtime, &futures[--spawned]);
    return count;
}

int main(int argc, char **argv)
{
    unsigned long queens = argc > 1 ? strtoul(argv[1], NULL, 10) : 14;
    unsigned long workers = argc > 2 ? strtoul(argv[2], NULL, 10) : 2;
    if (queens < 1 || queens > MAX_QUEENS || argc > 3) {
        fprintf(stderr, "usage: nqueens [N, from 1 to %d] [WORKERS]\n", MAX_QUEENS);
        return 2;
    }
    struct runtime *runtime = runtime_start(count_in_tasks, (unsigned)workers);
    bool is_first = runtime_is_first_rank(runtime);
    if (is_first) {
        struct board empty = {.all = (UINT32_C(1) << queens) - 1};
        printf("%lu queens: %" PRIu64 " solutions\n", queens,
               count_in_tasks(runtime, &empty, sizeof empty));
    }
    uint64_t stolen = runtime_finish(runtime);
    if (!is_first)
        printf("a helping rank stole %" PRIu64 " tasks\n", stolen);
    return 0;
}
