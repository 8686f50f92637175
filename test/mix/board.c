/* Keeps the board, a file that every rank maps. The hosts of test/hosts share their files. */
#include "mix.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <unistd.h>

struct board *board;

void board_open(void)
{
    char path[PATH_MAX];
    const char *directory = getenv("TEST_DIRECTORY");
    REQUIRE(directory, "TEST_DIRECTORY must name an empty directory");
    snprintf(path, sizeof path, "%s/board", directory);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(file >= 0 && ftruncate(file, sizeof *board) == 0, "cannot make %s", path);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(board != MAP_FAILED, "cannot map %s", path);
    close(file);
    board->of[me].pid = getpid();
}

const char *kind_name(enum kind kind)
{
    static const char *const names[KINDS] = {
        [COPIED_PARCEL] = "a copied parcel",
        [LENT_PARCEL] = "a lent parcel",
        [GIVEN_PARCEL] = "a given parcel",
        [WITHDRAWAL] = "a withdrawal",
        [FLUSH] = "a flush",
        [DELIVERED_CHUNKS] = "a parcel with its chunks",
        [DECLINED_CHUNKS] = "a parcel whose chunks are declined",
        [FETCH] = "a fetch",
        [RANGE_FETCH] = "a fetch of a range",
        [KEPT_PARCEL] = "a kept parcel",
        [DETACHED_PARCEL] = "a detached parcel",
        [ANSWERED_CALL] = "an answered call",
        [REJECTED_CALL] = "a call answered with an error",
        [IGNORED_CALL] = "an unanswered call",
        [CANCELED_CALL] = "a cancelled call",
        [TIMED_OUT_CALL] = "a call that times out",
        [PUT] = "a put",
        [GET] = "a get",
        [NOTIFICATION] = "a put's notification",
        [FETCH_ADD] = "a fetch-add",
        [SWAP] = "a swap",
        [REVOCATION] = "the revocation of a window in use",
        [LATE_TRANSFER] = "a transfer that meets a revoked window",
        [BARRIER] = "a team's barrier",
        [BROADCAST] = "a broadcast",
        [REDUCE] = "a reduce",
        [ALLREDUCE] = "an allreduce",
        [ALLGATHER] = "an allgather",
        [ALLTOALL] = "an all-to-all",
    };
    return names[kind];
}

/* Relaxed, or ThreadSanitizer would take it for an order between the library's threads. */
void tally(enum kind kind)
{
    atomic_fetch_add_explicit(&board->tallies[kind], 1, memory_order_relaxed);
}

bool is_running(void)
{
    return board->stage != OVER && !(is_doomed(me) && board->of[me].knows_of_loss);
}

void meet(enum milestone milestone)
{
    board->of[me].milestone = milestone;
    for (parcel_peer rank = 0; rank < ranks; rank++)
        AWAIT(board->of[rank].milestone >= milestone || is_cut_off(rank), "another rank");
}
