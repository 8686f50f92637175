/* Sends each sender's deliveries as its window allows, and moves them when its stream fails. */
#include "base/clock.h"
#include "base/error.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <stdlib.h>
#include <string.h>

#define TIME_TO_RECONNECT (200 * MILLISECOND)
enum { MOST_RETRIES = 8 }; /* of an item that stages take, and then cannot pass on */

/* The port borrows the body along with the chunks, and each delivery's has a trailer of its own. */
struct zero_copy {
    struct request *request;
    _Alignas(PARCEL_ALIGNMENT) unsigned char body[];
};

static struct delivery *delivery_at(struct list *node)
{
    return container_of(node, struct delivery, in_sender);
}

void sender_add(struct sender *sender, struct delivery *delivery)
{
    ring_unpack(sender);
    list_append(&sender->unsent, &delivery->in_sender);
    sender->load++;
}

static void end_delivery(struct sender *sender, struct delivery *delivery,
                         const parcel_error *failure)
{
    list_remove(&delivery->in_sender);
    sender->load--;
    ++*(failure ? &sender->route->counters.failed : &sender->route->counters.finished);
    request_note_outcome(delivery->request, failure);
}

static const parcel_error *explain_clearing(const struct sender *sender, parcel_error *error)
{
    fail(error, PARCEL_ECANCELED, "route \"%s\" was cleared", sender->route->name);
    return error;
}

/* ---- Sending ---- */

static void lose_connection(parcel_flow *flow, struct connection *connection, const char *why)
{
    fail_peer(&connection->error, PARCEL_EPEER, connection->peer, "member \"%s\" is lost: %s",
              connection->name, why);
    connection->is_lost = flow->has_lost_a_connection = true;
    flow_schedule(flow);
}

static void release_zero_copy(void *arg)
{
    struct zero_copy *zero_copy = arg;
    parcel_flow *flow = zero_copy->request->output->flow;
    flow_lock(flow);
    request_release(zero_copy->request);
    requests_report(flow);
    flow_unlock(flow);
    free(zero_copy);
}

static int post_zero_copy(parcel_flow *flow, struct request *request, parcel_message *message,
                          parcel_error *error)
{
    struct zero_copy *zero_copy = malloc(sizeof *zero_copy + message->body_size);
    if (!zero_copy)
        return fail_plainly(error, PARCEL_ENOMEM);
    zero_copy->request = request;
    message->body = memcpy(zero_copy->body, message->body, message->body_size);
    message->chunks = request->chunks;
    message->chunk_count = request->chunk_count;
    message->completion = (parcel_completion){.release = release_zero_copy, .arg = zero_copy};
    int status = parcel_post(flow->port, message, 0, error);
    request->references += status == 0;
    if (status < 0)
        free(zero_copy);
    return status; // NOLINT(clang-analyzer-unix.Malloc): release_zero_copy frees it
}

static int post(struct sender *sender, const struct delivery *delivery, parcel_error *error)
{
    parcel_flow *flow = sender->flow;
    struct request *request = delivery->request;
    struct trailer trailer = {request->key, sender->id, delivery->epoch, request->hops,
                              delivery->is_redelivered};
    size_t size = request->body_size + sizeof trailer;
    memcpy(request->body + request->body_size, &trailer, sizeof trailer);
    if (likely(request->chunk_count == 0 && !request->leaves_now) &&
        parcel_send(flow->port, sender->connection->peer, flow->actions[ACTION_ITEM], request->body,
                    size) == 0)
        return 0;
    parcel_message message = {.to = sender->connection->peer,
                              .action = flow->actions[ACTION_ITEM],
                              .flags = request->leaves_now ? PARCEL_NOW : 0,
                              .body = request->body,
                              .body_size = size};
    return request->chunk_count > 0 ? post_zero_copy(flow, request, &message, error)
                                    : parcel_post(flow->port, &message, 0, error);
}

