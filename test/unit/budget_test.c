/* How a budget is shared. */
#include "memory/budget.h"

#include <criterion/criterion.h>
#include <stdint.h>

static atomic_bool oversize_taken;
static struct budget budget = {1000, 0, &oversize_taken};

static bool borrow(struct quota *quota, size_t size, struct reservation *reservation)
{
    return budget_reserve(&budget, quota, budget_check(&budget, quota, size, SIZE_MAX), size,
                          reservation);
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
