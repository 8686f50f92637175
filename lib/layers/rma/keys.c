/* Gives ranks the keys that let their links put and get by themselves, and takes them back.
 *
 * A NIC uses a closed key again, so closing one is not enough. Each holder is known, and one that
 * has not returned its key loses its connection, with every key that it has from that lane. */
#include "layers/rma/state.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Pinning a window gives it all its pages, so a larger one must have half of them already. */
#define LARGEST_UNTOUCHED GIB

struct holder {
    struct hash_node in_rma;
    struct list in_window;
    struct lane *lane;
    parcel_peer peer;
    uint32_t channel;
    uint64_t remote;
    uint32_t epoch;
};

/* A request that has come, or the return of a key. It becomes the holder. */
struct key_request {
    struct holder holder;
    struct list in_lane;
    struct stream *stream; /* held */
    struct wire_control control;
};

static struct rma *rma_of(const struct lane *lane)
{
    return container_of(lane->context, parcel_port, context)->rma;
}

static size_t index_of(const struct lane *lane)
{
    return (size_t)(lane - lane->context->lanes);
}

static struct endpoint *fabric_of(struct lane *lane)
{
    return &lane->endpoints[TRANSPORT_FABRIC];
}

/* ---- Holders, under the lock ---- */

static void forget(struct rma *rma, struct holder *holder)
{
    hash_table_remove(&rma->holders, &holder->in_rma);
    list_remove(&holder->in_window);
    free(holder);
}

static void begin_epoch(struct stream *stream)
{
    struct link_connection *connection = stream->connection;
    stream->link->methods->begin_epoch(stream->link, connection->address, ++connection->epoch);
}

static void cut_off(const struct holder *holder)
{
    lane_lock(holder->lane);
    struct stream *stream = stream_find(holder->lane, holder->peer, holder->channel, STREAM_LAYERS);
    if (stream && stream->connection->epoch == holder->epoch)
        begin_epoch(stream);
    lane_unlock(holder->lane);
}

/* One that asks again has had an operation fail, whose bytes may still be on their way. */
static void forget_earlier(struct rma *rma, const struct holder *later, bool asks_again)
{
    for (struct hash_node *node =
             hash_table_find(&rma->holders, hash_pair(later->peer, later->remote));
         node; node = hash_table_find_next(node)) {
        struct holder *holder = container_of(node, struct holder, in_rma);
        if (holder->peer != later->peer || holder->remote != later->remote)
            continue;
        if (asks_again)
            cut_off(holder);
        forget(rma, holder);
        return;
    }
}

/* Has the pusher look after the window, whenever no progress comes. */
static void leave_unattended(parcel_window *window)
{
    struct context *context = &window->rma->port->context;
    bool is_first = !window->is_unattended && context->unattended_windows++ == 0;
    window->is_unattended = true;
    for (unsigned index = 0; is_first && index < context->lane_count; index++) {
        lane_lock(&context->lanes[index]);
        lane_ask_for_pusher(&context->lanes[index]);
        lane_unlock(&context->lanes[index]);
    }
}

/* ---- Giving keys ---- */

static bool is_mostly_resident(const parcel_window *window)
{
    enum { SAMPLES = 64 };
    size_t resident = 0;
    for (size_t i = 0; i < SAMPLES; i++) {
        unsigned char *at = window->memory + window->key.size / SAMPLES * i;
        unsigned char state = 0;
        resident += mincore(at - (uintptr_t)at % rma_page_size(), 1, &state) == 0 && state & 1;
    }
    return resident >= SAMPLES / 2;
}

/* It takes the lane's lock. A put is confirmed by a get, so every window can be read. */
static struct mr *register_window(struct lane *lane, const parcel_window *window)
{
    struct mr *mr = NULL;
    unsigned access = LINK_FOR_RANKS | (window->key.access & PARCEL_RMA_WRITE ? LINK_FOR_PUTS : 0U);
    if (fabric_of(lane)->link->traits.mrs_lock_pages && window->key.size > LARGEST_UNTOUCHED &&
        !is_mostly_resident(window))
        return NULL;
    lane_lock(lane);
    endpoint_register_alone(fabric_of(lane), window->memory, window->key.size, access, 0, &mr);
    lane_unlock(lane);
    return mr;
}

/* With the lock held. The rkey's size and rights are all that its holder goes by. */
static parcel_window *find_window(struct rma *rma, const struct key_request *request)
{
    parcel_window *window = ids_find(&rma->exposed, request->control.a);
    if (request->control.kind != WIRE_CONTROL_ASK_KEY || !peer_lives(request->stream->peer) ||
        !window || rma_key_hash(&window->key) != request->control.b || window->key.size == 0)
        return NULL;
    if (!window->mrs)
        window->mrs = calloc(rma->port->context.lane_count, sizeof(struct mr *));
    return window->mrs ? window : NULL;
}

