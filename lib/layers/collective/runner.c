/* Carries out schedules: runs steps, matches messages with receives, and ends operations. */
#include "base/error.h"
#include "layers/collective/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_COPIED_FAR (64 * KIB)
#define MOST_SPARE_BYTES (32 * MIB) /* of all the teams together */

void runner_drop_messages(struct list *messages)
{
    while (!list_empty(messages)) {
        struct message *message = container_of(list_pop(messages), struct message, node);
        parcel_release(message->kept);
        free(message);
    }
}

void runner_free_operation(struct operation *operation)
{
    if (!operation)
        return;
    free(operation->schedule.steps);
    free(operation->schedule.scratch);
    free(operation);
}

static size_t size_of_spare(const struct operation *spare)
{
    return sizeof *spare + spare->schedule.scratch_size +
           spare->schedule.capacity * sizeof *spare->schedule.steps;
}

static struct operation *take_spare(parcel_team *team)
{
    struct operation *spare = team->spare;
    team->teams->spare_bytes -= spare ? size_of_spare(spare) : 0;
    team->spare = NULL;
    list_remove(&team->in_spares);
    return spare;
}

/* Taking over another team's keeps the heap from filling with holes. */
struct operation *runner_new_operation(parcel_team *team)
{
    struct teams *teams = team->teams;
    if (likely(team->spare))
        return take_spare(team);
    if (teams->spare_bytes < MOST_SPARE_BYTES / 2)
        return calloc(1, sizeof(struct operation));
    struct operation *operation =
        take_spare(container_of(teams->spares.next, parcel_team, in_spares));
    schedule_clear(&operation->schedule);
    return operation;
}

static void keep_as_spare(parcel_team *team, struct operation *operation)
{
    struct teams *teams = team->teams;
    runner_free_operation(take_spare(team));
    schedule_trim(&operation->schedule);
    team->spare = operation;
    teams->spare_bytes += size_of_spare(operation);
    list_append(&teams->spares, &team->in_spares);
    while (teams->spare_bytes > MOST_SPARE_BYTES)
        runner_free_operation(take_spare(container_of(teams->spares.next, parcel_team, in_spares)));
}

void runner_drop(parcel_team *team)
{
    if (--team->holds > 0)
        return;
    list_remove(&team->in_teams);
    list_remove(&team->in_retries);
    hash_table_remove(&team->teams->by_id, &team->by_id);
    runner_drop_messages(&team->messages);
    runner_free_operation(take_spare(team));
    free(team);
}

/* ---- Failure ---- */

/* Each member that hears of it tells its partners, so the news reaches all. One that has finished
 * and freed the team passes nothing on, so those who may wait for our messages are told too. */
void runner_break(parcel_team *team, const parcel_error *failure)
{
    size_t partners[MOST_PARTNERS];
    const struct operation *operation = team_running(team);
    if (team->failure.code < 0)
        return;
    team->failure = *failure;
    for (size_t count = plan_partners(&team->layout, partners); count > 0;)
        team->needs_news[partners[--count]] = true;
    for (size_t i = 0; operation && i < operation->schedule.count; i++)
        if (operation->schedule.steps[i].kind == STEP_SEND)
            team->needs_news[operation->schedule.steps[i].member] = true;
}

static void break_if_departed(parcel_team *team, const struct step *step)
{
    parcel_error error;
    if (step->kind == STEP_RECEIVE && !step->is_matched &&
        parcel_peer_state(team->teams->port, team->ranks[step->member], &error) < 0)
        runner_break(team, &error);
}

void runner_give_up_on_departed(parcel_team *team)
{
    const struct operation *operation = team_running(team);
    for (size_t i = operation ? operation->unwaited : 0; operation && i < operation->next; i++)
        break_if_departed(team, &operation->schedule.steps[i]);
}

static int post_copy(struct teams *teams, parcel_peer rank, struct message_header header,
                     const void *bytes, size_t size, parcel_error *error)
{
    unsigned char body[sizeof header + LARGEST_COPIED];
    memcpy(body, &header, sizeof header);
    if (size > 0)
        memcpy(body + sizeof header, bytes, size);
    return parcel_post(teams->port,
                       &(parcel_message){rank, teams->copied, 0, PARCEL_NOW, body,
                                         .body_size = sizeof header + size},
                       0, error);
}

