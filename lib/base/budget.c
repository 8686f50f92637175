/* A budget's slow paths: borrowing from the port, and the oversize lease. */
#include "base/budget.h"

#include "base/clock.h"

/* A lease is long enough for a healthy peer, which takes a byte in well under 4 ns. */
#define SHORTEST_LEASE (500 * MILLISECOND)
enum { LEASE_NANOSECONDS_PER_BYTE = 4 };

/* Lanes that have fallen idle keep at most a quarter between them. */
void budget_pool_init(struct budget_pool *pool, size_t size, size_t lanes, struct lease *lease)
{
    *pool = (struct budget_pool){.spare = size, .step = lanes == 1 ? size : size / 8 / lanes};
    pool->lease = lease;
}

void budget_borrow(struct budget *budget)
{
    size_t wanted = budget->used - budget->capacity + budget->pool->step;
    size_t spare = atomic_load(&budget->pool->spare);
    while (spare > 0 && !atomic_compare_exchange_weak(&budget->pool->spare, &spare,
                                                      spare - min_u64(spare, wanted)))
        continue;
    budget->capacity += min_u64(spare, wanted);
}

void budget_repay(struct budget *budget)
{
    size_t surplus = budget->capacity - budget->used - budget->pool->step;
    budget->capacity -= surplus;
    budget->pool->spare += surplus;
}

bool budget_may_lease(const struct budget *budget, const struct quota *quota, size_t size,
                      uint64_t now)
{
    bool can_never_fit = quota->held == 0 || size > (budget->capacity + budget->pool->spare) / 2;
    struct lease *lease = budget->pool->lease;
    if (!can_never_fit || quota->lease_end != 0)
        return false;
    if (quota->is_responsive)
        lease->wanted_until = now + SHORTEST_LEASE;
    return lease->end <= now && (quota->is_responsive || lease->wanted_until <= now);
}

bool budget_lease(struct budget *budget, struct quota *quota, size_t size, uint64_t now,
                  struct reservation *reservation)
{
    uint64_t earlier = budget->pool->lease->end;
    uint64_t end = now + SHORTEST_LEASE + size * LEASE_NANOSECONDS_PER_BYTE;
    if (!budget_may_lease(budget, quota, size, now) || earlier > now ||
        !atomic_compare_exchange_strong(&budget->pool->lease->end, &earlier, end))
        return false;
    quota->lease_end = end;
    *reservation = (struct reservation){.size = size, .oversize = true};
    return true;
}

void budget_keep_lease(struct budget *budget, struct quota *quota)
{
    if (atomic_compare_exchange_strong(&budget->pool->lease->end, &(uint64_t){quota->lease_end},
                                       NEVER))
        quota->lease_end = NEVER;
}

void budget_end_lease(struct budget *budget, struct quota *quota)
{
    atomic_compare_exchange_strong(&budget->pool->lease->end, &(uint64_t){quota->lease_end}, 0);
    quota->lease_end = 0;
}
