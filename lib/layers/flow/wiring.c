/* Changes the wiring, and waits until the change has been seen. */
#include "base/clock.h"
#include "base/error.h"
#include "layers/flow/consumer.h"

#include <string.h>

/* What each starts with. */
static int begin(parcel_flow *flow, const char *what, const char *given, char name[NAME_SIZE],
                 parcel_error *error)
{
    int status = flow_check_may_block(flow, error);
    return status < 0 ? status : flow_parse_name(what, given, name, error);
}

/* A route's queues, and those behind them, must not forget where their items have come from. */
static int replace_route(parcel_flow *flow, const char *name, const char *value, uint64_t deadline,
                         parcel_error *error)
{
    struct route_record old;
    struct route_record new;
    int status = flow_sync(flow, deadline, error);
    flow_lock(flow);
    bool was_bound = parse_route(table_get(&flow->table, "routes/%s", name), &old);
    flow_unlock(flow);
    if (status == 0 && !was_bound && !value)
        return fail(error, PARCEL_ENOENT, "flow \"%s\" has no route \"%s\"", flow->name, name);
    bool stays = was_bound && parse_route(value, &new) && strcmp(new.output, old.output) == 0 &&
                 strcmp(new.target, old.target) == 0;
    if (status == 0 && was_bound && !stays)
        status = flow_write(flow, flow_key(flow, "former/%s/%s", old.target, old.output), "",
                            deadline, error);
    if (status == 0)
        status = flow_write(flow, flow_key(flow, "routes/%s", name), value, deadline, error);
    return status < 0 ? status : flow_sync(flow, deadline, error);
}

int parcel_flow_bind(parcel_flow *flow, const parcel_route *route, int timeout_ms,
                     parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    char name[NAME_SIZE];
    char value[256];
    struct route_record record = {.set = ""};
    int status = begin(flow, "a route", route->name, name, error);
    if (status < 0)
        return status;
    if (flow_check_zeroed(route->reserved, error) < 0 ||
        flow_parse_name("an output", route->output, record.output, error) < 0 ||
        flow_parse_name("a queue or a group", route->target, record.target, error) < 0 ||
        (route->set && flow_parse_name("a set", route->set, record.set, error) < 0))
        return PARCEL_EINVAL;
    if (route->flags & ~PARCEL_REDELIVER)
        return fail(error, PARCEL_EINVAL, "route \"%s\" has unknown flags", name);
    snprintf(value, sizeof value, "%s %s %s %s", record.output, record.target,
             route->flags & PARCEL_REDELIVER ? "redeliver" : "fail", record.set);
    return replace_route(flow, name, value, deadline, error);
}

int parcel_flow_unbind(parcel_flow *flow, const char *route, int timeout_ms, parcel_error *error)
{
    char name[NAME_SIZE];
    int status = begin(flow, "a route", route, name, error);
    return status < 0 ? status : replace_route(flow, name, NULL, deadline_after(timeout_ms), error);
}

int parcel_flow_group(parcel_flow *flow, const char *name, parcel_policy policy, int timeout_ms,
                      parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    char group[NAME_SIZE];
    const char *value = format_group((int)policy);
    int status = begin(flow, "a group", name, group, error);
    if (status < 0 || !value)
        return status < 0 ? status : fail(error, PARCEL_EINVAL, "%d is not a policy", (int)policy);
    struct store_key key = flow_key(flow, "names/%s", group);
    size_t size = strlen(value);
    status =
        parcel_store_compare_set(flow->store, key.text, NULL, 0, value, size, timeout_ms, error);
    if (status == PARCEL_EDIFFERS)
        status = parcel_store_compare_set(flow->store, key.text, value, size, value, size,
                                          milliseconds_until(deadline), error);
    if (status == PARCEL_EDIFFERS)
        return fail(error, PARCEL_EEXIST,
                    "flow \"%s\" has a queue, or a group with another policy, named \"%s\"",
                    flow->name, group);
    return status < 0 ? flow_blame_store(flow, status, error) : flow_sync(flow, deadline, error);
}

static int change_group(parcel_queue *queue, const char *group, bool joins, int timeout_ms,
                        parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    uint64_t deadline = deadline_after(timeout_ms);
    char name[NAME_SIZE];
    int status = begin(flow, "a group", group, name, error);
    if (status < 0)
        return status;
    flow_lock(flow);
    bool is_retired = queue->is_retired;
    if (!joins && !is_retired)
        inputs_note_leaving(queue);
    flow_unlock(flow);
    if (is_retired)
        return fail(error, PARCEL_ESTATE, "queue \"%s\" has been retired", queue->name);
    if (joins && (status = inputs_publish(queue, name, deadline, error)) < 0)
        return status;
    struct store_key key = flow_key(flow, "joins/%s/%s", name, queue->name);
    status = joins ? parcel_store_claim(flow->store, key.text, "", 0, timeout_ms, error)
                   : parcel_store_delete(flow->store, key.text, timeout_ms, error);
    if (status == PARCEL_EEXIST || status == PARCEL_ENOENT)
        return fail(error, status, "queue \"%s\" is %s group \"%s\"", queue->name,
                    joins ? "already in" : "not in", name);
    return status < 0 ? flow_blame_store(flow, status, error) : flow_sync(flow, deadline, error);
}

