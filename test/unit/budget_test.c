/* How a budget is shared. */
#include "memory/budget.h"

#include <criterion/criterion.h>
#include <stdint.h>

static atomic_bool oversize_taken;
static struct budget budget = {1000, 0, &oversize_taken};

static bool borrow(struct share *share, size_t size, struct loan *loan)
{
    return budget_lend(&budget, share, budget_terms(&budget, share, size, SIZE_MAX), size, loan);
}

Test(budget, hoarders_leave_room_for_a_newcomer)
{
    struct share shares[4] = {0};
    struct loan loan;
    for (int hoarder = 0; hoarder < 3; hoarder++)
        while (borrow(&shares[hoarder], 10, &loan))
            continue;
    cr_assert(shares[0].held == 500 && shares[1].held == 250 && shares[2].held == 130);
    cr_assert(borrow(&shares[3], 100, &loan) && !loan.oversize);
}

Test(budget, one_oversize_loan_at_a_time_and_it_counts_against_nobody)
{
    struct share shares[2] = {0};
    struct loan first;
    struct loan other;
    cr_assert(borrow(&shares[0], 5000, &first) && first.oversize);
    cr_assert_not(borrow(&shares[1], 5000, &other));
    cr_assert(borrow(&shares[1], 400, &other));
    budget_repay(&budget, &shares[0], &first);
    cr_assert(borrow(&shares[1], 5000, &first));
    cr_assert_eq(budget.used, 400);
}
