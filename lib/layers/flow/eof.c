/* Works out from the table whether a queue's input has ended. ending.c writes what it reads.
 *
 * This is Dijkstra and Scholten's termination detection. A stage finishes an item only once what it
 * made of it has been finished, so a source with no pending item has none anywhere downstream. So a
 * stage that has gone matters only for what is upstream of it, unless it had items of its own. */
#include "base/error.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"
#include "layers/flow/upstream.h"

#include <string.h>

/* Members start in any order, so a queue is slow to conclude from what it does not find. */
#define TIME_TO_WIRE SECOND

struct search {
    struct walk walk;
    parcel_queue *queue;
    struct feed feed;  /* that is being checked */
    parcel_error end;  /* EAGAIN while more may come, 0 so far, or how the input has failed */
    parcel_error loss; /* of a stage: the result, if no producer at all has ended */
    uint64_t awaited;
    bool is_spare, has_loop;
    bool has_end;        /* of a source, or of a stage whose own input had ended */
    bool has_live_stage; /* which may yet turn out to be a source */
    bool has_orphan;     /* an output whose producers have all gone without ending it */
};

/* Where to put a result: a wait outweighs a failure, and the first failure the later ones. */
static parcel_error *place_for_failure(struct search *search)
{
    return search->end.code == 0 ? &search->end : NULL;
}

/* Goes on to the outputs that feed a producer, unless it collects the results of its own items,
 * since those wait for this end. False if it has a queue that no route has ever led to. */
static bool look_behind(struct search *search, const char *id, bool needs_some)
{
    struct walk *walk = &search->walk;
    walk->queues = walk->feeds = 0;
    if (!member_has(walk->table, id, FACT_OWNS) ||
        !is_in_loop(walk->table, id, search->feed.output, true))
        walk_add_producer(walk, id, search->feed.output, needs_some);
    return walk->queues == 0 || walk->feeds > 0;
}

/* Whether a member has seen the last change of the wiring, and has nothing pending from before. */
static bool has_drained(parcel_flow *flow, const char *id)
{
    if (table_number(&flow->table, "revision") == flow->rewired_at)
        flow_raise(flow, "revision", flow->rewired_at, flow_brief_timeout(flow), NULL);
    return parse_number(strchr(table_get(&flow->table, "seen/%s", id), ' ')) > flow->rewired_at;
}

/* The next stage is left to end its own output, since it may still have a last word to send. */
static void check_live(struct search *search, const char *id, const struct producer_record *record)
{
    const struct table *table = search->walk.table;
    const struct feed *feed = &search->feed;
    if (feed->kind == FEED_FORMER && !search->has_loop && has_drained(search->queue->flow, id))
        return;
    if (feed->kind != FEED_FORMER && record->count == 0 && only_relays(table, id, feed->output) &&
        (feed->kind == FEED_INDIRECT || is_in_loop(table, id, feed->output, false))) {
        search->has_loop |= feed->kind == FEED_DIRECT;
        search->has_live_stage = true;
        if (look_behind(search, id, true) || search->is_spare)
            return;
    }
    fail(&search->end, PARCEL_EAGAIN, "member \"%s\" has not ended output \"%s\"", record->member,
         feed->output);
}

static void check_gone(struct search *search, const char *id, const struct producer_record *record)
{
    const struct table *table = search->walk.table;
    const struct feed *feed = &search->feed;
    const char *closed = table_get(table, "facts/%s/%d", id, FACT_CLOSED);
    bool is_whole = closed && !closed[0];
    bool is_harmless = (is_whole ? is_stage : only_relays)(table, id, feed->output);
    if (is_whole && feed->kind == FEED_FORMER)
        return;
    fail(&search->loss, PARCEL_EPEER, "member \"%s\" %s before it ended output \"%s\"%s%s",
         record->member, closed ? "closed" : "was lost", feed->output,
         closed && closed[0] ? ": " : "", closed ? closed : "");
    if (is_harmless)
        look_behind(search, id, true);
    else
        fail(place_for_failure(search), PARCEL_EPEER, "%s", search->loss.text);
}

static void check_ended(struct search *search, const char *id, const struct producer_record *record)
{
    if (record->failure[0])
        fail(place_for_failure(search), PARCEL_EREMOTE,
             "output \"%s\" ended with a failure: %.300s (from \"%s\")", search->feed.output,
             record->failure, record->member);
    else if (record->has_left && !look_behind(search, id, false))
        fail(&search->loss, PARCEL_EPEER, "member \"%s\" ended output \"%s\", and had no input",
             record->member, search->feed.output);
    else
        search->has_end |= !record->has_left || search->walk.queues == 0;
}

