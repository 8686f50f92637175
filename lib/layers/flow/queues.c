/* The public functions for queues and the items taken from them. */
#include "base/clock.h"
#include "base/error.h"
#include "layers/flow/consumer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEPTH = 1 << 24 };

static int list_writers(const char *given, char *listed, parcel_error *error)
{
    for (const char *at = given; *at; at += strspn(at, ", \t\r\n")) {
        char word[2 * NAME_SIZE];
        char name[NAME_SIZE];
        size_t length = strcspn(at, ",");
        snprintf(word, sizeof word, "%.*s", (int)min_u64(length, sizeof word), at);
        if (flow_parse_name("a writer", word, name, error) < 0)
            return PARCEL_EINVAL;
        listed = stpcpy(stpcpy(listed, ","), name);
        at += length;
    }
    stpcpy(listed, ",");
    return 0;
}

static int queue_create(parcel_flow *flow, const parcel_queue_spec *spec, parcel_queue **made,
                        parcel_error *error)
{
    parcel_queue *queue = *made =
        calloc(1, sizeof *queue + (spec->writers ? strlen(spec->writers) : 0) + 3);
    if (!queue)
        return fail_plainly(error, PARCEL_ENOMEM);
    queue->flow = flow;
    queue->spec = *spec;
    list_init(&queue->waiting);
    list_init(&queue->receivers);
    list_init(&queue->in_review);
    if (flow_check_zeroed(spec->reserved, error) < 0 ||
        flow_parse_name("a queue", spec->name, queue->name, error) < 0 ||
        (spec->writers && list_writers(spec->writers, queue->writers, error) < 0))
        return PARCEL_EINVAL;
    if (spec->depth < 1 || spec->depth > MOST_DEPTH)
        return fail(error, PARCEL_EINVAL, "queue \"%s\" needs a depth from 1 to %d", queue->name,
                    MOST_DEPTH);
    return 0;
}

void queue_destroy(parcel_queue *queue)
{
    list_each (struct receiver, receiver, &queue->receivers, in_queue)
        receiver_destroy(receiver);
    list_remove(&queue->in_flow);
    list_remove(&queue->in_review);
    hash_table_remove(&queue->flow->queues_by_serial, &queue->by_serial);
    hash_table_remove(&queue->flow->awaiting, &queue->in_awaiting);
    free(queue);
}

/* Its input is recorded first, so that whatever it takes can be traced if this member is lost. */
static int publish(parcel_queue *queue, uint64_t deadline, parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    struct store_key key = flow_key(flow, "names/%s", queue->name);
    char value[256];
    size_t size = (size_t)snprintf(value, sizeof value, "queue %s %zu %" PRIu64, flow->member,
                                   queue->spec.depth, queue->serial);
    int status = inputs_publish(queue, queue->name, deadline, error);
    if (status == 0)
        status = parcel_store_claim(flow->store, key.text, value, size,
                                    milliseconds_until(deadline), error);
    if (status == PARCEL_EEXIST)
        return fail(error, status, "flow \"%s\" has a queue or a group \"%s\" already", flow->name,
                    queue->name);
    if (status == 0 && (status = flow_sync(flow, deadline, error)) < 0)
        flow_write(flow, key, NULL, deadline_after(CLEANUP_TIMEOUT_MS), NULL);
    return flow_blame_store(flow, status, error);
}

static void stop(parcel_queue *queue)
{
    queue->is_retired = true;
    items_drop_waiting(queue);
    parcel_wake(queue->flow->port);
}

int parcel_flow_declare(parcel_flow *flow, const parcel_queue_spec *spec, parcel_queue **queue,
                        int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    parcel_queue *made = NULL;
    int64_t serial = 0;
    int status = flow_check_may_block(flow, error);
    *queue = NULL;
    if (status < 0 || (status = queue_create(flow, spec, &made, error)) < 0 || !made ||
        (status = runs_sweep(flow, "", deadline, error)) < 0 ||
        (status = parcel_store_add(flow->store, flow_key(flow, "serial").text, 1, &serial,
                                   timeout_ms, error)) < 0) {
        free(made);
        return flow_blame_store(flow, status, error);
    }
    made->serial = (uint64_t)serial;
    flow_lock(flow);
    list_append(&flow->queues, &made->in_flow);
    hash_table_add(&flow->queues_by_serial, &made->by_serial, made->serial);
    flow_unlock(flow);
    *queue = made; /* its handler may run before this returns */
    if ((status = publish(made, deadline, error)) == 0)
        return 0;
    flow_lock(flow);
    stop(made);
    receivers_reset(made, PARCEL_EPEER, "could not be declared");
    if (made->taken == 0 && made->callbacks == 0)
        queue_destroy(made);
    flow_unlock(flow);
    *queue = NULL;
    return status;
}

