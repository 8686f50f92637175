/* Sends requests, and matches answers to them. */
#include "job/store/client.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLICE MILLISECOND /* of a wait that has more to do than wait */
#define TIME_TO_ASK_WHY (250 * MILLISECOND)
#define MOST_UNSENT MIB

int store_open(struct connect_request *request, parcel_store **store, parcel_error *error)
{
    *store = NULL;
    parcel_store *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    *made = (parcel_store){.is_aborted = request->limit.is_aborted,
                           .fork_generation = fork_generation(),
                           .mutex = PTHREAD_MUTEX_INITIALIZER};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&made->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    list_init(&made->calls);
    int result = store_connect(request, made, error);
    if (result < 0) {
        free(made);
        return result;
    }
    made->credentials = credentials_hold(request->credentials);
    made->is_of_server = request->is_of_server;
    store_address_print(&made->reached, made->address);
    *store = made;
    return 0;
}

bool store_is_inherited(const parcel_store *store)
{
    return store->fork_generation != fork_generation();
}

void store_free(parcel_store *store)
{
    if (!store || store_is_inherited(store))
        return;
    hang_up(store->socket.descriptor);
    secure_end(&store->socket);
    credentials_drop(store->credentials);
    bytes_clear(&store->input);
    bytes_clear(&store->output);
    bytes_clear(&store->changes);
    pthread_mutex_destroy(&store->mutex);
    pthread_cond_destroy(&store->changed);
    free(store);
}

/* ---- With the mutex held ---- */

static void end_connection(parcel_store *store, int code, const char *why)
{
    if (store->failure.code == 0)
        fail(&store->failure, code, "the store at %s is lost: %.200s", store->address, why);
    shutdown(store->socket.descriptor, SHUT_RDWR);
    pthread_cond_broadcast(&store->changed);
}

static struct store_call *call_with(parcel_store *store, uint32_t tag)
{
    list_each (struct store_call, call, &store->calls, in_store)
        if (call->request.header.tag == tag && !call->is_answered)
            return call;
    return NULL;
}

/* What belongs to a call that has timed out is dropped. False if memory is short. */
static bool take_frame(parcel_store *store, const struct store_frame *frame)
{
    struct store_call *call = call_with(store, frame->header.tag);
    if (frame->header.op == STORE_DISCONNECT) {
        end_connection(store, PARCEL_ESTORE, frame->value);
    } else if (frame->header.op == STORE_ENTRY && frame->header.tag == 0) {
        if (store->listings > 0)
            store->listed = store->changes.size;
        if (store->changes.size > store->listed + STORE_MAX_LAG)
            end_connection(store, PARCEL_ESTORE, "this client fell too far behind");
        return store_write_frame(&store->changes, frame);
    } else if (call && frame->header.op == STORE_ENTRY) {
        return store_write_frame(&call->entries, frame);
    } else if (call) {
        call->value = malloc(frame->size + 1);
        if (!call->value)
            return false;
        memcpy(call->value, frame->value, frame->size + 1);
        call->size = frame->size;
        call->number = frame->header.number;
        call->status = frame->header.status < 0 ? frame->header.status : 0;
        call->is_answered = true;
    }
    return true;
}

static void take_input(parcel_store *store)
{
    parcel_error why;
    int status = secure_receive(&store->socket, &store->input, MIB, &why);
    if (status < 0 && status != PARCEL_EAGAIN) {
        parcel_error reason;
        fail(&reason, 0, "it %s",
             status == PARCEL_EPEER ? "has closed, or its process has ended" : why.text);
        end_connection(store, PARCEL_ESTORE, reason.text);
    }
    while (store->failure.code == 0) {
        struct store_frame frame;
        enum store_parsing parsing = store_parse_frame(&store->input, STORE_MAX_PAYLOAD, &frame);
        if (parsing == STORE_PARTIAL)
            return;
        if (parsing == STORE_MALFORMED)
            end_connection(store, PARCEL_ESTORE, "it sent a malformed frame");
        else if (take_frame(store, &frame))
            bytes_consume(&store->input, store_frame_size(&frame.header));
        else
            end_connection(store, PARCEL_ESTORE, "this client is out of memory");
    }
}

static bool has_unsent(const parcel_store *store)
{
    return secure_wants_room(&store->socket, &store->output);
}

/* Returns whether it read anything. */
static bool read_for_all(parcel_store *store, uint64_t until)
{
    struct pollfd watched = {store->socket.descriptor,
                             (short)(POLLIN | (has_unsent(store) ? POLLOUT : 0)), 0};
    store->has_reader = true;
    pthread_mutex_unlock(&store->mutex);
    poll(&watched, 1, milliseconds_until(until));
    pthread_mutex_lock(&store->mutex);
    store->has_reader = false;
    bool has_input = watched.revents & ~POLLOUT;
    if (has_input)
        take_input(store);
    pthread_cond_broadcast(&store->changed);
    return has_input;
}