int runner_tell(struct teams *teams, struct message_header id, parcel_peer rank,
                const parcel_error *failure)
{
    parcel_error whole;
    memset(&whole, 0, sizeof whole); /* so that no other memory of ours goes with it */
    whole.code = failure->code;
    whole.peer = failure->peer;
    memcpy(whole.text, failure->text, strlen(failure->text));
    id.signature = SIGNATURE_OF_FAILURE;
    return post_copy(teams, rank, id, &whole, offsetof(parcel_error, text) + strlen(whole.text),
                     NULL);
}

static void spread_failure(parcel_team *team)
{
    for (; team->members_told < team->layout.size; team->members_told++)
        if (team->needs_news[team->members_told] &&
            runner_tell(team->teams, team->id, team->ranks[team->members_told], &team->failure) ==
                PARCEL_EAGAIN)
            break;
    bool is_telling = team->members_told < team->layout.size;
    team->holds += (unsigned)is_telling - team->is_telling;
    team->is_telling = is_telling;
    if (is_telling)
        list_append_once(&team->teams->retries, &team->in_retries);
}

/* ---- Messages ---- */

static void end_transfer(parcel_team *team, const parcel_error *error, bool is_fetch)
{
    struct teams *teams = team->teams;
    lock_acquire(&teams->lock);
    struct operation *operation = team_running(team);
    operation->sends -= !is_fetch;
    operation->fetches -= is_fetch;
    operation->receives -= is_fetch;
    if (error)
        runner_break(team, error);
    runner_advance(team, true);
    lock_release(&teams->lock);
}

/* Its `arg` is not the team itself, which the program could give to parcel_withdraw. */
static void end_send(const parcel_error *error, void *layout)
{
    end_transfer(container_of(layout, parcel_team, layout), error, false);
}

static void end_fetch(const parcel_error *error, void *team)
{
    end_transfer(team, error, true);
}

/* Returns false if it must be tried again. */
static bool send_step(parcel_team *team, struct operation *operation, const struct step *step)
{
    struct teams *teams = team->teams;
    parcel_chunk chunk = parcel_chunk_of(step->from, step->size);
    parcel_peer rank = team->ranks[step->member];
    parcel_error error;
    /* Over a network a middling copy costs less than the ack of a lent chunk, or its registration.
     */
    bool is_near =
        teams->has_local_link && teams->hosts[rank] == teams->hosts[team->ranks[team->layout.own]];
    bool lends = step->size > (is_near ? LARGEST_COPIED : LARGEST_COPIED_FAR);
    parcel_message message = {
        rank,
        lends ? teams->lent : teams->copied,
        0,
        PARCEL_NOW,
        &operation->header,
        sizeof operation->header,
        &chunk,
        1,
        .completion = {.done = lends ? end_send : NULL, .arg = &team->layout}};
    int status = step->size <= LARGEST_COPIED
                     ? post_copy(teams, rank, operation->header, step->from, step->size, &error)
                     : parcel_post(teams->port, &message, 0, &error);
    operation->sends += status == 0 && lends;
    if (status == PARCEL_EAGAIN)
        list_append_once(&teams->retries, &team->in_retries);
    else if (status < 0)
        runner_break(team, &error);
    return status == 0;
}

static void receive_step(parcel_team *team, struct operation *operation, struct step *step,
                         uint32_t signature, parcel *p)
{
    bool is_lent = runner_is_lent(p);
    parcel_chunk bytes = parcel_chunk_count(p) == 1
                             ? *parcel_chunks(p)
                             : parcel_chunk_of((const struct message_header *)parcel_body(p) + 1,
                                               parcel_body_size(p) - sizeof(struct message_header));
    size_t size = bytes.size;
    parcel_error error = {0};
    step->is_matched = true;
    if (signature != operation->header.signature)
        fail_peer(&error, PARCEL_EINVAL, parcel_source(p),
                  "the %s of rank %" PRIu64 " does not match what rank %" PRIu64
                  " started: they differ in kind, size, root or reduction",
                  operation->request.name, team->ranks[team->layout.own], parcel_source(p));
    else if (size != step->size)
        fail_peer(&error, PARCEL_EINVAL, parcel_source(p),
                  "the %s of rank %" PRIu64 " expects %zu bytes from rank %" PRIu64
                  ", which has sent %zu",
                  operation->request.name, team->ranks[team->layout.own], step->size,
                  parcel_source(p), size);
    else if (is_lent)
        operation->fetches +=
            parcel_fetch(p, &(parcel_chunk){.data = step->to, .size = size}, 1,
                         &(parcel_completion){.done = end_fetch, .arg = team}, &error) == 0;
    else if (size > 0)
        memcpy(step->to, bytes.data, size);
    operation->receives -= !is_lent;
    if (error.code < 0)
        runner_break(team, &error);
}

