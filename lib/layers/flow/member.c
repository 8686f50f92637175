/* What every part of a flow uses. */
#include "layers/flow/member.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* ---- Memory ---- */

void *flow_alloc(parcel_flow *flow, size_t size)
{
    void *block = flow->free_blocks;
    if (size > BLOCK_SIZE || !block)
        return malloc(max_u64(size, BLOCK_SIZE));
    flow->free_blocks = *(void **)block;
    return block;
}

void flow_free(parcel_flow *flow, void *block, size_t size)
{
    if (size > BLOCK_SIZE) {
        free(block);
        return;
    }
    *(void **)block = flow->free_blocks;
    flow->free_blocks = block;
}

struct set *set_acquire(parcel_flow *flow, const char *name)
{
    list_each (struct set, set, &flow->sets, in_flow) {
        if (strcmp(set->name, name) == 0) {
            set->references++;
            return set;
        }
    }
    struct set *set = calloc(1, sizeof *set);
    if (set) {
        snprintf(set->name, sizeof set->name, "%s", name);
        set->references = 1;
        set->epoch = (uint16_t)table_number(&flow->table, "epochs/%s", name);
        list_append(&flow->sets, &set->in_flow);
    }
    return set;
}

void set_release(struct set *set)
{
    if (set && --set->references == 0) {
        list_remove(&set->in_flow);
        free(set);
    }
}

/* ---- Posting ---- */

/* If the port has no room for it, its event for room will do as well. */
void flow_schedule(parcel_flow *flow)
{
    if (!flow->is_scheduled)
        flow->is_scheduled = parcel_send(flow->port, parcel_rank(flow->port),
                                         flow->actions[ACTION_SCHEDULED], NULL, 0) == 0;
}

/* A control message that is waiting for room. */
struct pending_control {
    struct list in_flow;
    parcel_peer to;
    struct control control;
};

/* False if it must be tried again. To a peer that has gone, nothing more need be said. */
static bool post(parcel_flow *flow, parcel_peer to, const struct control *control, uint64_t flags)
{
    parcel_message message = {.to = to,
                              .action = flow->actions[ACTION_CONTROL],
                              .flags = flags,
                              .body = control,
                              .body_size = control->text[0] ? sizeof *control
                                                            : offsetof(struct control, text)};
    int status = parcel_post(flow->port, &message, 0, NULL);
    if (status == PARCEL_ENOMEM)
        parcel_abort(flow->port, "a flow ran out of memory");
    return status != PARCEL_EAGAIN;
}

static bool is_backlogged_before(const parcel_flow *flow, const struct list *place, parcel_peer to)
{
    for (struct list *node = flow->backlog.next; node != place; node = node->next)
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed had left the list
        if (container_of(node, struct pending_control, in_flow)->to == to)
            return true;
    return false;
}

void flow_send_control(parcel_flow *flow, parcel_peer to, const struct control *control,
                       uint64_t flags)
{
    if (!is_backlogged_before(flow, &flow->backlog, to) && post(flow, to, control, flags))
        return;
    struct pending_control *pending = malloc(sizeof *pending);
    if (!pending) {
        /* The peer would otherwise wait for it for ever. */
        parcel_abort(flow->port, "a flow ran out of memory");
        return;
    }
    *pending = (struct pending_control){.to = to, .control = *control};
    list_append(&flow->backlog, &pending->in_flow);
}

void flow_retry_backlog(parcel_flow *flow)
{
    list_each (struct pending_control, pending, &flow->backlog, in_flow) {
        if (!is_backlogged_before(flow, &pending->in_flow, pending->to) &&
            post(flow, pending->to, &pending->control, 0)) {
            list_remove(&pending->in_flow);
            free(pending);
        }
    }
}

/* ---- Waiting ---- */

static int check_error(const parcel_flow *flow, parcel_error *error)
{
    return flow->error.code == 0 ? 0 : fail(error, flow->error.code, "%s", flow->error.text);
}

static bool is_true(void *arg)
{
    (void)arg;
    return true;
}

int flow_check_may_block(parcel_flow *flow, parcel_error *error)
{
    if (parcel_wait(flow->port, is_true, NULL, 0, NULL) == PARCEL_ESTATE)
        return fail(
            error, PARCEL_ESTATE,
            "a blocking function needs a running port, and cannot be called from a callback");
    flow_lock(flow);
    int status = check_error(flow, error);
    flow_unlock(flow);
    return status;
}

struct awaited {
    parcel_flow *flow;
    flow_attempt *attempt;
    void *arg;
    parcel_error *error;
    int status;
};

static bool is_decided(void *arg)
{
    struct awaited *awaited = arg;
    parcel_flow *flow = awaited->flow;
    flow_lock(flow);
    awaited->status = likely(flow->error.code == 0) ? awaited->attempt(awaited->arg, awaited->error)
                                                    : check_error(flow, awaited->error);
    flow_unlock(flow);
    return awaited->status != PARCEL_EAGAIN && awaited->status != PARCEL_ENOENT;
}

