/* Sends each feed's deliveries as its window allows, and moves them when it ends. */
#include "base/clock.h"
#include "base/error.h"
#include "flow/producer.h"

#include <stdlib.h>
#include <string.h>

#define TIME_TO_RECONNECT (200 * MILLISECOND)

/* The port borrows the body along with the chunks, and each delivery's has a trailer of its own. */
struct loan {
    struct shipment *shipment;
    _Alignas(PARCEL_ALIGNMENT) unsigned char body[];
};

static struct delivery *delivery_at(struct list *node)
{
    return container_of(node, struct delivery, in_feed);
}

void feed_add(struct feed *feed, struct delivery *delivery)
{
    journal_unpack(feed);
    list_append(&feed->unsent, &delivery->in_feed);
    feed->load++;
}

static void end_delivery(struct feed *feed, struct delivery *delivery, const parcel_error *failure)
{
    list_remove(&delivery->in_feed);
    feed->load--;
    ++*(failure ? &feed->route->counters.failed : &feed->route->counters.finished);
    shipment_note_outcome(delivery->shipment, failure);
}

static const parcel_error *explain_clearing(const struct feed *feed, parcel_error *error)
{
    fail(error, PARCEL_ECANCELED, "route \"%s\" was cleared", feed->route->name);
    return error;
}

/* ---- Sending ---- */

static void lose_contact(parcel_flow *flow, struct contact *contact, const char *why)
{
    fail_peer(&contact->trouble, PARCEL_EPEER, contact->peer, "member \"%s\" is lost: %s",
              contact->name, why);
    contact->is_lost = flow->has_lost_a_contact = true;
    flow_tick_soon(flow);
}

static void end_loan(void *arg)
{
    struct loan *loan = arg;
    parcel_flow *flow = loan->shipment->output->flow;
    flow_lock(flow);
    shipment_let_go(loan->shipment);
    shipments_report(flow);
    flow_unlock(flow);
    free(loan);
}

static int post_lent(parcel_flow *flow, struct shipment *shipment, parcel_message *message,
                     parcel_error *error)
{
    struct loan *loan = malloc(sizeof *loan + message->body_size);
    if (!loan)
        return fail_plainly(error, PARCEL_ENOMEM);
    loan->shipment = shipment;
    message->body = memcpy(loan->body, message->body, message->body_size);
    message->chunks = shipment->chunks;
    message->chunk_count = shipment->chunk_count;
    message->completion = (parcel_completion){.release = end_loan, .arg = loan};
    int status = parcel_post(flow->port, message, 0, error);
    shipment->holds += status == 0;
    if (status < 0)
        free(loan);
    return status; // NOLINT(clang-analyzer-unix.Malloc): end_loan frees it
}

static int post(struct feed *feed, const struct delivery *delivery, parcel_error *error)
{
    parcel_flow *flow = feed->flow;
    struct shipment *shipment = delivery->shipment;
    struct trailer trailer = {shipment->key, feed->id, delivery->epoch, shipment->hops,
                              delivery->is_redelivered};
    size_t size = shipment->body_size + sizeof trailer;
    memcpy(shipment->body + shipment->body_size, &trailer, sizeof trailer);
    if (likely(shipment->chunk_count == 0 && !shipment->leaves_now) &&
        parcel_send(flow->port, feed->contact->peer, flow->actions[ACTION_ITEM], shipment->body,
                    size) == 0)
        return 0;
    parcel_message message = {.to = feed->contact->peer,
                              .action = flow->actions[ACTION_ITEM],
                              .flags = shipment->leaves_now ? PARCEL_NOW : 0,
                              .body = shipment->body,
                              .body_size = size};
    return shipment->chunk_count > 0 ? post_lent(flow, shipment, &message, error)
                                     : parcel_post(flow->port, &message, 0, error);
}

