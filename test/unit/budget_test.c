/* How a budget is shared. */
#include "base/budget.h"
#include "base/clock.h"

#include <criterion/criterion.h>
#include <stdint.h>

static struct lease lease;
static struct budget_pool pool;
static struct budget budget = {.pool = &pool};
static uint64_t now;

static void open_pool(void)
{
    budget_pool_init(&pool, 1000, 4, &lease);
}

TestSuite(budget, .init = open_pool);

static bool borrow(struct quota *quota, size_t size, struct reservation *reservation)
{
    if (!budget_fits(&budget, quota, size, SIZE_MAX))
        return budget_lease(&budget, quota, size, now, reservation);
    *reservation = budget_reserve(&budget, quota, size);
    return true;
}

Test(budget, hoarders_leave_room_for_a_newcomer)
{
    struct quota quotas[4] = {0};
    struct reservation reservation;
    for (int hoarder = 0; hoarder < 3; hoarder++)
        while (borrow(&quotas[hoarder], 10, &reservation))
            continue;
    cr_assert(quotas[0].held == 500 && quotas[1].held == 250 && quotas[2].held == 130);
    cr_assert(borrow(&quotas[3], 100, &reservation) && !reservation.oversize);
}

Test(budget, one_oversize_reservation_at_a_time_and_it_counts_against_nobody)
{
    struct quota quotas[2] = {0};
    struct reservation first;
    struct reservation other;
    cr_assert(borrow(&quotas[0], 5000, &first) && first.oversize);
    cr_assert_not(borrow(&quotas[1], 5000, &other));
    cr_assert(borrow(&quotas[1], 400, &other));
    budget_release(&budget, &quotas[0], &first);
    cr_assert(borrow(&quotas[1], 5000, &first));
    cr_assert_eq(budget.used, 400);
}

Test(budget, a_slow_peers_lease_runs_out_but_a_kept_one_does_not)
{
    struct quota quotas[3] = {0};
    struct reservation slow;
    struct reservation kept;
    struct reservation other;
    cr_assert(borrow(&quotas[0], 5000, &slow));
    now += SECOND;
    cr_assert_not(borrow(&quotas[0], 5000, &other));
    cr_assert(borrow(&quotas[1], 5000, &kept));
    budget_keep_lease(&budget, &quotas[1]);
    budget_release(&budget, &quotas[0], &slow);
    now += 1000 * SECOND;
    cr_assert_not(borrow(&quotas[2], 5000, &other));
    budget_release(&budget, &quotas[1], &kept);
    cr_assert(borrow(&quotas[2], 5000, &other));
}

Test(budget, a_lane_can_use_what_the_others_have_given_back)
{
    struct quota quota = {0};
    struct reservation reservation;
    struct budget other = {.pool = &pool};
    cr_assert(borrow(&quota, 900, &reservation) && !reservation.oversize);
    cr_assert_not(budget_fits(&other, &(struct quota){0}, 900, SIZE_MAX));
    budget_release(&budget, &quota, &reservation);
    cr_assert(budget_fits(&other, &(struct quota){0}, 900, SIZE_MAX));
}

Test(budget, a_responsive_peer_gets_the_lease_before_those_that_are_silent)
{
    struct quota silent[2] = {0};
    struct quota responsive = {.is_responsive = true};
    struct reservation first;
    struct reservation other;
    cr_assert(borrow(&silent[0], 5000, &first));
    now += 400 * MILLISECOND;
    cr_assert_not(borrow(&responsive, 5000, &other));
    now += 250 * MILLISECOND;
    cr_assert_not(borrow(&silent[1], 5000, &other));
    cr_assert(borrow(&responsive, 5000, &other));
    budget_release(&budget, &responsive, &other);
    now += SECOND;
    cr_assert(borrow(&silent[1], 5000, &other));
}