/* ---- Retiring ---- */

/* One of the queue's keys in the store, or an empty key. Its name is last, so that no other queue
 * can have taken that name and joined a group. */
static struct store_key next_key_of(parcel_queue *queue)
{
    parcel_flow *flow = queue->flow;
    struct store_key key = {""};
    struct queue_record record;
    flow_lock(flow);
    if (parse_queue(table_get(&flow->table, "names/%s", queue->name), &record) &&
        record.serial == queue->serial) {
        key = flow_key(flow, "names/%s", queue->name);
        table_each (group, &flow->table, "groups/%s/", queue->name)
            key = flow_key(flow, "joins/%s/%s", group.name, queue->name);
    }
    flow_unlock(flow);
    return key;
}

/* The queue takes no more items, whatever the result. */
static int withdraw(parcel_queue *queue, uint64_t deadline, parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    int status = 0;
    for (struct store_key key; status == 0 && (key = next_key_of(queue)).text[0];)
        if ((status = flow_write(flow, key, NULL, deadline, error)) == 0)
            status = flow_sync(flow, deadline, error);
    flow_lock(flow);
    bool was_retired = queue->is_retired;
    queue->end_handler = NULL;
    stop(queue);
    if (!was_retired)
        inputs_note_leaving(queue);
    flow_unlock(flow);
    return status == PARCEL_ESTORE ? 0 : status; /* a store that has gone has no keys to withdraw */
}

/* A producer gets its items back as soon as none of its own is taken. */
static int drain(void *arg, parcel_error *error)
{
    parcel_queue *queue = arg;
    receivers_reset(queue, PARCEL_EAGAIN, "has been retired");
    return queue->taken == 0
               ? 0
               : fail(error, PARCEL_EAGAIN, "%zu items taken from queue \"%s\" are unfinished",
                      queue->taken, queue->name);
}

int parcel_flow_retire(parcel_queue *queue, int timeout_ms, parcel_error *error)
{
    parcel_flow *flow = queue->flow;
    uint64_t deadline = deadline_after(timeout_ms);
    int status = flow_check_may_block(flow, error);
    if (status < 0)
        return status;
    if ((status = withdraw(queue, deadline, error)) == 0)
        status = flow_await_until(flow, drain, queue, deadline, error);
    flow_lock(flow);
    receivers_reset(queue, PARCEL_EPEER, "has been retired");
    flow_unlock(flow);
    return status;
}

static int destroy_when_unused(void *arg, parcel_error *error)
{
    parcel_queue *queue = arg;
    if (queue->callbacks > 0)
        return fail(error, PARCEL_EAGAIN, "a handler of queue \"%s\" is running", queue->name);
    queue_destroy(queue);
    return 0;
}

int parcel_flow_remove(parcel_queue *queue, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    int status = parcel_flow_retire(queue, timeout_ms, error);
    return status < 0 ? status
                      : flow_await_until(queue->flow, destroy_when_unused, queue, deadline, error);
}

/* Each moves to the back, so those that have had their turn are not passed again and again. */
static parcel_queue *next_to_close(parcel_flow *flow)
{
    parcel_queue *next = NULL;
    flow_lock(flow);
    for (size_t left = flow->queues_by_serial.count; left > 0 && !next; left--) {
        parcel_queue *queue = container_of(list_pop(&flow->queues), parcel_queue, in_flow);
        list_append(&flow->queues, &queue->in_flow);
        queue->is_closing |= !queue->is_retired;
        next = queue->is_retired ? NULL : queue;
    }
    flow_unlock(flow);
    return next;
}

