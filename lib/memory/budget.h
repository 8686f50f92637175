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
struct quota {
    size_t held;
};

struct reservation {
    size_t size;
    bool oversize;
    uint8_t account; /* for a lender with several budgets */
};

enum reservation_kind { RESERVATION_REFUSED, RESERVATION_FITS, RESERVATION_OVERSIZE };

/* What budget_reserve would say now. A quota that has reached `most` gets no more. */
static inline enum reservation_kind
budget_check(const struct budget *budget, const struct quota *quota, size_t size, size_t most)
{
    size_t left = budget->capacity > budget->used ? budget->capacity - budget->used : 0;
    if (quota->held + size <= left && quota->held < most)
        return RESERVATION_FITS;
    bool needs_the_place = quota->held == 0 || size > budget->capacity / 2;
    return needs_the_place && !atomic_load(budget->oversize_taken) ? RESERVATION_OVERSIZE
                                                                   : RESERVATION_REFUSED;
}

/* A reservation that is never refused. */
static inline struct reservation budget_overdraw(struct budget *budget, struct quota *quota,
                                                 size_t size)
{
    budget->used += size;
    quota->held += size;
    return (struct reservation){.size = size};
}

static inline bool budget_reserve(struct budget *budget, struct quota *quota,
                                  enum reservation_kind terms, size_t size,
                                  struct reservation *reservation)
{
    if (terms == RESERVATION_FITS) {
        *reservation = budget_overdraw(budget, quota, size);
        return true;
    }
    if (terms == RESERVATION_REFUSED || atomic_exchange(budget->oversize_taken, true))
        return false;
    *reservation = (struct reservation){.size = size, .oversize = true};
    return true;
}

static inline void budget_release(struct budget *budget, struct quota *quota,
                                  struct reservation *reservation)
{
    if (reservation->oversize) {
        atomic_store(budget->oversize_taken, false);
    } else {
        budget->used -= reservation->size;
        quota->held -= reservation->size;
    }
    *reservation = (struct reservation){0};
}
