/* A loop for each type and operation. */
#include "base/error.h"
#include "layers/collective/state.h"

#include <tgmath.h>

/* `out` may be one of the inputs, but each element depends only on its own, so the loops vectorise.
 */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define COMBINER(name, type, result)                                                               \
    static void name(void *out, const void *left, const void *right, size_t count, void *arg)      \
    {                                                                                              \
        (void)arg;                                                                                 \
        INDEPENDENT for (size_t i = 0; i < count; i++)                                             \
        {                                                                                          \
            type a = ((const type *)left)[i];                                                      \
            type b = ((const type *)right)[i];                                                     \
            ((type *)out)[i] = (type)(result);                                                     \
        }                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

#define ORDERINGS(name, type)                                                                      \
    COMBINER(min_##name, type, b < a ? b : a)                                                      \
    COMBINER(max_##name, type, b > a ? b : a)

/* Signed integers share the unsigned loops, which wrap around, wherever the sign does not matter.
 */
#define INTEGERS(bits)                                                                             \
    COMBINER(sum_##bits, uint##bits##_t, a + b)                                                    \
    COMBINER(product_##bits, uint##bits##_t, (uint64_t)a *b)                                       \
    COMBINER(and_##bits, uint##bits##_t, (a & b))                                                  \
    COMBINER(or_##bits, uint##bits##_t, a | b)                                                     \
    COMBINER(xor_##bits, uint##bits##_t, a ^ b)                                                    \
    ORDERINGS(int##bits, int##bits##_t)                                                            \
    ORDERINGS(uint##bits, uint##bits##_t)

/* As IEEE 754's minimum and maximum: a NaN always comes out, and -0 is below 0. */
#define REALS(type)                                                                                \
    COMBINER(sum_##type, type, a + b)                                                              \
    COMBINER(product_##type, type, (a * b))                                                        \
    COMBINER(min_##type, type, isnan(b) | (b < a) | ((b <= a) & (copysign(1, b) < 0)) ? b : a)     \
    COMBINER(max_##type, type, isnan(b) | (b > a) | ((b >= a) & (copysign(1, b) > 0)) ? b : a)

INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
REALS(float)
REALS(double)

#define REAL_LOOPS(type) sum_##type, product_##type, min_##type, max_##type
#define INTEGER_LOOPS(name, bits)                                                                  \
    sum_##bits, product_##bits, min_##name##bits, max_##name##bits, and_##bits, or_##bits,         \
        xor_##bits

int combiner_resolve(const parcel_reduction *given, parcel_reduction *resolved, parcel_error *error)
{
    static const struct {
        size_t size;
        parcel_combiner *of[PARCEL_BIT_XOR];
    } types[PARCEL_DOUBLE] = {
        {1, {INTEGER_LOOPS(int, 8)}},         {1, {INTEGER_LOOPS(uint, 8)}},
        {2, {INTEGER_LOOPS(int, 16)}},        {2, {INTEGER_LOOPS(uint, 16)}},
        {4, {INTEGER_LOOPS(int, 32)}},        {4, {INTEGER_LOOPS(uint, 32)}},
        {8, {INTEGER_LOOPS(int, 64)}},        {8, {INTEGER_LOOPS(uint, 64)}},
        {sizeof(float), {REAL_LOOPS(float)}}, {sizeof(double), {REAL_LOOPS(double)}},
    };
    *resolved = given ? *given : (parcel_reduction){0};
    size_t type = (size_t)resolved->type - 1;
    size_t op = (size_t)resolved->op - 1;
    if (resolved->combine ? resolved->type || resolved->op || resolved->element_size == 0
                          : type >= PARCEL_DOUBLE || op >= PARCEL_BIT_XOR || !types[type].of[op])
        return fail(error, PARCEL_EINVAL,
                    "a reduction needs a type and an op that suits it, or else a combiner and an "
                    "element's size");
    if (!resolved->combine) {
        resolved->combine = types[type].of[op];
        resolved->element_size = types[type].size;
    }
    return 0;
}