/* It is posted directly, and never from the backlog, so that no item can overtake it. */
static void open_sender(struct sender *sender)
{
    parcel_flow *flow = sender->flow;
    struct control open = {
        .kind = CONTROL_OPEN, .stream = flow->last_stream + 1, .first = sender->serial};
    parcel_error error;
    memcpy(open.producer, flow->member, NAME_SIZE);
    memcpy(open.set, sender->set->name, NAME_SIZE);
    int status =
        parcel_post(flow->port,
                    &(parcel_message){sender->connection->peer, flow->actions[ACTION_CONTROL],
                                      .flags = PARCEL_NOW, .body = &open, .body_size = sizeof open},
                    0, &error);
    if (status < 0 && status != PARCEL_EAGAIN)
        lose_connection(flow, sender->connection, error.text);
    if (status < 0)
        return;
    sender->id = ++flow->last_stream;
    hash_table_remove(&flow->senders_by_id, &sender->by_id);
    hash_table_add(&flow->senders_by_id, &sender->by_id, sender->id);
    sender->is_open = true;
    sender->window = 1;
    sender->next_number = 0;
}

static void post_unsent(struct sender *sender)
{
    parcel_error error;
    while (sender->is_open && !list_empty(&sender->unsent) && sender->sent_count < sender->window) {
        struct delivery *delivery = delivery_at(sender->unsent.next);
        int status = post(sender, delivery, &error);
        if (unlikely(status == PARCEL_EPEER))
            lose_connection(sender->flow, sender->connection, error.text);
        if (unlikely(status == PARCEL_EAGAIN || status == PARCEL_EPEER))
            return;
        if (unlikely(status < 0)) {
            end_delivery(sender, delivery, &error);
            continue;
        }
        delivery->number = sender->next_number++;
        list_append(&sender->sent, list_pop(&sender->unsent));
        sender->sent_count++;
    }
}

/* An item that was rerouted while no queue had room must not wait behind a silent one. */
static void steal_rerouted(struct sender *to)
{
    struct route *route = to->route;
    for (size_t i = 0; i < route->sender_count; i++) {
        struct sender *from = route->senders[i];
        list_each (struct delivery, delivery, &from->unsent, in_sender) {
            if (!sender_has_room(to))
                return;
            if (from == to || !delivery->is_rerouted)
                continue;
            list_remove(&delivery->in_sender);
            from->load--;
            sender_add(to, delivery);
        }
    }
    route->has_rerouted = !list_empty(&to->unsent);
}

void sender_push(struct sender *sender)
{
    const struct route *route = sender->route;
    if (unlikely(!sender->is_open) && sender->reset == 0 &&
        sender->connection->peer != PARCEL_NO_PEER && !sender->connection->is_lost)
        open_sender(sender);
    if (unlikely(route->has_rerouted) && route->policy == PARCEL_LEAST_LOADED &&
        sender->is_routed && !sender->connection->is_lost)
        steal_rerouted(sender);
    post_unsent(sender);
    if (unlikely(sender->has_refused) && sender_has_room(sender))
        room_note_sender(sender);
}

/* ---- A sender's end ---- */

static void collect(struct sender *sender)
{
    if (route_is_unused(sender->route))
        sender->route->sender_count = 0;
    else if (sender->is_routed || sender->load > 0)
        return;
    if (sender->is_open)
        flow_send_control(sender->flow, sender->connection->peer,
                          &(struct control){.kind = CONTROL_CLOSE, .stream = sender->id}, 0);
    sender->connection->users--;
    set_release(sender->set);
    hash_table_remove(&sender->flow->senders_by_id, &sender->by_id);
    list_remove(&sender->in_flow);
    list_remove(&sender->in_route);
    list_remove(&sender->in_batching);
    free(sender->ring.entries);
    free(sender);
}

void senders_collect(parcel_flow *flow)
{
    list_each (struct sender, sender, &flow->senders, in_flow)
        collect(sender);
    /* One whose member is still there is kept, since its connection would be made again. */
    list_each (struct connection, connection, &flow->connections, in_flow) {
        struct member_record now;
        if (connection->users > 0 ||
            (parse_member(table_get(&flow->table, "members/%s", connection->name), &now) &&
             now.serial == connection->record.serial))
            continue;
        list_remove(&connection->in_flow);
        free(connection);
    }
}

