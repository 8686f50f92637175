/* Puts and gets that the link makes by itself, with a key that the target has given (keys.c).
 *
 * Whatever stands in the way, the operation goes as a parcel after all. The target then says what
 * is wrong with it, if anything is. A notification follows as a parcel once the bytes are there. */
#include "base/error.h"
#include "layers/rma/state.h"

#include <string.h>

#define MOST_FOR_SOFTWARE (2 * MIB)
#define PAUSE_AFTER_REFUSAL (10 * SECOND)
/* One can fail for no fault of its own, when another window is revoked. */
enum { MOST_ATTEMPTS = 3 };

struct native {
    struct op op;
    struct fetch fetch;
    parcel_remote *remote;
    struct list in_remote; /* while it waits for the key, or to be handed over */
    struct reservation reservation;
    struct rma_operation operation;
    unsigned char *copy; /* of a put's pages, if they were free on return */
    unsigned attempts;
    int refusal; /* of its parcel */
    bool was_launched, goes_as_parcel, was_handed_over, was_reported;
    unsigned char last_byte;
    struct range *ranges;
    parcel_page pages[];
};

static struct lane *lane_of(const parcel_remote *remote)
{
    return lane_of_channel(&remote->rma->port->context, remote->channel);
}

static struct rma_lane *part_of(const parcel_remote *remote)
{
    return &remote->rma->lanes[lane_of(remote) - remote->rma->port->context.lanes];
}

static const struct link_traits *traits_of(const parcel_remote *remote)
{
    return &lane_of(remote)->endpoints[TRANSPORT_FABRIC].link->traits;
}

void native_open(parcel_remote *remote)
{
    list_init(&remote->link_key.waiting);
    remote->least_native_get = remote->least_native_put = SIZE_MAX;
    if (peer_is_guest(remote->peer) || remote->peer->transport != TRANSPORT_FABRIC ||
        !traits_of(remote)->has_one_sided)
        return;
    /* Where the target's processor serves them anyway, they pay only by saving a round trip, which
     * a put spends again on the read that confirms it. */
    const struct link_traits *traits = traits_of(remote);
    remote->least_native_get = traits->nic_serves_peers ? 1 : traits->packet_size;
    remote->least_native_put = traits->nic_serves_peers ? RMA_MOST_INLINE + 1 : SIZE_MAX;
}

void native_close(parcel_remote *remote)
{
    struct lane *lane = lane_of(remote);
    if (!remote->link_key.was_asked_for)
        return;
    lane_lock(lane);
    hash_table_remove(&part_of(remote)->asking, &remote->link_key.in_asking);
    struct stream *stream = stream_find(lane, remote->peer->id, remote->channel, STREAM_LAYERS);
    if (stream && peer_lives(stream->peer) && controls_reserve(stream, 1)) {
        controls_send(stream, (struct wire_control){WIRE_CONTROL_RETURN_KEY, .c = remote->number});
        outbox_pump(stream);
    }
    lane_unlock(lane);
}

/* ---- The key ---- */

static void ask_for_key(parcel_remote *remote, struct stream *stream)
{
    struct remote_key *key = &remote->link_key;
    if (!controls_reserve(stream, 1))
        return;
    key->state = KEY_ASKED_FOR;
    key->was_asked_for = true;
    hash_table_add(&part_of(remote)->asking, &key->in_asking, remote->number);
    controls_send(stream,
                  (struct wire_control){WIRE_CONTROL_ASK_KEY, .a = remote->key.id,
                                        .b = rma_key_hash(&remote->key), .c = remote->number});
}

/* Whether an operation should use the key, or wait for it. With no NIC a parcel is nearly as good,
 * so none waits, and a remote that is used only once never asks. */
static bool will_have_key(parcel_remote *remote, struct stream *stream)
{
    struct remote_key *key = &remote->link_key;
    bool has_nic = stream->link->traits.nic_serves_peers;
    if (unlikely(key->ask_at > 0) && clock_roughly_now() < key->ask_at)
        return false;
    if (key->state == KEY_UNUSED && !has_nic)
        key->state = KEY_WANTED;
    else if (key->state < KEY_ASKED_FOR)
        ask_for_key(remote, stream);
    return key->state == KEY_HELD || (key->state == KEY_ASKED_FOR && has_nic);
}

static void launch(struct native *native)
{
    const struct remote_key *key = &native->remote->link_key;
    struct fetch *fetch = &native->fetch;
    struct wire_iov last = {0};
    fetch->range_count = 0;
    for (size_t i = 0; i < native->operation.request.extent_count; i++) {
        const parcel_page *page = &native->pages[i];
        if (page->size == 0)
            continue;
        last = (struct wire_iov){page->size, key->address + page->offset, key->key};
        fetch_add_range(fetch, (struct range){page->data, last});
    }
    if (fetch->kind == LINK_PUT && native->op.stream->link->traits.puts_end_early)
        fetch->ranges[fetch->range_count++] =
            (struct range){&native->last_byte, {1, last.address + last.size - 1, key->key}};
    fetch->epoch = key->epoch;
    native->was_launched = true;
    reader_start_held(native->op.stream, fetch);
}

