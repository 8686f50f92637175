/* Says what is wrong with an access to a window. */
#include "base/error.h"
#include "layers/rma/state.h"

#include <inttypes.h>

int rma_check_access(const struct rma_key *key, enum rma_kind kind, parcel_error *error)
{
    uint64_t needed = kind == RMA_PUT   ? PARCEL_RMA_WRITE
                      : kind == RMA_GET ? PARCEL_RMA_READ
                                        : PARCEL_RMA_ATOMIC;
    if (key->access & needed)
        return 0;
    return fail(error, PARCEL_EREFUSED, "the window was not exposed for %s",
                kind == RMA_PUT   ? "writing"
                : kind == RMA_GET ? "reading"
                                  : "atomics");
}

int rma_check_extent(const struct rma_key *key, struct rma_extent extent, parcel_error *error)
{
    if (extent.offset <= key->size && extent.size <= key->size - extent.offset)
        return 0;
    return fail(error, PARCEL_EINVAL,
                "%" PRIu64 " bytes at offset %" PRIu64
                " do not lie within the window, which has %" PRIu64,
                extent.size, extent.offset, key->size);
}

int rma_check_word(const struct rma_key *key, const void *base, uint64_t offset,
                   parcel_error *error)
{
    if (((uintptr_t)base + offset) % sizeof(uint64_t))
        return fail(error, PARCEL_EINVAL,
                    "the word at offset %" PRIu64 " of the window is not aligned to 8 bytes",
                    offset);
    return rma_check_extent(key, (struct rma_extent){offset, sizeof(uint64_t)}, error);
}

int rma_refuse_stale(parcel_error *error)
{
    return fail(error, PARCEL_ENOENT,
                "the rkey names no window: it has been revoked, or is another peer's");
}

uint64_t rma_apply(unsigned char *word, enum rma_kind kind, uint64_t operand, uint64_t expected)
{
    _Atomic uint64_t *value = (void *)word;
    if (kind == RMA_FETCH_ADD)
        return atomic_fetch_add(value, operand);
    if (kind == RMA_SWAP)
        return atomic_exchange(value, operand);
    atomic_compare_exchange_strong(value, &expected, operand);
    return expected;
}