/* `why` is what it fails with if there is no other queue for it. */
static void reroute(struct sender *from, struct delivery *delivery, const parcel_error *why)
{
    parcel_error error;
    struct sender *to = NULL;
    parcel_item item = request_item(delivery->request);
    if (set_has_cleared(from->set, delivery->epoch)) {
        end_delivery(from, delivery, explain_clearing(from, &error));
    } else if (balancer_choose(from->route, &item, &to, &error) < 0 || !to) {
        parcel_error both = *why;
        error_append(&both, "; and %s", error.text);
        end_delivery(from, delivery, &both);
    } else {
        list_remove(&delivery->in_sender);
        from->load--;
        from->route->counters.redelivered += delivery->is_redelivered;
        delivery->epoch = to->set->epoch;
        delivery->is_rerouted = to->route->has_rerouted = true;
        sender_add(to, delivery);
    }
}

/* The sender must no longer be eligible. `why` is ENOENT if its queue never took the items. */
static void evacuate(struct sender *sender, const parcel_error *why)
{
    ring_unpack(sender);
    sender->is_open = false;
    sender->sent_count = 0;
    while (!list_empty(&sender->sent)) {
        struct delivery *delivery = delivery_at(sender->sent.next);
        delivery->is_redelivered |= why->code == PARCEL_EPEER;
        if (why->code == PARCEL_ENOENT ||
            (why->code == PARCEL_EPEER && sender->route->record.redelivers))
            reroute(sender, delivery, why);
        else
            end_delivery(sender, delivery, why);
    }
    while (!list_empty(&sender->unsent))
        reroute(sender, delivery_at(sender->unsent.next), why);
}

/* Whether a sender has no connection, and none to hope for. */
static bool is_unreachable(const struct sender *sender)
{
    const struct connection *connection = sender->connection;
    return connection->is_lost ||
           (connection->peer == PARCEL_NO_PEER &&
            (!sender->is_routed || connection->error.code == PARCEL_EREFUSED));
}

static void review(struct sender *sender)
{
    parcel_error error;
    if (is_unreachable(sender) && (sender->is_open || sender->load > 0)) {
        error = sender->connection->error;
        if (error.code != PARCEL_EPEER)
            fail(&error, PARCEL_EPEER, "member \"%s\" was never reached: %s",
                 sender->connection->name, sender->connection->error.text);
        evacuate(sender, &error);
    }
    list_each (struct delivery, delivery, &sender->unsent, in_sender)
        if (set_has_cleared(sender->set, delivery->epoch))
            end_delivery(sender, delivery, explain_clearing(sender, &error));
}

void senders_review_route(struct route *route)
{
    list_each (struct sender, sender, &route->streams, in_route)
        review(sender);
    list_each (struct sender, sender, &route->streams, in_route)
        sender_push(sender);
    list_each (struct sender, sender, &route->streams, in_route)
        collect(sender);
}

void senders_review(parcel_flow *flow)
{
    bool has_lost = flow->has_lost_a_connection;
    flow->has_lost_a_connection = false;
    list_each (struct sender, sender, &flow->senders, in_flow)
        review(sender);
    list_each (struct connection, connection, &flow->connections, in_flow) {
        if (connection->is_lost && connection->retry_at != NEVER)
            connection->retry_at = clock_now() + TIME_TO_RECONNECT;
        connection->peer = connection->is_lost ? PARCEL_NO_PEER : connection->peer;
        connection->is_lost = false;
    }
    if (has_lost)
        room_note_change(flow);
    list_each (struct sender, other, &flow->senders, in_flow)
        sender_push(other);
    senders_collect(flow);
}

void senders_lose_peer(parcel_flow *flow, parcel_peer peer, const parcel_error *why)
{
    list_each (struct connection, connection, &flow->connections, in_flow)
        if (connection->peer == peer)
            lose_connection(flow, connection, why ? why->text : "it has left");
}

void senders_fail_all(parcel_flow *flow)
{
    list_each (struct sender, sender, &flow->senders, in_flow) {
        ring_unpack(sender);
        while (sender->load > 0)
            end_delivery(
                sender,
                delivery_at((list_empty(&sender->sent) ? &sender->unsent : &sender->sent)->next),
                &flow->error);
        sender->is_routed = false;
        sender->route->sender_count = 0;
        sender->route->output->only_sender = NULL;
    }
    senders_collect(flow);
}