/* With the lane's lock. */
static void answer(struct key_request *request, const parcel_window *window, const struct mr *mr)
{
    struct stream *stream = request->stream;
    struct wire_control key = {WIRE_CONTROL_KEY, .c = request->control.c};
    if (mr && !stream->is_torn_down) {
        if (stream->connection->epoch == 0)
            begin_epoch(stream);
        key.round = request->holder.epoch = stream->connection->epoch;
        key.a = (uintptr_t)window->memory - mr->link.origin;
        key.b = mr->link.key;
    }
    if (request->control.kind == WIRE_CONTROL_ASK_KEY)
        controls_send(stream, key);
    stream_drop(stream);
}

/* With no lock. Its use keeps a revocation waiting until the holder is listed. */
static void serve_request(struct rma *rma, struct key_request *request)
{
    struct holder *holder = &request->holder;
    struct lane *lane = holder->lane;
    lock_acquire(&rma->lock);
    forget_earlier(rma, holder, request->control.kind == WIRE_CONTROL_ASK_KEY);
    struct use use = {.window = find_window(rma, request), .origin = holder->peer};
    struct mr *mr = use.window ? use.window->mrs[index_of(lane)] : NULL;
    if (use.window)
        list_append(&use.window->uses, &use.in_window);
    lock_release(&rma->lock);
    if (use.window && !mr)
        mr = register_window(lane, use.window);
    lane_lock(lane);
    answer(request, use.window, mr);
    lane_unlock(lane);
    lock_acquire(&rma->lock);
    if (mr) {
        use.window->mrs[index_of(lane)] = mr;
        leave_unattended(use.window);
        hash_table_add(&rma->holders, &holder->in_rma, hash_pair(holder->peer, holder->remote));
        list_append(&use.window->holders, &holder->in_window);
    } else {
        free(request);
    }
    if (use.window)
        list_remove(&use.in_window);
    lock_release(&rma->lock);
    host_tell_waiters(lane->host);
}

static void serve(struct lane *lane)
{
    struct rma *rma = rma_of(lane);
    struct rma_lane *ours = &rma->lanes[index_of(lane)];
    while (!ours->is_serving && !list_empty(&ours->key_requests)) {
        struct list *first = list_pop(&ours->key_requests);
        ours->is_serving = true;
        lane_unlock(lane);
        serve_request(rma, container_of(first, struct key_request, in_lane));
        lane_lock(lane);
        ours->is_serving = false;
        lane_count_progress(lane);
    }
    native_hand_over(ours);
}

static bool take_control(struct stream *stream, const struct wire_control *control)
{
    struct lane *lane = stream->lane;
    struct rma_lane *ours = &rma_of(lane)->lanes[index_of(lane)];
    if (stream->kind != STREAM_LAYERS)
        return false;
    if (control->kind == WIRE_CONTROL_KEY) {
        native_take_key(ours, stream, control);
        return true;
    }
    struct key_request *request = malloc(sizeof *request);
    if (request) {
        *request = (struct key_request){{.lane = lane,
                                         .peer = stream->peer->id,
                                         .channel = stream->channel,
                                         .remote = control->c},
                                        .stream = stream,
                                        .control = *control};
        stream->holds++;
        list_append(&ours->key_requests, &request->in_lane);
        lane->work |= WORK_REGISTER;
    } else if (control->kind == WIRE_CONTROL_ASK_KEY) {
        controls_send(stream, (struct wire_control){WIRE_CONTROL_KEY, .c = control->c});
    }
    return true;
}

const struct key_service keys_service = {take_control, serve};

/* ---- A window's life ---- */

/* Where a NIC would serve its peers, so must the pusher serve their first requests. */
void keys_offer(parcel_window *window)
{
    struct context *context = &window->rma->port->context;
    const struct link *fabric = context->ranks > 1 && peers_need(context->peers, TRANSPORT_FABRIC)
                                    ? fabric_of(context->lanes)->link
                                    : NULL;
    if (!fabric || !fabric->traits.nic_serves_peers)
        return;
    lock_acquire(&window->rma->lock);
    leave_unattended(window);
    lock_release(&window->rma->lock);
}

static bool has_no_holders(void *arg)
{
    parcel_window *window = arg;
    lock_acquire(&window->rma->lock);
    bool has_none = list_empty(&window->holders);
    lock_release(&window->rma->lock);
    return has_none;
}

/* A key is often on its way back, and waiting for that is cheaper than a new connection. */
void keys_take_back(parcel_window *window, int patience_ms)
{
    struct rma *rma = window->rma;
    struct context *context = &rma->port->context;
    if (patience_ms > 0 && !has_no_holders(window))
        waiting_until(&rma->port->waiting, has_no_holders, window, patience_ms);
    lock_acquire(&rma->lock);
    list_each (struct holder, holder, &window->holders, in_window) {
        cut_off(holder);
        forget(rma, holder);
    }
    if (window->mrs && list_empty(&window->uses)) {
        for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count;
             lane++) {
            lane_lock(lane);
            endpoint_deregister(fabric_of(lane), window->mrs[index_of(lane)]);
            lane_unlock(lane);
        }
        free(window->mrs);
        window->mrs = NULL;
    }
    if (window->is_unattended)
        context->unattended_windows--;
    window->is_unattended = false;
    lock_release(&rma->lock);
}
