/* Sends operations to a target as parcels, and follows each call to its one outcome. */
#include "base/error.h"
#include "layers/rma/state.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_BODY = sizeof(struct rma_request) + sizeof(struct rma_extent) + RMA_MOST_INLINE };

enum { ADMITTED = INT_MIN }; /* in place of a time-out */

/* A call under way. */
struct pending {
    parcel_remote *remote;
    parcel_completion completion;
    atomic_uint awaited; /* its outcome, and the return of the pages that a put has lent */
    bool was_reported;
    size_t size; /* that the reply must bring */
    parcel_error *failure, failure_storage;
    size_t piece_count;
    parcel_chunk pieces[];
};

void origin_drop(parcel_remote *remote)
{
    if (--remote->holds > 0)
        return;
    native_close(remote);
    lock_acquire(&remote->rma->lock);
    list_remove(&remote->in_rma);
    mapping_close(remote);
    lock_release(&remote->rma->lock);
    peer_drop(remote->peer);
    free(remote);
}

/* ---- Outcomes ---- */

void origin_report(parcel_remote *remote, const parcel_completion *completion,
                   const parcel_error *failure)
{
    if (completion->done) {
        completion->done(failure, completion->arg);
    } else if (failure) {
        lock_acquire(&remote->rma->lock);
        if (!atomic_exchange(&remote->has_failed, true))
            remote->failure = *failure;
        lock_release(&remote->rma->lock);
    }
}

static void report(struct pending *pending)
{
    pending->was_reported = true;
    origin_report(pending->remote, &pending->completion, pending->failure);
}

static void stop_awaiting(void *arg)
{
    struct pending *pending = arg;
    if (pending->awaited > 1 && --pending->awaited > 0)
        return;
    if (!pending->was_reported)
        report(pending);
    if (pending->completion.release)
        pending->completion.release(pending->completion.arg);
    origin_drop(pending->remote);
    free(pending);
}

static void take_outcome(const parcel_error *error, void *arg)
{
    struct pending *pending = arg;
    if (error) {
        pending->failure_storage = *error;
        pending->failure = &pending->failure_storage;
        if (error->code == PARCEL_ENOACTION) /* the target has never exposed a window */
            rma_refuse_stale(pending->failure);
        pending->failure->peer = error->peer;
    }
    if (error && pending->completion.release)
        report(pending);
    stop_awaiting(pending);
}

static void take_reply(parcel *reply, const parcel_error *failure, void *arg)
{
    struct pending *pending = arg;
    parcel_error error;
    if (failure) {
        take_outcome(failure, pending);
    } else if (parcel_chunk_count(reply) > 0 && pending->size > 0) {
        parcel_completion completion = {.done = take_outcome, .arg = pending};
        if (parcel_fetch_range(reply, 0, pending->pieces, pending->piece_count, &completion,
                               &error) < 0)
            take_outcome(&error, pending);
    } else if (parcel_body_size(reply) != pending->size ||
               (pending->size > 0 && pending->piece_count != 1)) {
        fail_peer(&error, PARCEL_EINVAL, parcel_source(reply), "the window's reply is malformed");
        take_outcome(&error, pending);
    } else {
        if (pending->size > 0 && pending->pieces->data)
            memcpy(pending->pieces->data, parcel_body(reply), pending->size);
        take_outcome(NULL, pending);
    }
}

static struct pending *pending_create(parcel_remote *remote, const struct rma_operation *operation,
                                      size_t count, size_t lent_body_size)
{
    struct pending *pending =
        malloc(sizeof *pending + count * sizeof *pending->pieces + lent_body_size);
    if (!pending)
        return NULL;
    pending->remote = remote;
    pending->completion = operation->completion;
    atomic_init(&pending->awaited, lent_body_size > 0 ? 2 : 1);
    pending->was_reported = false;
    pending->size = operation->request.kind == RMA_PUT ? 0 : operation->size;
    pending->failure = NULL;
    pending->piece_count = count;
    remote->holds++;
    return pending;
}

static int keep_unless_refused(struct pending *pending, int status)
{
    if (status < 0) {
        pending->remote->holds--;
        free(pending);
    }
    return status;
}

int origin_perform_mapped(parcel_remote *remote, const struct rma_operation *operation,
                          int timeout_ms, parcel_error *error)
{
    if (!remote->header->is_open)
        return peer_lives(remote->peer) ? rma_refuse_stale(error)
                                        : peer_explain_status(remote->peer, error);
    struct pending *pending = pending_create(remote, operation, 0, 0);
    return pending ? keep_unless_refused(
                         pending, mapping_perform_later(
                                      remote, operation,
                                      (parcel_completion){.done = take_outcome, .arg = pending},
                                      timeout_ms, error))
                   : fail_plainly(error, PARCEL_ENOMEM);
}