static void attempt(struct native *native)
{
    struct remote_key *key = &native->remote->link_key;
    native->attempts++;
    native->was_launched = false;
    native->fetch.ranges = native->ranges;
    native->fetch.range_count = 1; /* so that it is not taken for finished */
    reader_hold(native->op.stream, &native->fetch);
    if (key->state != KEY_HELD)
        list_append(&key->waiting, &native->in_remote);
    else if (native->attempts <= MOST_ATTEMPTS)
        launch(native);
    else
        reader_fail_held(native->op.stream, &native->fetch);
}

void native_take_key(struct rma_lane *lane, struct stream *stream,
                     const struct wire_control *control)
{
    struct hash_node *node = hash_table_find(&lane->asking, control->c);
    parcel_remote *remote = node ? container_of(node, parcel_remote, link_key.in_asking) : NULL;
    if (!remote || remote->peer != stream->peer || remote->channel != stream->channel)
        return;
    struct remote_key *key = &remote->link_key;
    hash_table_remove(&lane->asking, node);
    key->address = control->a;
    key->key = control->b;
    key->epoch = control->round;
    key->state = key->epoch ? KEY_HELD : KEY_WANTED;
    key->ask_at = key->epoch ? 0 : clock_roughly_now() + PAUSE_AFTER_REFUSAL;
    while (!list_empty(&key->waiting)) {
        struct native *native = container_of(list_pop(&key->waiting), struct native, in_remote);
        if (key->epoch && native->attempts <= MOST_ATTEMPTS)
            launch(native);
        else
            reader_fail_held(stream, &native->fetch);
    }
}

/* ---- The end of an operation ---- */

static void end(struct native *native, int status)
{
    if (status < 0 || !(native->goes_as_parcel || native->operation.request.flags)) {
        op_end(&native->op, status);
        return;
    }
    list_append(&part_of(native->remote)->to_hand_over, &native->in_remote);
    native->op.stream->lane->work |= WORK_REGISTER;
}

/* Bytes of one that has failed may still be on their way. Asking for the key again makes the target
 * stop those, so nothing else is tried until it has answered. */
static void fetch_ended(struct fetch *fetch, int status)
{
    struct native *native = container_of(fetch, struct native, fetch);
    struct remote_key *key = &native->remote->link_key;
    native->goes_as_parcel = status == PARCEL_EFABRIC;
    list_remove(&native->in_remote);
    if (native->goes_as_parcel && native->was_launched) {
        if (key->state == KEY_HELD && key->epoch == fetch->epoch)
            ask_for_key(native->remote, native->op.stream);
        if (key->state >= KEY_ASKED_FOR) {
            attempt(native);
            return;
        }
    } else if (native->goes_as_parcel && key->state == KEY_HELD) {
        key->ask_at = clock_roughly_now() + PAUSE_AFTER_REFUSAL;
    }
    list_remove(&native->op.in_stream);
    end(native, native->goes_as_parcel ? 0 : status);
}

/* Not from a callback, so that the pusher can do it while the program computes. */
void native_hand_over(struct rma_lane *lane)
{
    while (!list_empty(&lane->to_hand_over)) {
        struct native *native =
            container_of(list_pop(&lane->to_hand_over), struct native, in_remote);
        struct rma_operation rest = native->operation;
        if (!native->goes_as_parcel)
            rest.size = rest.request.extent_count = 0;
        lane_unlock(native->op.stream->lane);
        native->refusal = origin_send_admitted(native->remote, &rest, NULL);
        native->was_handed_over = native->refusal == 0;
        lane_lock(native->op.stream->lane);
        op_end(&native->op, 0);
    }
}

static void report_refusal(const struct native *native)
{
    const struct peer *peer = native->remote->peer;
    parcel_error error;
    if (peer_lives(peer))
        fail_peer(&error, PARCEL_ENOMEM, peer->id,
                  "there is too little memory, or too little that can be pinned, for the transfer");
    else
        peer_explain_status(peer, &error);
    origin_report(native->remote, &native->operation.completion, &error);
}

static void finish(void *arg)
{
    struct native *native = arg;
    struct stream *stream = native->op.stream;
    const parcel_completion *completion = &native->operation.completion;
    if (native->refusal < 0)
        report_refusal(native);
    else if (!native->was_handed_over && !native->was_reported)
        origin_report(native->remote, completion, NULL);
    if (!native->was_handed_over && completion->release)
        completion->release(completion->arg);
    lane_lock(stream->lane);
    cache_give(&stream->lane->cache, native->copy);
    backlog_release(stream, &native->reservation);
    lane_unlock(stream->lane);
    origin_drop(native->remote);
}