static int drain_closing(void *arg, parcel_error *error)
{
    const parcel_flow *flow = arg;
    int status = 0;
    list_each (parcel_queue, queue, &flow->queues, in_flow)
        if (queue->is_closing && drain(queue, status == 0 ? error : NULL) < 0)
            status = PARCEL_EAGAIN;
    return status;
}

int queues_retire_all(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    int status = 0;
    for (parcel_queue *queue; status == 0 && (queue = next_to_close(flow)) != NULL;)
        status = withdraw(queue, deadline, error);
    return status < 0 ? status : flow_await_until(flow, drain_closing, flow, deadline, error);
}

void queues_stop(parcel_flow *flow)
{
    list_each (parcel_queue, queue, &flow->queues, in_flow) {
        stop(queue);
        /* After an abort, its producers will hear of that instead, and must not try elsewhere. */
        if (flow->error.code != PARCEL_EABORTED || flow->is_closed)
            receivers_reset(queue, PARCEL_EPEER,
                            flow->error.code == PARCEL_EABORTED ? flow->error.text : "has closed");
    }
}

/* ---- Items ---- */

struct popping {
    parcel_queue *queue;
    parcel_item **item;
};

static int explain_no_item(const parcel_queue *queue, parcel_error *error)
{
    if (queue->input == INPUT_ENDLESS)
        return fail(error, PARCEL_EAGAIN, "queue \"%s\" is empty", queue->name);
    if (queue->input != INPUT_ENDED)
        return fail(error, PARCEL_EAGAIN, "queue \"%s\" is empty, and %s", queue->name,
                    queue->end.text);
    return queue->end.code == 0 ? PARCEL_END_OF_INPUT
                                : fail(error, queue->end.code, "%s", queue->end.text);
}

static int take_first(void *arg, parcel_error *error)
{
    const struct popping *popping = arg;
    parcel_queue *queue = popping->queue;
    if (queue->is_retired)
        return fail(error, PARCEL_ECLOSED, "queue \"%s\" has been retired", queue->name);
    if (list_empty(&queue->waiting))
        return explain_no_item(queue, error);
    *popping->item = &container_of(list_pop(&queue->waiting), struct received, in_queue)->item;
    queue->taken++;
    queue->flow->taken++;
    return 0;
}

int parcel_flow_pop(parcel_queue *queue, parcel_item **item, int timeout_ms, parcel_error *error)
{
    *item = NULL;
    if (queue->spec.handler)
        return fail(error, PARCEL_EINVAL, "queue \"%s\" gives its items to a handler", queue->name);
    return flow_await(queue->flow, take_first, &(struct popping){queue, item}, timeout_ms, error);
}

int parcel_flow_answer(const parcel_item *item, const parcel_item *answer, int timeout_ms,
                       parcel_error *error)
{
    const struct receiver *receiver = received_of(item)->receiver;
    const parcel_flow *flow = receiver->queue->flow;
    struct trailer trailer = {.key = received_of(item)->number,
                              .stream = receiver->stream,
                              .is_redelivered = (answer->flags & PARCEL_REDELIVERED) != 0};
    if ((!answer->body && answer->body_size > 0) || answer->body_size > SIZE_MAX / 2 ||
        has_completion(&answer->completion) || answer->flags & ~(PARCEL_NOW | PARCEL_REDELIVERED))
        return fail(error, PARCEL_EINVAL,
                    "an answer needs data for its size and known flags, and takes no completion");
    if (flow_check_zeroed(answer->reserved, error) < 0)
        return PARCEL_EINVAL;
    unsigned char *body = malloc(answer->body_size + sizeof trailer);
    if (!body)
        return fail_plainly(error, PARCEL_ENOMEM);
    if (answer->body_size > 0)
        memcpy(body, answer->body, answer->body_size);
    memcpy(body + answer->body_size, &trailer, sizeof trailer);
    parcel_message message = {receiver->peer,
                              flow->actions[ACTION_ANSWER],
                              .flags = answer->flags & PARCEL_NOW,
                              .body = body,
                              .body_size = answer->body_size + sizeof trailer,
                              .chunks = answer->chunks,
                              .chunk_count = answer->chunk_count};
    int status = parcel_post(flow->port, &message, timeout_ms, error);
    free(body);
    return status;
}
