/* Finds the outputs that feed a queue, directly or through stages. */
#include "layers/flow/upstream.h"

#include "base/hash.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool is_stage(const struct table *table, const char *id, const char *output)
{
    return !member_has(table, id, FACT_SOURCE) &&
           (member_has(table, id, FACT_QUEUE) ||
            table_has_prefix(table, "feeds/%s/%s/", id, output));
}

bool only_relays(const struct table *table, const char *id, const char *output)
{
    return is_stage(table, id, output) && !member_has(table, id, FACT_OWNS) &&
           (member_has(table, id, FACT_FORWARDS) || !member_has(table, id, FACT_CONSUMES));
}

/* The order is scrambled, so that outputs which end in the order of their names are not each in
 * turn the first one that a queue waits for. */
void walk_add(struct walk *walk, const char *output, enum feed_kind kind)
{
    walk->feeds++;
    if (table_get(&walk->met, "outputs/%s/%c", output, kind))
        return;
    table_put(&walk->met, "", "outputs/%s/%c", output, kind);
    table_put(&walk->due, output, "%c%" PRIx64 "%s", kind,
              hash_bytes(output, strlen(output)) * UINT64_C(0x9e3779b97f4a7c15), output);
}

/* The joins of a member that has gone have gone with it, so all of another's count as current. */
static bool is_current(const struct table *table, const char *queue, const char *target,
                       enum feed_kind kind)
{
    return kind != FEED_DIRECT || strcmp(queue, target) == 0 ||
           table_get(table, "joins/%s/%s", target, queue);
}

bool covers_all_producers(const struct table *table, const char *output, uint64_t serial)
{
    table_each (at, table, "outputs/%s/", output)
        if (parse_producer(at.name, at.value).serial > serial)
            return false;
    return true;
}

static bool is_of_earlier_run(const struct walk *walk, const char *output)
{
    table_each (heard, walk->table, "heard/%s/", output)
        if (parse_number(heard.value) < walk->since &&
            covers_all_producers(walk->table, output, parse_number(heard.value)))
            return true;
    return false;
}

static void add_feeds(struct walk *walk, const char *id, const char *queue, enum feed_kind kind)
{
    const struct table *table = walk->table;
    enum feed_kind former = FEED_INDIRECT;
    table_put(&walk->met, "", "members/%s", id);
    table_each (input, table, "inputs/%s/%s/", id, queue)
        if (is_current(table, queue, input.name, kind) &&
            table_has_prefix(table, "to/%s/", input.name))
            former = FEED_FORMER;
    table_each (input, table, "inputs/%s/%s/", id, queue) {
        table_each (route, table, "to/%s/", input.name)
            walk_add(walk, route.value, is_current(table, queue, input.name, kind) ? kind : former);
        table_each (output, table, "former/%s/", input.name) {
            table_put(&walk->met, "", "%s", output.key);
            if (!is_of_earlier_run(walk, output.name))
                walk_add(walk, output.name, former);
        }
    }
}

void walk_add_queue(struct walk *walk, const char *id, const char *queue)
{
    add_feeds(walk, id, queue, FEED_DIRECT);
}

/* `scope` is an id, or an id and a queue. A member may have thousands of outputs and queues, so
 * each scope is read once, and only its counts are added again. */
static void add_queues(struct walk *walk, const char *scope, bool needs_some)
{
    char id[ID_SIZE];
    char queue[NAME_SIZE];
    char last[NAME_SIZE] = "";
    const char *known = table_get(&walk->met, "queues/%s/%d", scope, needs_some);
    size_t feeds = walk->feeds;
    for (int pass = 0; !known && pass <= needs_some && !last[0]; pass++)
        table_each (input, walk->table, "inputs/%s/", scope)
            if ((input.value[0] || pass == 1) &&
                sscanf(input.key, "inputs/%87[^/]/%63[^/]", id, queue) == 2 &&
                strcmp(queue, last) != 0)
                add_feeds(walk, id, memcpy(last, queue, sizeof last), FEED_INDIRECT);
    const char *found = known ? known : walk->feeds > feeds ? "feeds" : last[0] ? "queues" : "";
    walk->queues += found[0] != '\0';
    walk->feeds += found[0] == 'f';
    table_put(&walk->met, found, "queues/%s/%d", scope, needs_some);
}

void walk_add_producer(struct walk *walk, const char *id, const char *output, bool needs_some)
{
    table_put(&walk->met, "", "members/%s", id);
    if (!table_has_prefix(walk->table, "feeds/%s/%s/", id, output))
        add_queues(walk, id, needs_some);
    table_each (feed, walk->table, "feeds/%s/%s/", id, output)
        add_queues(walk, feed.name, needs_some);
}

/* So it is certain which of its queues feed the output. */
static bool is_plain_relay(const struct table *table, const char *id, const char *output)
{
    struct cursor first = cursor_open(table, "inputs/%s/", id);
    bool has_one_queue = cursor_advance(&first);
    if (has_one_queue) {
        stpcpy(strrchr(first.key, '/'), "/\xff"); /* which skips the queue's other inputs */
        has_one_queue = !cursor_advance(&first);
    }
    return member_is_live(table, id) && only_relays(table, id, output) &&
           (has_one_queue || table_has_prefix(table, "feeds/%s/%s/", id, output));
}

bool is_in_loop(const struct table *table, const char *id, const char *output, bool of_any)
{
    struct walk walk = {.table = table};
    bool is_back = false;
    if (of_any || is_plain_relay(table, id, output))
        walk_add_producer(&walk, id, output, true);
    for (struct feed feed; !is_back && walk_next(&walk, &feed);) {
        is_back = feed.kind != FEED_FORMER && strcmp(feed.output, output) == 0;
        table_each (at, table, "outputs/%s/", feed.output)
            if (!is_back && feed.kind != FEED_FORMER &&
                (of_any || (parse_producer(at.name, at.value).is_open &&
                            is_plain_relay(table, at.name, feed.output))))
                walk_add_producer(&walk, at.name, feed.output, true);
    }
    walk_end(&walk);
    return is_back;
}

bool walk_next(struct walk *walk, struct feed *feed)
{
    struct cursor first = {.table = &walk->due};
    if (!cursor_advance(&first))
        return false;
    feed->kind = first.key[0];
    snprintf(feed->output, sizeof feed->output, "%s", first.value);
    table_put(&walk->due, NULL, "%s", first.key);
    return true;
}

bool walk_end(struct walk *walk)
{
    bool is_whole = !walk->due.is_short_of_memory && !walk->met.is_short_of_memory;
    table_destroy(&walk->due);
    table_destroy(&walk->met);
    return is_whole;
}
