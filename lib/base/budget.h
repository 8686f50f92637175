/* Shares a port's memory among its streams so that none can starve the rest.
 *
 * A stream may hold no more than is still free. One hoarder therefore stops at half, two at a third
 * each, and something is always left for a newcomer. Lanes borrow from the port in steps, so that
 * memory goes where the traffic is, and a busy lane seldom touches what they share.
 *
 * A request that can never fit takes the port's one oversize lease instead, and counts against
 * nobody. The lease runs out, so that a slow peer cannot keep it from the others, and peers that
 * are known to be responsive go first, so that the waits for slow ones do not add up. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

struct lease {
    _Atomic uint64_t end;
    _Atomic uint64_t wanted_until; /* by a responsive peer, which must keep asking */
};

/* What the port has not lent to its lanes. */
struct budget_pool {
    _Alignas(CACHE_LINE) atomic_size_t spare;
    size_t step;
    struct lease *lease; /* several pools may share one */
};

/* One lane's part. All zeroes but for `pool` is an empty one. */
struct budget {
    size_t capacity, used;
    struct budget_pool *pool;
};

/* One stream's part. */
struct quota {
    size_t held;
    uint64_t lease_end; /* while it has an oversize reservation, or else 0 */
    bool is_responsive; /* its peer is */
};

struct reservation {
    size_t size;
    bool oversize;
    uint8_t account; /* for a lender with several budgets */
};

void budget_pool_init(struct budget_pool *pool, size_t size, size_t lanes, struct lease *lease);
void budget_borrow(struct budget *budget);
void budget_repay(struct budget *budget);

/* For a request that does not fit: whether it can have the lease, and taking it. */
bool budget_may_lease(const struct budget *budget, const struct quota *quota, size_t size,
                      uint64_t now);
bool budget_lease(struct budget *budget, struct quota *quota, size_t size, uint64_t now,
                  struct reservation *reservation);
/* The peer has done its part, so a lease that is still the stream's lasts until its release. */
void budget_keep_lease(struct budget *budget, struct quota *quota);
void budget_end_lease(struct budget *budget, struct quota *quota);

/* A quota that has reached `most` gets no more. */
static inline bool budget_fits(const struct budget *budget, const struct quota *quota, size_t size,
                               size_t most)
{
    size_t needed = budget->used + quota->held + size;
    return quota->held < most &&
           (needed <= budget->capacity ||
            needed <= budget->capacity +
                          atomic_load_explicit(&budget->pool->spare, memory_order_relaxed));
}

/* It is never refused, so ask budget_fits first, unless an overdraft is meant. */
static inline struct reservation budget_reserve(struct budget *budget, struct quota *quota,
                                                size_t size)
{
    budget->used += size;
    quota->held += size;
    if (unlikely(budget->used > budget->capacity))
        budget_borrow(budget);
    return (struct reservation){.size = size};
}

static inline void budget_release(struct budget *budget, struct quota *quota,
                                  const struct reservation *reservation)
{
    if (unlikely(reservation->oversize)) {
        budget_end_lease(budget, quota);
    } else {
        budget->used -= reservation->size;
        quota->held -= reservation->size;
        if (unlikely(budget->capacity > budget->used + 2 * budget->pool->step))
            budget_repay(budget);
    }
}
