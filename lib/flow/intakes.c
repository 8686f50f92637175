/* Takes producers' items in, shares each queue's depth among them, and tells them the outcomes. */
#include "base/copy.h"
#include "flow/consumer.h"

#include <stdlib.h>
#include <string.h>

enum { OUTCOMES_PER_WINDOW = 8 };

static struct list *bucket_for(parcel_flow *flow, parcel_peer peer, uint32_t feed)
{
    return &flow->intakes[(peer * 31 + feed) % INTAKE_BUCKETS];
}

static struct intake *find(parcel_flow *flow, parcel_peer peer, uint32_t feed)
{
    struct intake *last = flow->last_intake;
    if (likely(last && last->peer == peer && last->feed == feed))
        return last;
    list_each (node, bucket_for(flow, peer, feed)) {
        struct intake *intake = container_of(node, struct intake, in_bucket);
        if (intake->peer == peer && intake->feed == feed)
            return flow->last_intake = intake;
    }
    return NULL;
}

/* ---- Outcomes ---- */

/* Its even share, or what the others have left if that is less. */
static size_t window_for(const struct intake *intake)
{
    const parcel_queue *queue = intake->queue;
    size_t others = queue->counters.held - intake->held;
    size_t left = queue->spec.depth - min_u64(others, queue->spec.depth);
    return max_u64(min_u64(queue->spec.depth / queue->intake_count, left), 1);
}

static void tell(struct intake *intake, uint64_t first, uint64_t count, int status,
                 const char *text)
{
    if (!list_linked(&intake->in_bucket))
        return;
    struct notice outcome;
    memset(&outcome, 0, text ? sizeof outcome : offsetof(struct notice, text) + 1);
    intake->window = window_for(intake);
    outcome.kind = NOTICE_OUTCOME;
    outcome.feed = intake->feed;
    outcome.first = first;
    outcome.count = count;
    outcome.window = (uint32_t)intake->window;
    outcome.status = status;
    if (text)
        snprintf(outcome.text, sizeof outcome.text, "%s", text);
    flow_notify(intake->queue->flow, intake->peer, &outcome, PARCEL_NOW);
}

__attribute__((noinline)) static void send_owed(struct intake *intake)
{
    if (intake->owed_count > 0)
        tell(intake, intake->owed_first, intake->owed_count, 0, NULL);
    intake->owed_count = 0;
    list_remove(&intake->in_owing);
}

void intakes_send_owed(parcel_flow *flow)
{
    while (!list_empty(&flow->owing))
        send_owed(container_of(flow->owing.next, struct intake, in_owing));
}

/* A handler's outcomes wait for the next progress. A thread that pops may make none for long. */
static void owe(struct intake *intake, uint64_t number)
{
    parcel_queue *queue = intake->queue;
    if (intake->owed_count > 0 && intake->owed_first + intake->owed_count != number)
        send_owed(intake);
    if (intake->owed_count++ == 0)
        intake->owed_first = number;
    if (intake->owed_count * OUTCOMES_PER_WINDOW >= intake->window ||
        (!queue->spec.handler && intake->held == 0)) {
        send_owed(intake);
    } else if (!list_linked(&intake->in_owing)) {
        list_append(&queue->flow->owing, &intake->in_owing);
        flow_tick_soon(queue->flow);
    }
}

static void share_anew(parcel_queue *queue)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed had left the list
    list_each (node, &queue->intakes) {
        struct intake *intake = container_of(node, struct intake, in_queue);
        if (list_linked(&intake->in_bucket) && window_for(intake) != intake->window)
            tell(intake, 0, 0, 0, NULL);
    }
}

/* ---- An intake's life ---- */

static void free_if_unused(struct intake *intake)
{
    if (intake->held > 0 || list_linked(&intake->in_bucket))
        return;
    list_remove(&intake->in_queue);
    list_remove(&intake->in_owing);
    free(intake);
}

/* Its items stay in the queue. */
static void shut(struct intake *intake)
{
    list_remove(&intake->in_bucket);
    intake->queue->flow->last_intake = NULL;
    intake->queue->intake_count--;
    free_if_unused(intake);
}