/* ---- What consumers say ---- */

static struct sender *find_sender(parcel_flow *flow, parcel_peer from, uint32_t id)
{
    struct hash_node *node = hash_table_find(&flow->senders_by_id, id);
    struct sender *sender = node ? container_of(node, struct sender, by_id) : NULL;
    return sender && sender->is_open && sender->connection->peer == from ? sender : NULL;
}

static void take_ack(struct sender *sender, const struct control *control)
{
    parcel_error failure;
    if (control->status == PARCEL_ECANCELED && sender->flow->store_error.code != 0)
        fail(&failure, PARCEL_ESTORE,
             "route \"%s\" was cleared, and this member cannot follow that without the store",
             sender->route->name);
    else if (control->status == PARCEL_ECANCELED)
        explain_clearing(sender, &failure);
    else if (control->status != 0)
        fail_peer(&failure, PARCEL_EREMOTE, sender->connection->peer,
                  "queue \"%s\" failed the item: %s", sender->queue, control->text);
    bool retries = control->status == PARCEL_EPEER && sender->route->record.redelivers;
    ring_take_ack(sender, control);
    list_each (struct delivery, delivery, &sender->sent, in_sender) {
        if (delivery->number >= control->first + control->count)
            break;
        if (delivery->number < control->first)
            continue;
        sender->sent_count--;
        delivery->is_redelivered |= retries;
        if (retries && delivery->retries++ < MOST_RETRIES)
            reroute(sender, delivery, &failure);
        else
            end_delivery(sender, delivery, control->status ? &failure : NULL);
    }
    sender->window = max_u64(control->window, 1);
    sender_push(sender);
    if (retries || !sender->is_routed || !sender->route->is_bound)
        senders_review_route(sender->route);
}

void senders_take_control(parcel_flow *flow, parcel_peer from, const struct control *control)
{
    struct sender *sender = find_sender(flow, from, control->stream);
    parcel_error why;
    if (!sender)
        return;
    if (control->kind == CONTROL_ACK) {
        take_ack(sender, control);
        return;
    }
    sender->reset = control->status == PARCEL_EAGAIN || control->status == PARCEL_EREFUSED ||
                            control->status == PARCEL_ECLOSED
                        ? control->status
                        : PARCEL_EPEER;
    bool is_gone = sender->reset == PARCEL_EAGAIN || sender->reset == PARCEL_ECLOSED;
    fail_peer(&why, is_gone ? PARCEL_ENOENT : sender->reset, is_gone ? PARCEL_NO_PEER : from,
              "queue \"%s\" %s", sender->queue, control->text);
    evacuate(sender, &why);
    room_note_output(sender->route->output);
    senders_review_route(sender->route);
}

static void tell_answer(const struct delivery *delivery, parcel_item answer)
{
    struct request *request = delivery->request;
    parcel_output *output = request->output;
    parcel_item item = request_item(request);
    parcel_error error;
    answer.key = item.key;
    answer.hops = 0;
    answer.flags |= delivery->is_redelivered ? PARCEL_REDELIVERED : 0;
    request->pending++; /* so that its outcome cannot overtake the answer */
    flow_enter_callback(output->flow);
    bool is_lost = request->origin && parcel_flow_answer(request->origin, &answer, 0, &error) < 0;
    if (!request->origin && output->spec.listener)
        output->spec.listener(&item, &answer, NULL, output->spec.arg);
    flow_leave_callback(output->flow);
    request_note_outcome(request, is_lost ? &error : NULL);
}

void senders_take_answer(parcel *p, void *flow)
{
    struct trailer trailer;
    parcel_item answer;
    flow_lock(flow);
    struct sender *sender = item_parse(p, &answer, &trailer)
                                ? find_sender(flow, parcel_source(p), trailer.stream)
                                : NULL;
    if (sender) {
        ring_unpack(sender);
        list_each (struct delivery, delivery, &sender->sent, in_sender)
            if (delivery->number == trailer.key) {
                tell_answer(delivery, answer);
                break;
            }
    }
    flow_unlock(flow);
}
