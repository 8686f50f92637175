/* Serves the operations that come as parcels. Every write is this port's own, after its checks. */
#include "base/error.h"
#include "layers/rma/state.h"

#include <stdlib.h>
#include <string.h>

/* A request that has passed its checks. */
struct order {
    struct rma_request request;
    parcel_window *window;
    const unsigned char *extents, *bytes;
    size_t size; /* of all its extents */
};

/* One that goes on after its handler has returned. */
struct transfer {
    struct use use;
    struct rma_request request;
    parcel *kept;
    parcel_chunk pieces[];
};

/* ---- Checks ---- */

static struct rma_extent extent_at(const struct order *order, size_t index)
{
    struct rma_extent extent;
    memcpy(&extent, order->extents + index * sizeof extent, sizeof extent);
    return extent;
}

static int refuse_malformed(parcel_error *error)
{
    return fail(error, PARCEL_EINVAL, "the request for a window is malformed");
}

static int check_bytes(const parcel *p, const struct order *order, parcel_error *error)
{
    size_t given =
        parcel_body_size(p) - (size_t)(order->bytes - (const unsigned char *)parcel_body(p));
    if (given > 0 && parcel_chunk_count(p) > 0)
        return refuse_malformed(error);
    for (size_t i = 0; i < parcel_chunk_count(p); i++)
        given += parcel_chunks(p)[i].size;
    return given == (order->request.kind == RMA_PUT ? order->size : 0) ? 0
                                                                       : refuse_malformed(error);
}

/* With the lock held. */
static int check(struct rma *rma, const parcel *p, struct order *order, parcel_error *error)
{
    const struct rma_request *request = &order->request;
    parcel_window *window = order->window = ids_find(&rma->exposed, request->id);
    bool is_atomic = request->kind < RMA_PUT;
    order->extents = (const unsigned char *)parcel_body(p) + sizeof *request;
    if (!window || window->key.secret != request->secret)
        return rma_refuse_stale(error);
    if (request->kind < RMA_FETCH_ADD || request->kind > RMA_GET ||
        (is_atomic && request->extent_count != 1) || (request->kind != RMA_PUT && request->flags) ||
        request->extent_count > (parcel_body_size(p) - sizeof *request) / sizeof(struct rma_extent))
        return refuse_malformed(error);
    order->bytes = order->extents + request->extent_count * sizeof(struct rma_extent);
    int status = rma_check_access(&window->key, request->kind, error);
    for (size_t i = 0; status == 0 && i < request->extent_count; i++) {
        status = rma_check_extent(&window->key, extent_at(order, i), error);
        if (__builtin_add_overflow(order->size, extent_at(order, i).size, &order->size) &&
            status == 0)
            status = refuse_malformed(error);
    }
    if (status == 0 && (is_atomic || request->flags & PARCEL_RMA_COUNT))
        status = rma_check_word(&window->key, window->memory,
                                is_atomic ? extent_at(order, 0).offset : request->counter, error);
    if (status == 0 && request->flags & PARCEL_RMA_NOTIFY && !window->handler)
        status = fail(error, PARCEL_EREFUSED, "the window has no handler to notify");
    return status < 0 ? status : check_bytes(p, order, error);
}

/* ---- Carrying out ---- */

static void end_use(struct use *use)
{
    struct rma *rma = use->window->rma;
    lock_acquire(&rma->lock);
    list_remove(&use->in_window);
    lock_release(&rma->lock);
}

static void notify(const struct use *use, const struct rma_request *request)
{
    parcel_window *window = use->window;
    if (request->flags & PARCEL_RMA_COUNT)
        rma_apply(window->memory + request->counter, RMA_FETCH_ADD, 1, 0);
    if (request->flags & PARCEL_RMA_NOTIFY)
        window->handler(window, use->origin, request->tag, window->arg);
}

static void reply(parcel *p, const parcel_message *message)
{
    parcel_error error;
    if (parcel_reply(p, message, &error) < 0 && error.code != PARCEL_ESTATE)
        port_reply_error(p, error.code, error.text);
}

static void end_get(void *arg)
{
    struct transfer *transfer = arg;
    end_use(&transfer->use);
    free(transfer);
}

static void end_put(const parcel_error *error, void *arg)
{
    struct transfer *transfer = arg;
    if (error) {
        port_reply_error(transfer->kept, error->code, error->text);
    } else {
        notify(&transfer->use, &transfer->request);
        reply(transfer->kept, &(parcel_message){0});
    }
    parcel_release(transfer->kept);
    end_get(transfer);
}