/* Returns false at the deadline, or the connection's end. */
static bool await(parcel_store *store, bool (*holds)(const void *arg), const void *arg,
                  uint64_t deadline)
{
    struct wait_limit limit = {deadline, store->is_aborted};
    for (bool is_first = true; !holds(arg); is_first = false) {
        if (wait_is_aborted(limit))
            fail_aborted(&store->failure);
        if (store->failure.code != 0 || (!is_first && clock_now() >= deadline))
            return false;
        /* A failure to send shows in the reading too, after the store's last words. */
        secure_send(&store->socket, &store->output);
        bool is_sliced = store->hook.run || (store->has_reader && has_unsent(store));
        uint64_t until = min_u64(wait_next_check(limit), is_sliced ? clock_now() + SLICE : NEVER);
        struct timespec alarm = timespec_of(until);
        if (store->has_reader)
            pthread_cond_timedwait(&store->changed, &store->mutex, &alarm);
        else if (read_for_all(store, until))
            continue;
        if (store->hook.run) {
            pthread_mutex_unlock(&store->mutex);
            store->hook.run(store->hook.arg);
            pthread_mutex_lock(&store->mutex);
        }
    }
    return true;
}

static int explain_no_answer(const parcel_store *store, const char *what, parcel_error *error)
{
    if (store->failure.code != 0)
        return fail(error, store->failure.code, "%s", store->failure.text);
    return fail(error, PARCEL_ETIMEDOUT, "timed out waiting for %s from the store at %s", what,
                store->address);
}

static bool has_room(const void *store)
{
    return ((const parcel_store *)store)->output.size < MOST_UNSENT;
}

static bool is_answered(const void *call)
{
    return ((const struct store_call *)call)->is_answered;
}

static bool has_changes(const void *store)
{
    return ((const parcel_store *)store)->changes.size > 0;
}

static int run_call(parcel_store *store, struct store_call *call, parcel_error *error)
{
    struct store_header *header = &call->request.header;
    if (!await(store, has_room, store, call->deadline))
        return explain_no_answer(store, "an answer", error);
    store->last_tag = store->last_tag % UINT32_MAX + 1;
    header->tag = store->last_tag;
    if (!store_write_frame(&store->output, &call->request))
        return fail_plainly(error, PARCEL_ENOMEM);
    list_append(&store->calls, &call->in_store);
    bool can_say_why = header->op == STORE_WAIT || header->op == STORE_BARRIER;
    if (!await(store, is_answered, call, call->deadline) && can_say_why &&
        store_write_frame(&store->output, &(struct store_frame){
                                              .header = {.op = STORE_GIVE_UP, .tag = header->tag}}))
        await(store, is_answered, call, clock_now() + TIME_TO_ASK_WHY);
    list_remove(&call->in_store);
    if (!call->is_answered)
        return explain_no_answer(store, "an answer", error);
    return call->status < 0 ? fail(error, call->status, "%s", call->value) : 0;
}

/* ---- Taking the mutex ---- */

static int check_may_wait(const parcel_store *store, parcel_error *error)
{
    if (store_is_inherited(store))
        return fail(error, PARCEL_ESTORE,
                    "this connection to the store at %s belongs to the process that forked this "
                    "one: make another with parcel_store_duplicate",
                    store->address);
    return store->hook.check ? store->hook.check(store->hook.arg, error) : 0;
}

int store_call(parcel_store *store, struct store_call *call, parcel_error *error)
{
    int status = check_may_wait(store, error);
    if (status < 0)
        return status;
    pthread_mutex_lock(&store->mutex);
    store->listings += call->request.header.op == STORE_LIST;
    status = run_call(store, call, error);
    store->listings -= call->request.header.op == STORE_LIST;
    pthread_mutex_unlock(&store->mutex);
    return status;
}

void store_call_end(struct store_call *call)
{
    free(call->value);
    bytes_clear(&call->entries);
}

int store_take_changes(parcel_store *store, uint64_t deadline, struct bytes *changes,
                       parcel_error *error)
{
    int status = check_may_wait(store, error);
    if (status < 0)
        return status;
    pthread_mutex_lock(&store->mutex);
    if (!await(store, has_changes, store, deadline))
        status = explain_no_answer(store, "a change", error);
    *changes = store->changes;
    store->changes = (struct bytes){0};
    store->listed = 0;
    pthread_mutex_unlock(&store->mutex);
    return status;
}

void parcel_store_abort(parcel_store *store)
{
    if (store_is_inherited(store))
        return;
    pthread_mutex_lock(&store->mutex);
    end_connection(store, PARCEL_ECLOSED, "the connection was aborted");
    pthread_mutex_unlock(&store->mutex);
}