bool runner_take(parcel_team *team, uint32_t signature, parcel *p)
{
    struct operation *operation = team_running(team);
    if (!operation || team->failure.code < 0)
        return team->failure.code < 0;
    struct step *steps = operation->schedule.steps;
    for (struct step *step = steps + operation->unwaited; step < steps + operation->next; step++)
        if (step->kind == STEP_RECEIVE && !step->is_matched &&
            team->ranks[step->member] == parcel_source(p)) {
            receive_step(team, operation, step, signature, p);
            return true;
        }
    return false;
}

static void begin_receive(parcel_team *team, struct operation *operation, struct step *step)
{
    operation->receives++;
    step->is_matched = false;
    list_each (struct message, message, &team->messages, node) {
        if (parcel_source(message->kept) != team->ranks[step->member])
            continue;
        receive_step(team, operation, step, message->signature, message->kept);
        list_remove(&message->node);
        parcel_release(message->kept);
        free(message);
        return;
    }
    if (unlikely(team->teams->has_departures))
        break_if_departed(team, step);
}

/* ---- Steps ---- */

/* The user's combiner, and long loops, run with the lock left. */
static void compute(parcel_team *team, const struct operation *operation, const struct step *step)
{
    const parcel_reduction *reduction = &operation->reduction;
    bool leaves_lock = step->size > LARGEST_COPIED || !reduction->type;
    if (leaves_lock)
        lock_release(&team->teams->lock);
    if (step->kind == STEP_COPY)
        memmove(step->to, step->from, step->size);
    else
        reduction->combine(step->to, step->from, step->right, step->size / reduction->element_size,
                           reduction->arg);
    if (leaves_lock)
        lock_acquire(&team->teams->lock);
}

/* Returns false if the step has to wait. */
static bool run_step(parcel_team *team, struct operation *operation, struct step *step)
{
    if (step->kind == STEP_SEND)
        return send_step(team, operation, step);
    if (step->kind == STEP_RECEIVE) {
        begin_receive(team, operation, step);
    } else if (step->kind == STEP_COPY || step->kind == STEP_COMBINE) {
        compute(team, operation, step);
    } else {
        if (operation->receives > 0 || (step->kind == STEP_WAIT_ALL && operation->sends > 0))
            return false;
        operation->unwaited = operation->next;
    }
    return true;
}

/* Even a failed one is not over while the port has any of its buffers. */
static bool is_over(parcel_team *team, struct operation *operation)
{
    while (team->failure.code == 0 && operation->next < operation->schedule.count &&
           run_step(team, operation, &operation->schedule.steps[operation->next]))
        operation->next++;
    return team->failure.code < 0 ? operation->sends + operation->fetches == 0
                                  : operation->next == operation->schedule.count;
}

static void finish(parcel_team *team, struct operation *operation)
{
    parcel_completion completion = operation->completion;
    const parcel_error *failure = team->failure.code < 0 ? &team->failure : NULL;
    list_remove(&operation->in_team);
    keep_as_spare(team, operation);
    if (!failure)
        atomic_store_explicit(&team->succeeded, team->finished + 1, memory_order_relaxed);
    if (completion.done || completion.release) {
        lock_release(&team->teams->lock);
        if (completion.done)
            completion.done(failure, completion.arg);
        if (completion.release)
            completion.release(completion.arg);
        lock_acquire(&team->teams->lock);
    }
    atomic_store_explicit(&team->finished, team->finished + 1, memory_order_release);
}

/* A parcel with no body has the port run this team again, in a callback. */
static void come_back(parcel_team *team)
{
    struct teams *teams = team->teams;
    list_append_once(&teams->retries, &team->in_retries);
    int status = parcel_send(teams->port, parcel_rank(teams->port), teams->copied, NULL, 0);
    (void)status; /* after a refusal there will be room, or the port will close */
}

void runner_advance(parcel_team *team, bool is_in_callback)
{
    team->is_contended = team->is_running;
    if (team->is_running)
        return;
    team->is_running = true;
    team->holds++;
    for (struct operation *operation;
         (operation = team_running(team)) != NULL && is_over(team, operation);) {
        if (!is_in_callback && (operation->completion.done || operation->completion.release)) {
            come_back(team);
            break;
        }
        finish(team, operation);
    }
    if (unlikely(team->failure.code < 0)) {
        runner_drop_messages(&team->messages);
        spread_failure(team);
    }
    if (unlikely(team->is_contended && !is_in_callback))
        parcel_wake(team->teams->port);
    team->is_running = false;
    runner_drop(team);
}
