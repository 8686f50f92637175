/* The public functions for operations: they plan, start and wait. */
#include "base/error.h"
#include "layers/collective/state.h"

#include <inttypes.h>
#include <stdlib.h>

/* ---- Starting ---- */

static int plan(const parcel_team *team, const struct request *request, struct operation *operation,
                parcel_error *error)
{
    static const parcel_reduction bytes = {PARCEL_UINT8, PARCEL_BIT_OR, NULL, 0, NULL};
    const struct layout *layout = &team->layout;
    struct schedule *schedule = &operation->schedule;
    const parcel_reduction *reduction = &operation->reduction;
    schedule_clear(schedule);
    operation->request = *request;
    operation->given = request->reduction ? *request->reduction : (parcel_reduction){0};
    int status = combiner_resolve(request->kind == REDUCE ? request->reduction : &bytes,
                                  &operation->reduction, error);
    if (status < 0 ||
        (status = arguments_check(layout, request, reduction->element_size, error)) < 0)
        return status;
    if (request->kind == BARRIER)
        plan_barrier(schedule, layout);
    else if (request->kind == BROADCAST)
        plan_broadcast(schedule, layout, request->out, request->count, request->root);
    else if (request->kind == REDUCE)
        plan_reduce(schedule, layout, request->in, request->out, request->count,
                    reduction->element_size, request->root);
    else if (request->kind == ALLGATHER)
        plan_allgather(schedule, layout, request->in, request->out, request->count);
    else
        plan_alltoall(schedule, layout, request->to, request->from);
    schedule_wait(schedule, STEP_WAIT_ALL);
    uint64_t arguments[] = {request->kind,   request->count, request->root,
                            reduction->type, reduction->op,  reduction->element_size};
    uint64_t hash = 0;
    for (size_t i = 0; i < count_of(arguments); i++)
        hash = (hash ^ hash >> 29 ^ arguments[i]) * UINT64_C(0x9e3779b97f4a7c15);
    operation->header = team->id;
    operation->header.signature = (uint32_t)(hash >> 32) | 1;
    return schedule->is_short ? fail_plainly(error, PARCEL_ENOMEM) : 0;
}

/* As in a solver's loop. */
static bool is_repeat(const struct operation *operation, const struct request *request)
{
    const struct request *last = &operation->request;
    const parcel_reduction *now = request->reduction;
    const parcel_reduction *then = &operation->given;
    return operation->schedule.count > 0 && request->kind == last->kind &&
           request->kind != ALLTOALL && request->in == last->in && request->out == last->out &&
           request->count == last->count && request->root == last->root &&
           (request->kind != REDUCE ||
            (now && now->type == then->type && now->op == then->op &&
             now->combine == then->combine && now->element_size == then->element_size &&
             now->arg == then->arg));
}

/* With the lock held. */
static int add(parcel_team *team, const struct request *request,
               const parcel_completion *completion, parcel_error *error)
{
    struct operation *operation = runner_new_operation(team);
    if (!operation)
        return fail_plainly(error, PARCEL_ENOMEM);
    operation->next = operation->unwaited = operation->sends = operation->receives =
        operation->fetches = 0;
    operation->completion = completion ? *completion : (parcel_completion){0};
    int status = is_repeat(operation, request) ? 0 : plan(team, request, operation, error);
    if (status < 0)
        runner_free_operation(operation);
    else
        list_append(&team->operations, &operation->in_team);
    return status;
}

/* A refusal has broken the team, whose failure then never changes. */
static int begin(parcel_team *team, const struct request *request,
                 const parcel_completion *completion, uint64_t *count)
{
    struct teams *teams = team->teams;
    parcel_error refusal;
    lock_acquire(&teams->lock);
    if (team->failure.code == 0 && add(team, request, completion, &refusal) < 0) {
        error_append(&refusal, " (on rank %" PRIu64 ")", team->ranks[team->layout.own]);
        runner_break(team, &refusal);
        parcel_wake(teams->port); /* for a thread that waits for an earlier one */
    }
    int status = team->failure.code;
    *count = team->started += status == 0;
    runner_advance(team, false);
    lock_release(&teams->lock);
    return status;
}

/* ---- Waiting ---- */

struct goal {
    parcel_team *team;
    uint64_t count; /* of its operations that must have finished */
    /* One that has yet to be started, by the first test. A callback's wait is refused before that.
     */
    const struct request *request;
    int refusal;
};

