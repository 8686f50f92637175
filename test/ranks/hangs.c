/* Jobs that are stuck for good, each in a way of its own. The last rank is always the cause, so
 * that a report cannot name it by chance. The test ends them. */
#include "rank.h"

#include <signal.h>
#include <unistd.h>

enum { KEEP = 1, BLOCK, MISSING };

static void keep(parcel *p, void *arg)
{
    (void)arg;
    CHECK(parcel_keep(p));
}

static void block(parcel *p, void *arg)
{
    (void)p, (void)arg;
    signal_outside("stuck");
    compute_for((uint64_t)PATIENCE_MS);
}

static parcel_peer start_culprit(void)
{
    create("peer_timeout=off");
    OK(parcel_on(port, KEEP, keep, NULL));
    OK(parcel_on(port, BLOCK, block, NULL));
    start();
    barrier();
    return ranks - 1;
}

static void serve(void)
{
    parcel_wait(port, NULL, NULL, PATIENCE_MS, NULL);
    fail_at(__FILE__, __LINE__, "the test should have ended this rank");
}

SCENARIO(hang_of_kept_parcels_holding_credit)
{
    static char body[1000];
    parcel_peer culprit = start_culprit();
    while (rank == 0 && parcel_send_wait(port, culprit, KEEP, body, sizeof body, 500, NULL) == 0)
        continue;
    if (rank == 0)
        signal_outside("stuck");
    serve();
}

SCENARIO(hang_of_a_rank_that_never_enters_the_barrier)
{
    if (rank == start_culprit()) {
        signal_outside("stuck");
        serve();
    }
    barrier();
}

SCENARIO(hang_of_a_rank_that_makes_no_progress)
{
    parcel_peer culprit = start_culprit();
    if (rank == culprit)
        block(NULL, NULL);
    OK(parcel_call_wait(port, &(parcel_message){.to = culprit, .action = KEEP}, NULL, PATIENCE_MS,
                        &error));
}

SCENARIO(hang_of_a_handler_that_never_returns)
{
    parcel_peer culprit = start_culprit();
    if (rank == 0)
        OK(parcel_send(port, culprit, BLOCK, NULL, 0));
    drain();
}

SCENARIO(hang_of_a_drain_behind_one_kept_parcel)
{
    parcel_peer culprit = start_culprit();
    if (rank == 0) {
        OK(parcel_send(port, culprit, KEEP, NULL, 0));
        OK(parcel_flush(port, culprit, PATIENCE_MS, &error));
        signal_outside("stuck");
    }
    drain();
}

SCENARIO(hang_of_a_missing_handler)
{
    parcel_peer culprit = start_culprit();
    if (rank == 0) {
        OK(parcel_send(port, culprit, MISSING, NULL, 0));
        FAILS(parcel_flush(port, culprit, PATIENCE_MS, &error), PARCEL_ENOACTION, NULL);
        signal_outside("stuck");
    }
    serve();
}

SCENARIO(hang_of_a_stopped_rank)
{
    if (rank == start_culprit())
        raise(SIGSTOP);
    barrier();
}
