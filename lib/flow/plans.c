/* Works out each output's routes and feeds from the wiring, and picks a feed for an item. */
#include "base/error.h"
#include "base/hash.h"
#include "flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- Planning ---- */

static struct contact *contact_for(parcel_flow *flow, const char *name,
                                   const struct member_fact *fact)
{
    list_each (node, &flow->contacts)
        if (container_of(node, struct contact, in_flow)->fact.serial == fact->serial)
            return container_of(node, struct contact, in_flow);
    struct contact *contact = calloc(1, sizeof *contact);
    if (!contact)
        return NULL;
    bool is_of_our_job = strcmp(fact->job, flow->job) == 0;
    contact->fact = *fact;
    contact->peer = is_of_our_job ? fact->rank : PARCEL_NO_PEER;
    snprintf(contact->name, sizeof contact->name, "%s", name);
    fail(&contact->trouble, PARCEL_EAGAIN, "it is being connected to");
    if (fact->version != FLOW_VERSION) {
        contact->peer = PARCEL_NO_PEER;
        fail(&contact->trouble, PARCEL_EREFUSED,
             "it speaks flow version %" PRIu64 ", and not version %d", fact->version, FLOW_VERSION);
    } else if (!is_of_our_job && strcmp(fact->address, "-") == 0) {
        fail(&contact->trouble, PARCEL_EREFUSED,
             "it is of another job, and its port has no listen option");
    }
    contact->retry_at = is_of_our_job || contact->trouble.code == PARCEL_EREFUSED ? UINT64_MAX : 0;
    list_append(&flow->contacts, &contact->in_flow);
    return contact;
}

static struct feed *feed_for(struct route *route, struct contact *contact, const char *queue,
                             uint64_t serial)
{
    parcel_flow *flow = route->output->flow;
    list_each (node, &flow->feeds) {
        struct feed *feed = container_of(node, struct feed, in_flow);
        if (feed->route == route && feed->serial == serial && feed->set == route->set)
            return feed;
    }
    struct feed *feed = malloc(sizeof *feed);
    if (!feed)
        return NULL;
    *feed = (struct feed){.flow = flow,
                          .contact = contact,
                          .route = route,
                          .set = route->set,
                          .serial = serial,
                          .name_hash = hash_bytes(queue, strlen(queue))};
    snprintf(feed->queue, sizeof feed->queue, "%s", queue);
    list_init(&feed->unsent);
    list_init(&feed->sent);
    list_append(&flow->feeds, &feed->in_flow);
    contact->users++;
    return feed;
}

/* A queue that is not declared is left out. False if memory is short. */
static bool plan_queue(struct route *route, const char *name)
{
    parcel_flow *flow = route->output->flow;
    struct queue_fact queue;
    struct member_fact member;
    if (!fact_as_queue(facts_get(&flow->facts, "names/", name), &queue) ||
        !fact_as_member(facts_get(&flow->facts, "members/", queue.member), &member))
        return true;
    struct contact *contact = contact_for(flow, queue.member, &member);
    struct feed *feed = contact ? feed_for(route, contact, name, queue.serial) : NULL;
    struct feed **feeds =
        feed ? realloc(route->feeds, (route->feed_count + 1) * sizeof(struct feed *)) : NULL;
    if (!feeds)
        return false;
    route->feeds = feeds;
    feeds[route->feed_count++] = feed;
    feed->is_planned = true;
    return true;
}

static bool plan_route(struct route *route)
{
    parcel_flow *flow = route->output->flow;
    char joins[2 * NAME_SIZE];
    route->feed_count = 0;
    /* One that is unbound is planned only for as long as its items may need another queue. */
    if (!route->is_bound &&
        route->counters.sent == route->counters.finished + route->counters.failed)
        return true;
    route->set = flow_set(flow, route->fact.set);
    route->is_paused = facts_get(&flow->facts, "paused/", route->fact.set) != NULL;
    route->policy = fact_as_group(facts_get(&flow->facts, "names/", route->fact.target));
    if (!route->set || route->policy == 0)
        return route->set && plan_queue(route, route->fact.target);
    snprintf(joins, sizeof joins, "joins/%s/", route->fact.target);
    for (const struct fact *join = NULL; (join = facts_next(&flow->facts, joins, join)) != NULL;)
        if (!plan_queue(route, join->key + strlen(joins)))
            return false;
    free(route->candidates);
    route->candidates = calloc(route->feed_count + 1, sizeof *route->candidates);
    return route->candidates != NULL;
}