static bool is_reached(void *arg)
{
    struct goal *goal = arg;
    if (goal->request)
        goal->refusal = begin(goal->team, goal->request, NULL, &goal->count);
    goal->request = NULL;
    return goal->refusal < 0 ||
           atomic_load_explicit(&goal->team->finished, memory_order_acquire) >= goal->count;
}

static int explain_wait(parcel_team *team, parcel_error *error)
{
    const struct operation *operation = team_running(team);
    for (size_t i = operation ? operation->unwaited : 0; operation && i < operation->next; i++) {
        const struct step *step = &operation->schedule.steps[i];
        if (step->kind == STEP_RECEIVE && !step->is_matched)
            return fail_peer(error, PARCEL_ETIMEDOUT, team->ranks[step->member],
                             "the %s timed out waiting for rank %" PRIu64
                             ", or for a member that it waits for",
                             operation->request.name, team->ranks[step->member]);
    }
    return fail(error, PARCEL_ETIMEDOUT, "the %s timed out waiting for its transfers",
                operation ? operation->request.name : "collective");
}

static int wait_for(struct goal goal, int timeout_ms, parcel_error *error)
{
    parcel_team *team = goal.team;
    bool is_for_one = goal.request; /* which a later one's failure does not concern */
    int status = parcel_wait(team->teams->port, is_reached, &goal, timeout_ms, error);
    if (likely(status == 0 && is_for_one && goal.refusal == 0 && team->succeeded >= goal.count))
        return 0;
    lock_acquire(&team->teams->lock);
    if (status == PARCEL_ETIMEDOUT)
        explain_wait(team, error);
    else if (status == 0 && (status = team->failure.code) < 0 && error)
        *error = team->failure;
    lock_release(&team->teams->lock);
    return status;
}

int parcel_team_wait(parcel_team *team, int timeout_ms, parcel_error *error)
{
    lock_acquire(&team->teams->lock);
    uint64_t count = team->started;
    team->is_contended = true;
    lock_release(&team->teams->lock);
    return wait_for((struct goal){team, .count = count}, timeout_ms, error);
}

/* ---- The operations ---- */

static int start(parcel_team *team, const struct request *request,
                 const parcel_completion *completion, int timeout_ms, parcel_error *error)
{
    if (!completion)
        return wait_for((struct goal){team, .request = request}, timeout_ms, error);
    int status = begin(team, request, completion, &(uint64_t){0});
    if (status < 0 && error)
        *error = team->failure;
    return status;
}

/* A root that happens to be EVERY_MEMBER is no member. */
static size_t as_root(size_t root)
{
    return min_u64(root, EVERY_MEMBER - 1);
}

int parcel_team_barrier(parcel_team *team, const parcel_completion *completion, int timeout_ms,
                        parcel_error *error)
{
    return start(team, &(struct request){BARRIER, .name = "barrier"}, completion, timeout_ms,
                 error);
}

int parcel_broadcast(parcel_team *team, void *data, size_t size, size_t root,
                     const parcel_completion *completion, int timeout_ms, parcel_error *error)
{
    return start(team,
                 &(struct request){BROADCAST, "broadcast", data, data, size, .root = as_root(root)},
                 completion, timeout_ms, error);
}

int parcel_reduce(parcel_team *team, const void *in, void *out, size_t count,
                  const parcel_reduction *reduction, size_t root,
                  const parcel_completion *completion, int timeout_ms, parcel_error *error)
{
    return start(
        team,
        &(struct request){REDUCE, "reduce", in, out, count, as_root(root), .reduction = reduction},
        completion, timeout_ms, error);
}

int parcel_allreduce(parcel_team *team, const void *in, void *out, size_t count,
                     const parcel_reduction *reduction, const parcel_completion *completion,
                     int timeout_ms, parcel_error *error)
{
    return start(team,
                 &(struct request){REDUCE, "allreduce", in, out, count, EVERY_MEMBER,
                                   .reduction = reduction},
                 completion, timeout_ms, error);
}

int parcel_allgather(parcel_team *team, const void *mine, void *all, size_t size,
                     const parcel_completion *completion, int timeout_ms, parcel_error *error)
{
    return start(team, &(struct request){ALLGATHER, "allgather", mine, all, .count = size},
                 completion, timeout_ms, error);
}

int parcel_alltoall(parcel_team *team, const parcel_chunk *to, const parcel_chunk *from,
                    const parcel_completion *completion, int timeout_ms, parcel_error *error)
{
    return start(team, &(struct request){ALLTOALL, "all-to-all", .to = to, .from = from},
                 completion, timeout_ms, error);
}
