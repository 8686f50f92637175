/* Shares a lane's memory among its streams so that none can starve the rest.
 *
 * A stream may hold no more than is still free. One hoarder therefore stops at half, two at a third
 * each, and something is always left for a newcomer. A request that can never fit takes the port's
 * one oversize place instead, and counts against nobody. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct budget {
    size_t capacity, used;
    atomic_bool *oversize_taken; /* shared by the port's lanes */
};

/* One stream's part in a budget. */
struct share {
    size_t held;
};

struct loan {
    size_t size;
    bool oversize;
    uint8_t account; /* for a lender with several budgets */
};

enum loan_terms { LOAN_REFUSED, LOAN_FITS, LOAN_OVERSIZE };

/* What budget_lend would say now. A share that has reached `most` gets no more. */
static inline enum loan_terms budget_terms(const struct budget *budget, const struct share *share,
                                           size_t size, size_t most)
{
    size_t left = budget->capacity > budget->used ? budget->capacity - budget->used : 0;
    if (share->held + size <= left && share->held < most)
        return LOAN_FITS;
    bool needs_the_place = share->held == 0 || size > budget->capacity / 2;
    return needs_the_place && !atomic_load(budget->oversize_taken) ? LOAN_OVERSIZE : LOAN_REFUSED;
}

/* A loan that is never refused. */
static inline struct loan budget_overdraw(struct budget *budget, struct share *share, size_t size)
{
    budget->used += size;
    share->held += size;
    return (struct loan){.size = size};
}

static inline bool budget_lend(struct budget *budget, struct share *share, enum loan_terms terms,
                               size_t size, struct loan *loan)
{
    if (terms == LOAN_FITS) {
        *loan = budget_overdraw(budget, share, size);
        return true;
    }
    if (terms == LOAN_REFUSED || atomic_exchange(budget->oversize_taken, true))
        return false;
    *loan = (struct loan){.size = size, .oversize = true};
    return true;
}

static inline void budget_repay(struct budget *budget, struct share *share, struct loan *loan)
{
    if (loan->oversize) {
        atomic_store(budget->oversize_taken, false);
    } else {
        budget->used -= loan->size;
        share->held -= loan->size;
    }
    *loan = (struct loan){0};
}