/* It is posted directly, and never as a letter, so that no item can overtake it. */
static void open_feed(struct feed *feed)
{
    parcel_flow *flow = feed->flow;
    struct notice open = {.kind = NOTICE_OPEN, .feed = flow->last_feed + 1, .first = feed->serial};
    parcel_error error;
    memcpy(open.producer, flow->member, NAME_SIZE);
    memcpy(open.set, feed->set->name, NAME_SIZE);
    int status =
        parcel_post(flow->port,
                    &(parcel_message){feed->contact->peer, flow->actions[ACTION_NOTICE],
                                      .flags = PARCEL_NOW, .body = &open, .body_size = sizeof open},
                    0, &error);
    if (status < 0 && status != PARCEL_EAGAIN)
        lose_contact(flow, feed->contact, error.text);
    if (status < 0)
        return;
    feed->id = ++flow->last_feed;
    feed->is_open = true;
    feed->window = 1;
    feed->next_number = 0;
}

void feed_pump(struct feed *feed)
{
    parcel_error error;
    if (unlikely(!feed->is_open) && feed->end == 0 && feed->contact->peer != PARCEL_NO_PEER &&
        !feed->contact->is_lost)
        open_feed(feed);
    while (feed->is_open && !list_empty(&feed->unsent) && feed->sent_count < feed->window) {
        struct delivery *delivery = delivery_at(feed->unsent.next);
        int status = post(feed, delivery, &error);
        if (unlikely(status == PARCEL_EPEER))
            lose_contact(feed->flow, feed->contact, error.text);
        if (unlikely(status == PARCEL_EAGAIN || status == PARCEL_EPEER))
            return;
        if (unlikely(status < 0)) {
            end_delivery(feed, delivery, &error);
            continue;
        }
        delivery->number = feed->next_number++;
        list_append(&feed->sent, list_pop(&feed->unsent));
        feed->sent_count++;
    }
}

/* ---- A feed's end ---- */

/* `why` is what it fails with if there is no other queue for it. */
static void reroute(struct feed *from, struct delivery *delivery, const parcel_error *why)
{
    parcel_error error;
    struct feed *to = NULL;
    parcel_item item = shipment_item(delivery->shipment);
    if (set_has_cleared(from->set, delivery->epoch)) {
        end_delivery(from, delivery, explain_clearing(from, &error));
    } else if (plan_choose(from->route, &item, &to, &error) < 0 || !to) {
        parcel_error both = *why;
        error_append(&both, "; and %s", error.text);
        end_delivery(from, delivery, &both);
    } else {
        list_remove(&delivery->in_feed);
        from->load--;
        from->route->counters.redelivered += delivery->is_redelivered;
        delivery->epoch = to->set->epoch;
        feed_add(to, delivery);
    }
}

/* The feed must be out of the running. `why` has the status of an END. */
static void empty_feed(struct feed *feed, const parcel_error *why)
{
    parcel_error retired;
    fail(&retired, PARCEL_ENOENT, "%s", why->text);
    journal_unpack(feed);
    feed->is_open = false;
    feed->sent_count = 0;
    while (!list_empty(&feed->sent)) {
        struct delivery *delivery = delivery_at(feed->sent.next);
        delivery->is_redelivered |= why->code == PARCEL_EPEER;
        if (why->code == PARCEL_EAGAIN ||
            (why->code == PARCEL_EPEER && feed->route->fact.redelivers))
            reroute(feed, delivery, why->code == PARCEL_EAGAIN ? &retired : why);
        else
            end_delivery(feed, delivery, why);
    }
    while (!list_empty(&feed->unsent))
        reroute(feed, delivery_at(feed->unsent.next), why->code == PARCEL_EAGAIN ? &retired : why);
}

/* Whether a feed has no connection, and none to hope for. */
static bool is_stranded(const struct feed *feed)
{
    const struct contact *contact = feed->contact;
    return contact->is_lost || (contact->peer == PARCEL_NO_PEER &&
                                (!feed->is_planned || contact->trouble.code == PARCEL_EREFUSED));
}

void feeds_review(parcel_flow *flow)
{
    parcel_error error;
    flow->has_lost_a_contact = false;
    list_each (node, &flow->feeds) {
        struct feed *feed = container_of(node, struct feed, in_flow);
        if (is_stranded(feed) && (feed->is_open || feed->load > 0)) {
            error = feed->contact->trouble;
            if (error.code != PARCEL_EPEER)
                fail(&error, PARCEL_EPEER, "member \"%s\" was never reached: %s",
                     feed->contact->name, feed->contact->trouble.text);
            empty_feed(feed, &error);
        }
        list_each (inner, &feed->unsent)
            if (set_has_cleared(feed->set, delivery_at(inner)->epoch))
                end_delivery(feed, delivery_at(inner), explain_clearing(feed, &error));
    }
    list_each (node, &flow->contacts) {
        struct contact *contact = container_of(node, struct contact, in_flow);
        if (contact->is_lost && contact->retry_at != NEVER)
            contact->retry_at = clock_now() + TIME_TO_RECONNECT;
        contact->peer = contact->is_lost ? PARCEL_NO_PEER : contact->peer;
        contact->is_lost = false;
    }
    list_each (node, &flow->feeds)
        feed_pump(container_of(node, struct feed, in_flow));
    plans_tidy(flow);
}