static int start_transfer(parcel *p, const struct order *order, struct use *use,
                          parcel_error *error)
{
    size_t count = order->request.extent_count;
    struct transfer *transfer = calloc(1, sizeof *transfer + count * sizeof *transfer->pieces);
    if (!transfer)
        return fail_plainly(error, PARCEL_ENOMEM);
    transfer->use = (struct use){.window = use->window, .origin = use->origin};
    transfer->request = order->request;
    for (size_t i = 0; i < count; i++)
        transfer->pieces[i] = parcel_chunk_of(order->window->memory + extent_at(order, i).offset,
                                              extent_at(order, i).size);
    lock_acquire(&order->window->rma->lock);
    list_append(&order->window->uses, &transfer->use.in_window);
    lock_release(&order->window->rma->lock);
    int status = 0;
    if (order->request.kind == RMA_GET)
        status =
            parcel_reply(p,
                         &(parcel_message){.chunks = transfer->pieces,
                                           .chunk_count = count,
                                           .completion = {.release = end_get, .arg = transfer}},
                         error);
    else if ((transfer->kept = parcel_keep(p)) == NULL)
        status = fail_plainly(error, PARCEL_ENOMEM);
    else if ((status = parcel_fetch_range(p, 0, transfer->pieces, count,
                                          &(parcel_completion){.done = end_put, .arg = transfer},
                                          error)) < 0)
        parcel_release(transfer->kept);
    if (status < 0)
        end_get(transfer);
    return status;
}

static void copy_in(const struct order *order)
{
    const unsigned char *from = order->bytes;
    for (size_t i = 0; i < order->request.extent_count; from += extent_at(order, i++).size)
        memcpy(order->window->memory + extent_at(order, i).offset, from, extent_at(order, i).size);
}

/* For what takes long, or runs the window's handler. */
static int carry_out(parcel *p, const struct order *order, struct use *use, parcel_error *error)
{
    if (order->request.kind == RMA_GET || parcel_chunk_count(p) > 0)
        return start_transfer(p, order, use, error);
    copy_in(order);
    notify(use, &order->request);
    if (!(order->request.flags & RMA_NO_REPLY))
        reply(p, &(parcel_message){0});
    return 0;
}

/* The commonest requests are done while the lock is held anyway. False for any other. */
static bool do_at_once(const parcel *p, const struct order *order, unsigned char *answer)
{
    const struct rma_request *request = &order->request;
    if (order->size > RMA_MOST_INLINE && request->kind >= RMA_PUT)
        return false;
    if (request->kind == RMA_PUT) {
        if (request->flags & ~RMA_NO_REPLY || parcel_chunk_count(p) > 0)
            return false;
        copy_in(order);
    } else if (request->kind != RMA_GET) {
        uint64_t old = rma_apply(order->window->memory + extent_at(order, 0).offset, request->kind,
                                 request->operand, request->expected);
        memcpy(answer, &old, sizeof old);
    } else if (request->extent_count == 1) {
        memcpy(answer, order->window->memory + extent_at(order, 0).offset, order->size);
    }
    return request->kind != RMA_GET || request->extent_count <= 1;
}

static size_t answer_size(const struct order *order)
{
    if (order->request.kind < RMA_PUT)
        return sizeof(uint64_t);
    return order->request.kind == RMA_GET ? order->size : 0;
}

void target_serve(parcel *p, void *arg)
{
    struct rma *rma = arg;
    struct order order = {0};
    struct use use = {.origin = parcel_source(p)};
    unsigned char answer[RMA_MOST_INLINE];
    parcel_error error;
    if (parcel_body_size(p) < sizeof order.request || !peer_lives(p->stream->peer))
        return;
    memcpy(&order.request, parcel_body(p), sizeof order.request);
    if (order.request.kind == RMA_FLUSH)
        refusals_answer_flush(rma, p, order.request.remote);
    if (order.request.kind == RMA_FLUSH || order.request.kind == RMA_WAKE)
        return;
    lock_acquire(&rma->lock);
    int status = check(rma, p, &order, &error);
    if (status == 0 && !do_at_once(p, &order, answer)) {
        use.window = order.window;
        list_append(&use.window->uses, &use.in_window);
    }
    lock_release(&rma->lock);
    if (use.window) {
        status = carry_out(p, &order, &use, &error);
        end_use(&use);
    } else if (status == 0 && !(order.request.flags & RMA_NO_REPLY)) {
        reply(p, &(parcel_message){.body = answer, .body_size = answer_size(&order)});
    }
    if (status < 0)
        refusals_add(rma, p, order.request.remote, &error);
}