static struct route *route_named(parcel_output *output, const char *name)
{
    list_each (node, &output->routes)
        if (strcmp(container_of(node, struct route, in_output)->name, name) == 0)
            return container_of(node, struct route, in_output);
    struct route *route = calloc(1, sizeof *route);
    if (route) {
        route->output = output;
        snprintf(route->name, sizeof route->name, "%s", name);
        list_append(&output->routes, &route->in_output);
    }
    return route;
}

static bool plan_output(parcel_output *output)
{
    const struct facts *facts = &output->flow->facts;
    bool is_planned = true;
    output->bound_count = 0;
    output->only_route = NULL;
    list_each (node, &output->routes)
        container_of(node, struct route, in_output)->is_bound = false;
    for (const struct fact *fact = NULL; (fact = facts_next(facts, "routes/", fact)) != NULL;) {
        struct route_fact bound;
        if (!fact_as_route(fact->value, &bound) || strcmp(bound.output, output->name) != 0)
            continue;
        struct route *route = route_named(output, fact->key + strlen("routes/"));
        if (!route)
            return false;
        route->fact = bound;
        route->is_bound = true;
        output->only_route = output->bound_count++ == 0 ? route : NULL;
    }
    list_each (node, &output->routes)
        is_planned &= plan_route(container_of(node, struct route, in_output));
    const struct route *only = output->only_route;
    bool is_straight = only && only->policy == 0 && only->feed_count == 1 && !only->is_paused;
    output->only_feed = is_straight ? only->feeds[0] : NULL;
    return is_planned;
}

bool plans_update(parcel_flow *flow)
{
    list_each (node, &flow->feeds)
        container_of(node, struct feed, in_flow)->is_planned = false;
    list_each (node, &flow->outputs)
        if (!plan_output(container_of(node, parcel_output, in_flow)))
            return false;
    feeds_review(flow);
    return true;
}

static void feed_destroy(struct feed *feed)
{
    feed->contact->users--;
    list_remove(&feed->in_flow);
    free(feed->journal.entries);
    free(feed);
}

void plans_tidy(parcel_flow *flow)
{
    list_each (node, &flow->feeds) {
        struct feed *feed = container_of(node, struct feed, in_flow);
        if (feed->is_planned || feed->load > 0)
            continue;
        if (feed->is_open)
            flow_notify(flow, feed->contact->peer,
                        &(struct notice){.kind = NOTICE_CLOSE, .feed = feed->id}, 0);
        feed_destroy(feed);
    }
    /* One whose member is still there is kept, since its connection would be made again. */
    list_each (node, &flow->contacts) {
        struct contact *contact = container_of(node, struct contact, in_flow);
        struct member_fact now;
        if (contact->users > 0 ||
            (fact_as_member(facts_get(&flow->facts, "members/", contact->name), &now) &&
             now.serial == contact->fact.serial))
            continue;
        list_remove(node);
        free(contact);
    }
}

void plans_destroy(parcel_flow *flow)
{
    list_each (node, &flow->feeds)
        feed_destroy(container_of(node, struct feed, in_flow));
    list_each (node, &flow->contacts)
        free(container_of(node, struct contact, in_flow));
    list_each (node, &flow->outputs) {
        parcel_output *output = container_of(node, parcel_output, in_flow);
        list_each (inner, &output->routes) {
            struct route *route = container_of(inner, struct route, in_output);
            free(route->feeds);
            free(route->candidates);
            free(route);
        }
        free(output);
    }
}

/* ---- Choosing ---- */

/* A queue that refuses us stays, so that the producer hears of it. */
static bool is_in_running(const struct feed *feed)
{
    return (feed->end == 0 || feed->end == PARCEL_EREFUSED) &&
           feed->contact->trouble.code != PARCEL_EPEER;
}