int flow_await(parcel_flow *flow, flow_attempt *attempt, void *arg, int timeout_ms,
               parcel_error *error)
{
    struct awaited awaited = {flow, attempt, arg, NULL, 0};
    int waited = 0;
    if (!is_decided(&awaited) && timeout_ms != 0)
        waited = parcel_wait(flow->port, is_decided, &awaited, timeout_ms, error);
    if (likely(awaited.status == 0))
        return 0;
    if (waited < 0 && waited != PARCEL_ETIMEDOUT)
        return waited;
    awaited.error = error;
    is_decided(&awaited);
    if (awaited.status != PARCEL_EAGAIN || timeout_ms == 0)
        return awaited.status;
    if (error) {
        parcel_error reason = *error;
        fail(error, PARCEL_ETIMEDOUT, "timed out: %s", reason.text);
    }
    return PARCEL_ETIMEDOUT;
}

int flow_await_until(parcel_flow *flow, flow_attempt *attempt, void *arg, uint64_t deadline,
                     parcel_error *error)
{
    int left = milliseconds_until(deadline);
    return flow_await(flow, attempt, arg, left != 0 ? left : 1, error);
}

/* ---- Names ---- */

int flow_parse_name(const char *what, const char *given, char name[NAME_SIZE], parcel_error *error)
{
    bool is_name = given && text_trim(given, name, NAME_SIZE) && name[0];
    for (const char *at = name; is_name && *at; at++)
        is_name = (unsigned char)*at > ' ' && !strchr(",/\x7f", *at);
    return is_name ? 0
                   : fail(error, PARCEL_EINVAL,
                          "\"%.80s\" cannot name %s: a name is 1 to %d bytes, with no space, comma "
                          "or slash",
                          given ? given : "", what, NAME_SIZE - 1);
}

int flow_check_zeroed(const uint64_t reserved[4], parcel_error *error)
{
    if (flow_is_zeroed(reserved))
        return 0;
    return fail(error, PARCEL_EINVAL, "the struct was not zeroed first");
}

/* ---- The store ---- */

PRINTF_LIKE(2, 0)
static struct store_key format_key(const parcel_flow *flow, const char *format, va_list arguments)
{
    struct store_key key;
    size_t used = (size_t)snprintf(key.text, sizeof key.text, "flow/%s/", flow->name);
    vsnprintf(key.text + used, sizeof key.text - used, format, arguments);
    return key;
}

struct store_key flow_key(const parcel_flow *flow, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    struct store_key key = format_key(flow, format, arguments);
    va_end(arguments);
    return key;
}

int flow_blame_store(const parcel_flow *flow, int status, parcel_error *error)
{
    return status == PARCEL_ECLOSED ? fail(error, PARCEL_ESTORE, "%s", flow->store_error.text)
                                    : status;
}

int flow_write(parcel_flow *flow, struct store_key key, const char *value, uint64_t deadline,
               parcel_error *error)
{
    int left = milliseconds_until(deadline);
    int status = value ? parcel_store_set(flow->store, key.text, value, strlen(value), left, error)
                       : parcel_store_delete(flow->store, key.text, left, error);
    return status == PARCEL_ENOENT ? 0 : flow_blame_store(flow, status, error);
}

void flow_record(parcel_flow *flow, const char *value, const char *key, ...)
{
    va_list arguments;
    va_start(arguments, key);
    int timeout_ms = flow_brief_timeout(flow);
    int status = flow->error.code != 0 ? 0
                                       : flow_write(flow, format_key(flow, key, arguments), value,
                                                    deadline_after(timeout_ms), NULL);
    va_end(arguments);
    flow->unanswered += status == PARCEL_ETIMEDOUT && timeout_ms > 0;
    /* A store that is full must not be left to tell only a part of the truth. */
    if (status == PARCEL_ENOMEM)
        flow_fail(flow, status, "the store is full");
}

void flow_note(parcel_flow *flow, enum fact fact)
{
    if (!(flow->facts & fact))
        flow_record(flow, "", "facts/%s/%d", flow->id, fact);
    flow->facts |= fact;
}

int flow_raise(parcel_flow *flow, const char *key, uint64_t from, int timeout_ms,
               parcel_error *error)
{
    char old[24];
    char new[24];
    size_t old_size = (size_t)snprintf(old, sizeof old, "%" PRIu64, from);
    size_t new_size = (size_t)snprintf(new, sizeof new, "%" PRIu64, from + 1);
    return parcel_store_compare_set(flow->store, flow_key(flow, "%s", key).text,
                                    from > 0 ? old : NULL, from > 0 ? old_size : 0, new, new_size,
                                    timeout_ms, error);
}