static void end_feed(parcel_flow *flow, parcel_peer peer, uint32_t feed, int status,
                     const char *why)
{
    struct notice end = {.kind = NOTICE_END, .feed = feed, .status = status};
    snprintf(end.text, sizeof end.text, "%s", why);
    flow_notify(flow, peer, &end, PARCEL_NOW);
}

static parcel_queue *queue_with(parcel_flow *flow, uint64_t serial)
{
    list_each (node, &flow->queues)
        if (container_of(node, parcel_queue, in_flow)->serial == serial)
            return container_of(node, parcel_queue, in_flow);
    return NULL;
}

static bool may_write(const parcel_queue *queue, const char *producer)
{
    char listed[NAME_SIZE + 2];
    snprintf(listed, sizeof listed, ",%s,", producer);
    return queue->writers[0] == '\0' || strstr(queue->writers, listed);
}

static void open_intake(parcel_flow *flow, parcel_peer from, const struct notice *open)
{
    char set[NAME_SIZE];
    struct intake made = {
        .queue = queue_with(flow, open->first), .peer = from, .feed = open->feed, .window = 1};
    snprintf(made.producer, sizeof made.producer, "%.63s", open->producer);
    snprintf(set, sizeof set, "%.63s", open->set);
    if (!made.queue || made.queue->is_retired) {
        end_feed(flow, from, open->feed, PARCEL_EAGAIN, "has been retired");
        return;
    }
    if (!may_write(made.queue, made.producer)) {
        end_feed(flow, from, open->feed, PARCEL_EREFUSED, "does not let this member write to it");
        return;
    }
    struct intake *intake = (made.set = flow_set(flow, set)) != NULL ? malloc(sizeof made) : NULL;
    if (!intake) {
        end_feed(flow, from, open->feed, PARCEL_EAGAIN, "is out of memory");
        return;
    }
    *intake = made;
    list_init(&intake->in_owing);
    list_append(bucket_for(flow, from, open->feed), &intake->in_bucket);
    list_append(&intake->queue->intakes, &intake->in_queue);
    intake->queue->intake_count++;
    share_anew(intake->queue);
}

void intakes_take_notice(parcel_flow *flow, parcel_peer from, const struct notice *notice)
{
    struct intake *intake = find(flow, from, notice->feed);
    if (notice->kind == NOTICE_OPEN && !intake) {
        open_intake(flow, from, notice);
    } else if (notice->kind == NOTICE_CLOSE && intake) {
        parcel_queue *queue = intake->queue;
        shut(intake);
        share_anew(queue);
    }
}

void intakes_lose_peer(parcel_flow *flow, parcel_peer peer)
{
    list_each (node, &flow->queues) {
        parcel_queue *queue = container_of(node, parcel_queue, in_flow);
        list_each (inner, &queue->intakes) {
            struct intake *intake = container_of(inner, struct intake, in_queue);
            if (intake->peer == peer && list_linked(&intake->in_bucket))
                shut(intake);
        }
        share_anew(queue);
    }
}

void intakes_end(parcel_queue *queue, const char *why)
{
    list_each (node, &queue->intakes) {
        struct intake *intake = container_of(node, struct intake, in_queue);
        if (!list_linked(&intake->in_bucket))
            continue;
        send_owed(intake);
        end_feed(queue->flow, intake->peer, intake->feed,
                 intake->held > 0 ? PARCEL_EPEER : PARCEL_EAGAIN, why);
        shut(intake);
    }
}

/* ---- An item's life ---- */

bool item_unwrap(const parcel *p, parcel_item *item, struct trailer *trailer)
{
    const unsigned char *body = parcel_body(p);
    size_t size = parcel_body_size(p);
    size_t chunk_count = parcel_chunk_count(p);
    if (size < sizeof *trailer)
        return false;
    memcpy(trailer, body + size - sizeof *trailer, sizeof *trailer);
    *item = (parcel_item){.key = trailer->key,
                          .flags = trailer->is_redelivered ? PARCEL_REDELIVERED : 0,
                          .body = body,
                          .body_size = size - sizeof *trailer,
                          .chunks = chunk_count > 0 ? parcel_chunks(p) : NULL,
                          .chunk_count = chunk_count,
                          .hops = trailer->hops};
    return true;
}

static void release(struct received *received)
{
    struct intake *intake = received->intake;
    if (received->kept)
        parcel_release(received->kept);
    flow_give(received->flow, received, SPARE_SIZE);
    intake->held--;
    intake->queue->counters.held--;
}