/* Each queue scores each key, and the highest wins: so no other's coming or going moves it. */
static uint64_t score_for_key(const struct feed *feed, uint64_t key)
{
    uint64_t mixed = (key ^ feed->name_hash) * UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return (mixed ^ mixed >> 29) * UINT64_C(0xd6e8feb86659fd93);
}

static uint64_t score_for_load(const struct feed *feed)
{
    return (uint64_t)feed_has_room(feed) << 63 | (uint64_t)feed->is_open << 62 |
           (UINT32_MAX - feed->load);
}

/* Ties go round in turn. */
static struct feed *choose_by_score(struct route *route, uint64_t key)
{
    struct feed *best = NULL;
    uint64_t best_score = 0;
    route->turn = route->turn + 1 < route->feed_count ? route->turn + 1 : 0;
    for (size_t step = 0, at = route->turn; step < route->feed_count;
         step++, at = at + 1 < route->feed_count ? at + 1 : 0) {
        struct feed *feed = route->feeds[at];
        uint64_t score =
            route->policy == PARCEL_BY_KEY ? score_for_key(feed, key) : score_for_load(feed);
        if (is_in_running(feed) && (!best || score > best_score)) {
            best = feed;
            best_score = score;
        }
    }
    return best;
}

static int ask_chooser(struct route *route, const parcel_item *item, struct feed **chosen,
                       parcel_error *error)
{
    const parcel_output_spec *spec = &route->output->spec;
    size_t count = 0;
    *chosen = NULL;
    if (!spec->chooser)
        return fail(error, PARCEL_EINVAL,
                    "group \"%s\" needs a chooser, and output \"%s\" has none", route->fact.target,
                    route->output->name);
    for (struct feed **feed = route->feeds; feed < route->feeds + route->feed_count; feed++)
        if (is_in_running(*feed))
            route->candidates[count++] =
                (parcel_candidate){(*feed)->queue, (*feed)->load, feed_has_room(*feed), {0}};
    if (count == 0)
        return 0;
    size_t index = spec->chooser(item, route->candidates, count, spec->arg);
    if (index >= count)
        return fail(error, PARCEL_EINVAL, "the chooser of output \"%s\" chose %zu of %zu queues",
                    route->output->name, index, count);
    for (struct feed **feed = route->feeds; !*chosen; feed++)
        if ((*feed)->queue == route->candidates[index].queue)
            *chosen = *feed;
    return 0;
}

static int explain_no_queue(const struct route *route, parcel_error *error)
{
    const char *why = "is not declared";
    if (route->policy != 0)
        why = "is a group with no members";
    else if (route->feed_count > 0)
        why = route->feeds[0]->end == PARCEL_EAGAIN ? "has been retired"
                                                    : "is the queue of a lost member";
    return fail(error, PARCEL_ENOENT, "route \"%s\" leads to \"%s\", which %s", route->name,
                route->fact.target, why);
}

int plan_choose(struct route *route, const parcel_item *item, struct feed **feed,
                parcel_error *error)
{
    if (route->policy == 0)
        *feed = route->feed_count > 0 && is_in_running(route->feeds[0]) ? route->feeds[0] : NULL;
    else if (route->policy != PARCEL_BY_CHOOSER)
        *feed = choose_by_score(route, item->key);
    else if (ask_chooser(route, item, feed, error) < 0)
        return PARCEL_EINVAL;
    if (unlikely(!*feed)) {
        explain_no_queue(route, error);
        return PARCEL_ENOENT;
    }
    if (unlikely((*feed)->end == PARCEL_EREFUSED))
        return fail(error, PARCEL_EREFUSED, "queue \"%s\" does not let \"%s\" write to it",
                    (*feed)->queue, route->output->flow->member);
    if (unlikely((*feed)->contact->trouble.code == PARCEL_EREFUSED))
        return fail(error, PARCEL_EREFUSED, "member \"%s\" cannot be reached: %s",
                    (*feed)->contact->name, (*feed)->contact->trouble.text);
    return 0;
}