static void check_feed(struct search *search)
{
    const struct table *table = search->walk.table;
    const char *output = search->feed.output;
    const parcel_queue *queue = search->queue;
    size_t expected = 1;
    size_t counted = 0;
    size_t come = 0;
    size_t gone = 0;
    size_t missed = 0; /* of those gone, the ones that count */
    table_each (at, table, "outputs/%s/", output) {
        struct producer_record record = parse_producer(at.name, at.value);
        bool is_gone = record.is_open && !member_is_live(table, at.name);
        (is_gone          ? check_gone
         : record.is_open ? check_live
                          : check_ended)(search, at.name, &record);
        if (search->end.code == PARCEL_EAGAIN)
            return;
        expected = max_u64(expected, record.count);
        counted += record.count > 0 && !is_gone;
        gone += is_gone;
        missed += is_gone && (record.count > 0 || !is_stage(table, at.name, output));
        come++;
    }
    if (search->feed.kind == FEED_FORMER)
        return;
    search->has_orphan |= gone == come;
    if (come == 0 && runs_has_missed(queue, output))
        fail(place_for_failure(search), PARCEL_ESTATE,
             "output \"%s\" had ended, and its run was over, before queue \"%s\" came", output,
             queue->name);
    else if (come == 0)
        fail(&search->end, PARCEL_EAGAIN, "no member has opened output \"%s\"", output);
    else if (expected > 1 && counted + missed < expected)
        fail(&search->end, PARCEL_EAGAIN,
             "only %zu of the %zu producers of output \"%s\" have come", counted + missed, expected,
             output);
    else if (missed > 0 && counted < expected)
        fail(place_for_failure(search), PARCEL_EPEER, "%s", search->loss.text);
    else if (search->feed.kind == FEED_DIRECT && list_empty(&queue->flow->outputs) &&
             !queue->feeds[0] && runs_has_heard(queue, output))
        fail(
            place_for_failure(search), PARCEL_ESTATE,
            "queue \"%s\" has had the end of output \"%s\" before, in a run that still has members",
            queue->name, output);
}

/* A stage that no route leads to would hold up its consumers. It ends with their other sources. */
static void add_spare(struct search *search)
{
    const parcel_queue *queue = search->queue;
    const parcel_flow *flow = queue->flow;
    search->walk.since = 0; /* their run is this one, however late it has come */
    if (queue->feeds[0])
        walk_add(&search->walk, queue->feeds, FEED_INDIRECT);
    else if (flow->expected_ends == 1 && !(flow->facts & FACT_SOURCE))
        list_each (const parcel_output, output, &flow->outputs, in_flow)
            if (output->state == OUTPUT_OPEN)
                walk_add(&search->walk, output->name, FEED_INDIRECT);
}

/* The members of a loop may all be sources, of which some have yet to send. */
static bool has_end_outside_loop(const struct walk *walk)
{
    char output[NAME_SIZE];
    table_each (feed, &walk->met, "outputs/")
        if (sscanf(feed.name, "%63[^/]", output) == 1)
            table_each (at, walk->table, "outputs/%s/", output)
                if (at.value[0] == 'e' && !is_in_loop(walk->table, at.name, output, true))
                    return true;
    return false;
}

static void check_feeds(struct search *search)
{
    parcel_queue *queue = search->queue;
    walk_add_queue(&search->walk, queue->flow->id, queue->name);
    search->is_spare = search->walk.feeds == 0;
    search->awaited = search->is_spare ? AWAITS_ROUTE : AWAITS_ANYTHING;
    if (search->is_spare)
        add_spare(search);
    while (search->end.code != PARCEL_EAGAIN && walk_next(&search->walk, &search->feed))
        if (search->feed.kind != FEED_FORMER ||
            !table_get(&search->walk.met, "outputs/%s/%c", search->feed.output, FEED_DIRECT))
            check_feed(search);
    if (search->end.code == PARCEL_EAGAIN && search->feed.kind == FEED_DIRECT)
        search->awaited = name_key(search->feed.output);
    bool is_undecided =
        search->end.code == 0 &&
        (!search->has_end || (search->has_loop && !has_end_outside_loop(&search->walk)));
    uint64_t now = queue->flow->table_time;
    queue->undecided_since = is_undecided && (search->has_orphan || !search->has_live_stage)
                                 ? min_u64(queue->undecided_since, clock_now())
                                 : NEVER;
    if (search->is_spare && (is_undecided || search->end.code == PARCEL_EAGAIN ||
                             now < queue->expected_at + TIME_TO_WIRE))
        fail(&search->end, PARCEL_EAGAIN, "no route leads to it");
    else if (is_undecided && time_until(now, queue->undecided_since) < TIME_TO_WIRE)
        fail(&search->end, PARCEL_EAGAIN, "no source has ended");
    else if (is_undecided)
        search->end = search->loss;
}

/* With no store, the streams tell when no more is coming, unless they are those of a loop. */
static bool may_get_more(const parcel_queue *queue)
{
    const parcel_flow *flow = queue->flow;
    if (flow->expected_ends == 1)
        list_each (const parcel_output, output, &flow->outputs, in_flow)
            if (is_in_loop(&flow->table, flow->id, output->name, false))
                return false;
    return queue->receiver_count > 0;
}

uint64_t eof_check(parcel_queue *queue)
{
    parcel_flow *flow = queue->flow;
    struct search search = {.walk = {&flow->table, .since = queue->serial}, .queue = queue};
    fail(&search.loss, PARCEL_EAGAIN, "no source has ended");
    check_feeds(&search);
    if (search.end.code == PARCEL_EAGAIN && flow->store_error.code != 0 && !may_get_more(queue))
        fail(&search.end, PARCEL_ESTORE, "%.300s, so queue \"%s\" cannot tell that all has come",
             flow->store_error.text, queue->name);
    queue->end = search.end;
    if (!walk_end(&search.walk))
        fail_plainly(&queue->end, PARCEL_ENOMEM);
    return search.awaited;
}