int parcel_flow_join(parcel_queue *queue, const char *group, int timeout_ms, parcel_error *error)
{
    return change_group(queue, group, true, timeout_ms, error);
}

int parcel_flow_leave(parcel_queue *queue, const char *group, int timeout_ms, parcel_error *error)
{
    return change_group(queue, group, false, timeout_ms, error);
}

/* ---- Waiting for changes to be seen ---- */

/* A number that has been raised in the store, behind the changes. */
struct mark {
    parcel_flow *flow;
    int64_t value;
};

static int await_mark(parcel_flow *flow, const char *key, flow_attempt *is_seen, uint64_t deadline,
                      parcel_error *error)
{
    struct mark mark = {flow, 0};
    int status =
        parcel_store_add(flow->store, key, 1, &mark.value, milliseconds_until(deadline), error);
    return status < 0 ? flow_blame_store(flow, status, error)
                      : flow_await_until(flow, is_seen, &mark, deadline, error);
}

static int is_synced(void *arg, parcel_error *error)
{
    const struct mark *mark = arg;
    const parcel_flow *flow = mark->flow;
    if (table_number(&flow->table, "marks/%s", flow->member) >= (uint64_t)mark->value)
        return 0;
    if (flow->store_error.code != 0)
        return fail(error, PARCEL_ESTORE, "%s", flow->store_error.text);
    return fail(error, PARCEL_EAGAIN, "the change has not come back from the store");
}

int flow_sync(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    return await_mark(flow, flow_key(flow, "marks/%s", flow->member).text, is_synced, deadline,
                      error);
}

/* This member is among them, so its copy has every member that came before the revision. */
static int is_settled(void *arg, parcel_error *error)
{
    const struct mark *revision = arg;
    const parcel_flow *flow = revision->flow;
    int status = 0;
    table_each (seen, &flow->table, "seen/") {
        if (parse_number(seen.value) >= (uint64_t)revision->value ||
            (member_has(&flow->table, seen.name, FACT_SILENT) && strcmp(seen.name, flow->id) != 0))
            continue;
        if (status == 0)
            fail(error, PARCEL_EAGAIN, "these members have not seen the changes:");
        error_append(error, "%s %.*s", status ? "," : "", (int)strcspn(seen.name, ","), seen.name);
        status = PARCEL_EAGAIN;
    }
    return status < 0 && flow->store_error.code != 0
               ? fail(error, PARCEL_ESTORE, "%s", flow->store_error.text)
               : status;
}

static int settle(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    return await_mark(flow, flow_key(flow, "revision").text, is_settled, deadline, error);
}

int parcel_flow_settle(parcel_flow *flow, int timeout_ms, parcel_error *error)
{
    int status = flow_check_may_block(flow, error);
    return status < 0 ? status : settle(flow, deadline_after(timeout_ms), error);
}

enum step { STEP_PAUSE, STEP_CLEAR, STEP_RESUME };

static int take_step(parcel_flow *flow, const char *set, enum step step, int timeout_ms,
                     parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    char name[NAME_SIZE];
    int status = begin(flow, "a set", set, name, error);
    if (status < 0)
        return status;
    struct store_key key = flow_key(flow, "%s/%s", step == STEP_CLEAR ? "epochs" : "paused", name);
    status = step == STEP_RESUME
                 ? parcel_store_delete(flow->store, key.text, timeout_ms, error)
                 : parcel_store_add(flow->store, key.text, 1, NULL, timeout_ms, error);
    return status < 0 && status != PARCEL_ENOENT ? flow_blame_store(flow, status, error)
                                                 : settle(flow, deadline, error);
}

int parcel_flow_pause(parcel_flow *flow, const char *set, int timeout_ms, parcel_error *error)
{
    return take_step(flow, set, STEP_PAUSE, timeout_ms, error);
}

int parcel_flow_clear(parcel_flow *flow, const char *set, int timeout_ms, parcel_error *error)
{
    return take_step(flow, set, STEP_CLEAR, timeout_ms, error);
}

int parcel_flow_resume(parcel_flow *flow, const char *set, int timeout_ms, parcel_error *error)
{
    return take_step(flow, set, STEP_RESUME, timeout_ms, error);
}