static void take_outcome(const parcel_error *error, void *arg)
{
    struct native *native = arg;
    native->was_reported = error != NULL;
    if (error)
        origin_report(native->remote, &native->operation.completion, error);
    if (!native->op.callbacks.release)
        finish(native);
}

/* ---- Its start ---- */

struct start {
    struct attempt attempt;
    parcel_remote *remote;
    const struct rma_operation *operation;
    bool goes_as_parcel;
};

static int create(struct stream *stream, const struct rma_operation *operation,
                  struct native **created)
{
    struct cache *cache = &stream->lane->cache;
    size_t count = operation->request.extent_count;
    size_t size =
        sizeof(struct native) + count * sizeof(parcel_page) + (count + 1) * sizeof(struct range);
    bool copies =
        operation->request.kind == RMA_PUT && !completion_is_wanted(&operation->completion);
    struct reservation reservation;
    if (!backlog_admit(stream, pool_cost(size) + (copies ? pool_cost(operation->size) : 0),
                       &reservation))
        return PARCEL_EAGAIN;
    struct native *native = cache_take(cache, size);
    unsigned char *copy = native && copies ? cache_take(cache, operation->size) : NULL;
    if (!native || (copies && !copy)) {
        cache_give(cache, native);
        backlog_release(stream, &reservation);
        return PARCEL_ENOMEM;
    }
    *native = (struct native){.reservation = reservation, .operation = *operation, .copy = copy};
    native->operation.pages = memcpy(native->pages, operation->pages, count * sizeof(parcel_page));
    native->ranges = (void *)(native->pages + count);
    native->fetch.kind = operation->request.kind == RMA_PUT ? LINK_PUT : LINK_GET;
    native->fetch.ended = fetch_ended;
    list_init(&native->in_remote);
    op_begin(&native->op, stream, OP_FETCH, 0);
    native->op.callbacks =
        (parcel_completion){take_outcome, operation->completion.release ? finish : NULL, native};
    *created = native;
    return 0;
}

/* It leaves the lock. */
static void copy_pages(struct native *native)
{
    struct lane *lane = native->op.stream->lane;
    unsigned char *at = native->copy;
    lane->counters.of[BYTES_STAGED] += native->operation.size;
    lane_unlock(lane);
    for (size_t i = 0; i < native->operation.request.extent_count; at += native->pages[i++].size)
        if (native->pages[i].size > 0)
            native->pages[i].data = memcpy(at, native->pages[i].data, native->pages[i].size);
    lane_lock(lane);
}

static void begin(struct native *native, parcel_remote *remote)
{
    struct stream *stream = native->op.stream;
    native->remote = remote;
    remote->holds++;
    if (native->copy)
        copy_pages(native);
    native->goes_as_parcel = remote->link_key.state < KEY_ASKED_FOR;
    if (stream->is_torn_down || native->goes_as_parcel) { /* since it left the lock */
        end(native, stream->peer->status);
        stream_push_soon(stream, true);
        return;
    }
    op_list(&native->op, &stream->fetches);
    attempt(native);
    reader_pump(stream);
    outbox_pump(stream);
}

static int try_starting(struct attempt *attempt)
{
    struct start *start = container_of(attempt, struct start, attempt);
    parcel_remote *remote = start->remote;
    struct lane *lane = lane_of(remote);
    struct stream *stream = NULL;
    struct native *native = NULL;
    lane_lock(lane);
    lanes_used_by_thread |= lane->bit;
    int status = stream_open(lane, remote->peer->id, remote->channel, STREAM_LAYERS, &stream,
                             attempt->error);
    start->goes_as_parcel = status == 0 && !will_have_key(remote, stream);
    if (status == 0 && !start->goes_as_parcel)
        status = create(stream, start->operation, &native);
    if (native)
        begin(native, remote);
    lane_unlock(lane);
    return status == PARCEL_ENOMEM ? fail_plainly(attempt->error, status) : status;
}

/* A notification that travels with its bytes saves a round trip. With no NIC, a long transfer is
 * faster if its receiver sets the pace. */
static bool is_better_as_parcel(const parcel_remote *remote, const struct rma_operation *operation)
{
    const struct link_traits *traits = traits_of(remote);
    if (traits->nic_serves_peers)
        return operation->request.flags && operation->size < traits->packet_size;
    return operation->size > MOST_FOR_SOFTWARE ||
           operation->request.extent_count > traits->read_segments;
}

int native_start(parcel_remote *remote, const struct rma_operation *operation, int timeout_ms,
                 parcel_error *error)
{
    parcel_message message = {remote->peer->id, remote->rma->action, .channel = remote->channel};
    struct start start = {{try_starting, remote->rma->port, &message, error, 0},
                          remote,
                          operation,
                          is_better_as_parcel(remote, operation)};
    int status =
        start.goes_as_parcel ? 0 : port_send_when_there_is_room(&start.attempt, timeout_ms);
    return start.goes_as_parcel ? origin_send(remote, operation, timeout_ms, error) : status;
}
