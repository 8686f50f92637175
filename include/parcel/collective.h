/* Collectives over a job, or over a team of its ranks. The rules at the top of <parcel/parcel.h>
 * hold here too.
 *
 *  - Every member starts a team's operations in the same order, with matching arguments. They run
 *    one after another, and those of different teams run side by side.
 *  - With a `completion` an operation never blocks, ignores `timeout_ms`, and may be started by a
 *    callback. With NULL it is blocking. After ETIMEDOUT or ESTOPPED it goes on, and still has your
 *    buffers: call parcel_team_wait, and not the operation again, before you use them.
 *  - Input and output may overlap only as each operation says. Otherwise it fails with EINVAL.
 *  - If a member is lost, the operation fails with EPEER on every survivor that has not finished.
 *    If the members' arguments do not match, it fails with EINVAL. Either *breaks* the team: its
 *    later operations fail in the same way, on every member. parcel_team_shrink makes a new one.
 *  - An operation that is refused with EINVAL for its own arguments breaks the team too, so that
 *    the other members do not wait for it. Operations also fail with ENOMEM, ESTATE or ECLOSED.
 *    After parcel_abort, pending ones end in parcel_close, with EABORTED.
 *  - parcel_drain may wait for an operation that only some members have started. */
#ifndef PARCEL_COLLECTIVE_H
#define PARCEL_COLLECTIVE_H

#include <parcel/parcel.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Its members are numbered from 0. It is freed when its port closes, if it has not been before. */
typedef struct parcel_team parcel_team;

/* ---- Teams ---- */

/* Blocking and collective, and once for a port. Makes the team of all ranks, in order. If a rank
 * has been lost the team is broken, and can be shrunk. Fails with ETIMEDOUT, ESTOPPED, EABORTED,
 * ENOMEM, ESTATE or EEXIST, and cannot be tried again. */
PARCEL_MUST_CHECK int parcel_team_of_job(parcel_port *port, parcel_team **team, int timeout_ms,
                                         parcel_error *error);

/* Makes a team of some of the job's ranks, in the order given, with no communication. Only they
 * call it. `sibling` is any team of the port. Teams with the same ranks and `tag` must be made in
 * the same order by all of them. Fails with EINVAL or ENOMEM. */
PARCEL_MUST_CHECK int parcel_team_create(parcel_team *sibling, const parcel_peer *ranks,
                                         size_t count, uint64_t tag, parcel_team **team,
                                         parcel_error *error);

/* Blocking, and collective over the members that are left. Makes a team of them, in the same order,
 * without any that is in parcel_close. The old team must still be freed. A rank that was evicted
 * counts as lost only once every member has evicted it. After ETIMEDOUT, the next call goes on with
 * the same shrink. Also fails as an operation does. */
PARCEL_MUST_CHECK int parcel_team_shrink(parcel_team *team, parcel_team **survivors, int timeout_ms,
                                         parcel_error *error);

/* Breaks the team with ECANCELED, on every member. A pending operation then ends as soon as the
 * port has let go of its buffers, which for a large one needs its peers' progress. Never blocks. */
void parcel_team_cancel(parcel_team *team);

/* Fails with ESTATE while an operation is pending. NULL is ignored. */
int parcel_team_free(parcel_team *team);

size_t parcel_team_size(const parcel_team *team);
/* This port's number in the team; and the rank of a member, or PARCEL_NO_PEER. */
size_t parcel_team_index(const parcel_team *team);
parcel_peer parcel_team_rank(const parcel_team *team, size_t index);

/* Blocking. Waits for the operations that have been started, and fails if the team is broken. */
PARCEL_MUST_CHECK int parcel_team_wait(parcel_team *team, int timeout_ms, parcel_error *error);

/* ---- Reductions ---- */

typedef enum parcel_type {
    PARCEL_INT8 = 1,
    PARCEL_UINT8,
    PARCEL_INT16,
    PARCEL_UINT16,
    PARCEL_INT32,
    PARCEL_UINT32,
    PARCEL_INT64,
    PARCEL_UINT64,
    PARCEL_FLOAT,
    PARCEL_DOUBLE
} parcel_type;

/* Integers wrap around, and a NaN always comes out. The last three are for integers alone. */
typedef enum parcel_op {
    PARCEL_SUM = 1,
    PARCEL_PRODUCT,
    PARCEL_MIN,
    PARCEL_MAX,
    PARCEL_BIT_AND,
    PARCEL_BIT_OR,
    PARCEL_BIT_XOR
} parcel_op;

/* Sets out[i] to left[i] combined with right[i], where `left` is from the earlier members. It must
 * be associative, and need not be commutative. `out` may be either of the others. It runs with no
 * lock held, in any call for its team or in a callback, and must not call the library. */
typedef void parcel_combiner(void *out, const void *left, const void *right, size_t count,
                             void *arg);

/* Either `type` and `op`, or the rest. The order of combination depends only on the size of the
 * team, so a floating-point result has the same bits on every member and in every run. */
typedef struct parcel_reduction {
    parcel_type type;
    parcel_op op;
    parcel_combiner *combine;
    size_t element_size;
    void *arg;
} parcel_reduction;

/* ---- Operations. `root` is a member's number. ---- */

PARCEL_MUST_CHECK int parcel_team_barrier(parcel_team *team, const parcel_completion *completion,
                                          int timeout_ms, parcel_error *error);

PARCEL_MUST_CHECK int parcel_broadcast(parcel_team *team, void *data, size_t size, size_t root,
                                       const parcel_completion *completion, int timeout_ms,
                                       parcel_error *error);

/* `in` and `out` have `count` elements, and may be the same. Only the root needs an `out`. */
PARCEL_MUST_CHECK int parcel_reduce(parcel_team *team, const void *in, void *out, size_t count,
                                    const parcel_reduction *reduction, size_t root,
                                    const parcel_completion *completion, int timeout_ms,
                                    parcel_error *error);

PARCEL_MUST_CHECK int parcel_allreduce(parcel_team *team, const void *in, void *out, size_t count,
                                       const parcel_reduction *reduction,
                                       const parcel_completion *completion, int timeout_ms,
                                       parcel_error *error);

/* `all` gets every member's `size` bytes, in order. `mine` may be its own place in `all`. */
PARCEL_MUST_CHECK int parcel_allgather(parcel_team *team, const void *mine, void *all, size_t size,
                                       const parcel_completion *completion, int timeout_ms,
                                       parcel_error *error);

/* Sends to[i] to member i, and receives from[i] from it, whose size must be what that member sends.
 * Each array has a chunk for every member, and is free on return. Chunks that are sent may
 * overlap, and from[i] may be the same chunk as to[i]. A wrong size fails at least the member that
 * was to receive it. */
PARCEL_MUST_CHECK int parcel_alltoall(parcel_team *team, const parcel_chunk *to,
                                      const parcel_chunk *from, const parcel_completion *completion,
                                      int timeout_ms, parcel_error *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