/* ---- Requests ---- */

static bool is_inline(const struct rma_operation *operation)
{
    return operation->request.kind == RMA_PUT && operation->size <= RMA_MOST_INLINE;
}

static size_t body_size_of(const struct rma_operation *operation)
{
    return sizeof operation->request + operation->request.extent_count * sizeof(struct rma_extent) +
           (is_inline(operation) ? operation->size : 0);
}

static void write_body(unsigned char *at, const struct rma_operation *operation, bool is_call)
{
    struct rma_request request = operation->request;
    const parcel_page *end = operation->pages + request.extent_count;
    request.flags |= is_call ? 0 : RMA_NO_REPLY;
    at = mempcpy(at, &request, sizeof request);
    for (const parcel_page *page = operation->pages; page < end; page++)
        at = mempcpy(at, &(struct rma_extent){page->offset, page->size}, sizeof(struct rma_extent));
    for (const parcel_page *page = operation->pages; page < end && is_inline(operation); page++)
        at = page->size > 0 ? mempcpy(at, page->data, page->size) : at;
}

static int call(parcel_remote *remote, const struct rma_operation *operation,
                parcel_message *message, int timeout_ms, parcel_error *error)
{
    size_t count = is_inline(operation) ? 0 : operation->request.extent_count;
    bool is_put = operation->request.kind == RMA_PUT;
    bool lends = is_put && count > 0 && completion_is_wanted(&operation->completion);
    struct pending *pending =
        pending_create(remote, operation, count, lends ? message->body_size : 0);
    if (!pending)
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t i = 0; i < count; i++)
        pending->pieces[i] = parcel_chunk_of(operation->pages[i].data, operation->pages[i].size);
    message->flags |= PARCEL_FETCH_REPLY;
    message->chunks = pending->pieces;
    message->chunk_count = is_put ? count : 0;
    if (lends) { /* the body too, which must therefore last as long as the call */
        message->body = memcpy(pending->pieces + count, message->body, message->body_size);
        message->completion = (parcel_completion){.release = stop_awaiting, .arg = pending};
    }

    parcel_port *port = remote->rma->port;
    return keep_unless_refused(
        pending, timeout_ms == ADMITTED
                     ? call_start(&port->context, message,
                                  &(struct call_terms){PARCEL_FOREVER, take_reply, pending, true},
                                  NULL, error)
                     : parcel_call(port, message, PARCEL_FOREVER, take_reply, pending, NULL,
                                   timeout_ms, error));
}

static int send_request(parcel_remote *remote, const struct rma_operation *operation,
                        int timeout_ms, parcel_error *error)
{
    unsigned char usual[USUAL_BODY];
    size_t size = body_size_of(operation);
    unsigned char *body = size <= sizeof usual ? usual : malloc(size);
    /* The first put after a flush is likely to be flushed by itself, and so asks for its reply at
     * once. */
    bool is_call = !is_inline(operation) || timeout_ms == ADMITTED ||
                   completion_is_wanted(&operation->completion) ||
                   (atomic_load_explicit(&remote->was_flushed, memory_order_relaxed) &&
                    atomic_exchange(&remote->was_flushed, false));
    parcel_message message = {
        remote->peer->id, remote->rma->action, remote->channel, operation->flags & PARCEL_NOW, body,
        .body_size = size};
    if (!body)
        return fail_plainly(error, PARCEL_ENOMEM);
    write_body(body, operation, is_call);
    int status = is_call ? call(remote, operation, &message, timeout_ms, error)
                         : parcel_post(remote->rma->port, &message, timeout_ms, error);
    if (status == 0 && !is_call &&
        !atomic_load_explicit(&remote->has_unflushed_puts, memory_order_relaxed))
        remote->has_unflushed_puts = true;
    if (body != usual)
        free(body);
    return status;
}

int origin_send(parcel_remote *remote, const struct rma_operation *operation, int timeout_ms,
                parcel_error *error)
{
    return send_request(remote, operation, timeout_ms < 0 ? PARCEL_FOREVER : timeout_ms, error);
}

int origin_send_admitted(parcel_remote *remote, const struct rma_operation *operation,
                         parcel_error *error)
{
    return send_request(remote, operation, ADMITTED, error);
}