/* The parcel is detached: the depth bounds it, and the channel's credit is for other queues too. */
static bool keep(struct received *received, parcel *p)
{
    parcel_item *item = &received->item;
    struct trailer trailer;
    received->kept = NULL;
    if (likely(item->chunk_count == 0 && item->body_size <= SPARE_SIZE - sizeof *received)) {
        copy_small(received->body, item->body, item->body_size);
        item->body = received->body;
        return true;
    }
    if ((received->kept = parcel_keep(p)) == NULL)
        return false;
    parcel_detach(received->kept);
    return item_unwrap(received->kept, item, &trailer);
}

/* False if the item goes no further. */
static bool accept_item(parcel_flow *flow, struct received *received, parcel *p)
{
    struct trailer trailer;
    struct intake *intake = item_unwrap(p, &received->item, &trailer)
                                ? find(flow, parcel_source(p), trailer.feed)
                                : NULL;
    if (unlikely(!intake || intake->queue->is_retired))
        return false; /* its END says what has become of it */
    parcel_queue *queue = intake->queue;
    uint64_t number = intake->next_number++;
    queue->counters.received++;
    if (unlikely(set_has_cleared(intake->set, trailer.epoch))) {
        queue->counters.cleared++;
        tell(intake, number, 1, PARCEL_ECANCELED, NULL);
        return false;
    }
    /* No window is more than the depth, so only a broken producer has more than that here. */
    if (unlikely(intake->held >= queue->spec.depth || !keep(received, p))) {
        tell(intake, number, 1, PARCEL_EREMOTE, "there was no room for it");
        return false;
    }
    received->item.producer = intake->producer;
    received->flow = flow;
    received->intake = intake;
    received->number = number;
    received->epoch = trailer.epoch;
    intake->held++;
    queue->counters.held++;
    return true;
}

struct received *intakes_take_item(parcel_flow *flow, parcel *p)
{
    struct received *received = flow_take(flow, SPARE_SIZE);
    if (unlikely(!received)) {
        parcel_abort(flow->port, "a flow ran out of memory");
        return NULL;
    }
    if (unlikely(!accept_item(flow, received, p))) {
        flow_give(flow, received, SPARE_SIZE);
        return NULL;
    }
    parcel_queue *queue = received->intake->queue;
    if (!queue->spec.handler) {
        list_append(&queue->waiting, &received->in_queue);
        return NULL;
    }
    queue->taken++;
    return received;
}

void intakes_drop_waiting(parcel_queue *queue)
{
    list_each (node, &queue->waiting) {
        struct received *received = container_of(node, struct received, in_queue);
        struct intake *intake = received->intake;
        uint64_t number = received->number;
        bool was_cleared = received_was_cleared(&received->item);
        if (!was_cleared && !queue->is_retired)
            continue;
        list_remove(node);
        release(received);
        queue->counters.cleared += was_cleared;
        if (was_cleared)
            tell(intake, number, 1, PARCEL_ECANCELED, NULL);
        free_if_unused(intake);
    }
}

__attribute__((noinline)) static void release_as_failed(struct received *received, int status,
                                                        const char *failure)
{
    struct intake *intake = received->intake;
    uint64_t number = received->number;
    bool was_cleared = status == PARCEL_ECANCELED || received_was_cleared(&received->item);
    char text[TEXT_SIZE];
    snprintf(text, sizeof text, "%s", failure); /* it may be in the item */
    release(received);
    tell(intake, number, 1, was_cleared ? PARCEL_ECANCELED : PARCEL_EREMOTE, text);
}

void received_end(const parcel_item *item, int status, const char *failure)
{
    struct received *received = received_of(item);
    struct intake *intake = received->intake;
    parcel_queue *queue = intake->queue;
    parcel_flow *flow = received->flow;
    uint64_t number = received->number;
    flow_lock(flow);
    queue->taken--;
    queue->counters.finished++;
    if (likely(status == 0)) {
        release(received);
        owe(intake, number);
    } else {
        release_as_failed(received, status, failure);
    }
    free_if_unused(intake);
    if (unlikely(queue->is_retired))
        parcel_wake(flow->port);
    flow_unlock(flow);
}