void feeds_lose_peer(parcel_flow *flow, parcel_peer peer, const parcel_error *why)
{
    list_each (node, &flow->contacts)
        if (container_of(node, struct contact, in_flow)->peer == peer)
            lose_contact(flow, container_of(node, struct contact, in_flow),
                         why ? why->text : "it has left");
}

void feeds_fail_all(parcel_flow *flow)
{
    list_each (node, &flow->feeds) {
        struct feed *feed = container_of(node, struct feed, in_flow);
        journal_unpack(feed);
        while (feed->load > 0)
            end_delivery(feed,
                         delivery_at((list_empty(&feed->sent) ? &feed->unsent : &feed->sent)->next),
                         &flow->fate);
        feed->is_planned = false;
    }
    list_each (node, &flow->outputs)
        list_each (inner, &container_of(node, parcel_output, in_flow)->routes)
            container_of(inner, struct route, in_output)->feed_count = 0;
    plans_tidy(flow);
}

/* ---- What consumers say ---- */

/* The one found moves to the front, where the busy ones gather. */
static struct feed *find_feed(parcel_flow *flow, parcel_peer from, uint32_t id)
{
    list_each (node, &flow->feeds) {
        struct feed *feed = container_of(node, struct feed, in_flow);
        if (feed->is_open && feed->id == id && feed->contact->peer == from) {
            list_remove(node);
            list_prepend(&flow->feeds, node);
            return feed;
        }
    }
    return NULL;
}

static void take_outcome(struct feed *feed, const struct notice *notice)
{
    parcel_error failure;
    if (notice->status == PARCEL_ECANCELED && feed->flow->store_fate.code != 0)
        fail(&failure, PARCEL_ESTORE,
             "route \"%s\" was cleared, and this member cannot follow that without the store",
             feed->route->name);
    else if (notice->status == PARCEL_ECANCELED)
        explain_clearing(feed, &failure);
    else if (notice->status != 0)
        fail_peer(&failure, PARCEL_EREMOTE, feed->contact->peer, "queue \"%s\" failed the item: %s",
                  feed->queue, notice->text);
    journal_take_outcome(feed, notice);
    list_each (node, &feed->sent) {
        struct delivery *delivery = delivery_at(node);
        if (delivery->number >= notice->first + notice->count)
            break;
        if (delivery->number >= notice->first) {
            feed->sent_count--;
            end_delivery(feed, delivery, notice->status ? &failure : NULL);
        }
    }
    feed->window = max_u64(notice->window, 1);
    feed_pump(feed);
    if (!feed->is_planned)
        plans_tidy(feed->flow);
}

void feeds_take_notice(parcel_flow *flow, parcel_peer from, const struct notice *notice)
{
    struct feed *feed = find_feed(flow, from, notice->feed);
    parcel_error why;
    if (!feed)
        return;
    if (notice->kind == NOTICE_OUTCOME) {
        take_outcome(feed, notice);
        return;
    }
    feed->end = notice->status == PARCEL_EAGAIN || notice->status == PARCEL_EREFUSED
                    ? notice->status
                    : PARCEL_EPEER;
    fail_peer(&why, feed->end, from, "queue \"%s\" %s", feed->queue, notice->text);
    empty_feed(feed, &why);
    feeds_review(flow);
}

struct delivery *feeds_find_answered(parcel_flow *flow, parcel_peer from,
                                     const struct trailer *trailer)
{
    struct feed *feed = find_feed(flow, from, trailer->feed);
    if (!feed)
        return NULL;
    journal_unpack(feed);
    list_each (node, &feed->sent)
        if (delivery_at(node)->number == trailer->key)
            return delivery_at(node);
    return NULL;
}
