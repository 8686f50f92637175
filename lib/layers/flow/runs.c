/* Keeps one run apart from the next. An output's records outlast their producers for as long as a
 * live member can reach them, or nobody has had their end. The next member to open an output or a
 * queue deletes the rest, so its run begins afresh. */
#include "base/error.h"
#include "base/text.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"
#include "layers/flow/upstream.h"

#include <string.h>

bool runs_has_heard(const parcel_queue *queue, const char *output)
{
    const struct table *table = &queue->flow->table;
    const char *heard = table_get(table, "heard/%s/%s", output, queue->name);
    return heard && covers_all_producers(table, output, parse_number(heard));
}

bool runs_has_missed(const parcel_queue *queue, const char *output)
{
    const parcel_flow *flow = queue->flow;
    return table_number(&flow->table, "tick") >= queue->first_tick + TICKS_PER_TIMEOUT &&
           table_has_prefix(&flow->table, "past/%s/", output) &&
           !table_get(&flow->table, "past/%s/%s", output, queue->name);
}

/* A key's second and third parts. */
struct key_parts {
    char first[ID_SIZE], second[ID_SIZE];
};

static struct key_parts parts_of(const char *key)
{
    struct key_parts parts = {"", ""};
    sscanf(key, "%*[^/]/%87[^/]/%87[^/]", parts.first, parts.second);
    return parts;
}

/* A stage that has ended with its input has seen to what is upstream of it. */
static void walk_to_the_sources(struct walk *walk, bool passes_all)
{
    for (struct feed feed; walk_next(walk, &feed);)
        table_each (at, walk->table, "outputs/%s/", feed.output)
            if (passes_all ||
                (at.value[0] != 'e' && !member_has(walk->table, at.name, FACT_SOURCE)))
                walk_add_producer(walk, at.name, feed.output, true);
}

/* A failure can end a queue's input before such a source ends, and its run is then not over. */
static bool has_running_source(const struct table *table, const char *output)
{
    table_each (at, table, "outputs/%s/", output)
        if (parse_producer(at.name, at.value).is_open && member_is_live(table, at.name) &&
            member_has(table, at.name, FACT_SOURCE))
            return true;
    return false;
}

/* What a stage that has missed its run passes on must not reach the next run. */
void runs_note_heard(const parcel_queue *queue)
{
    parcel_flow *flow = queue->flow;
    struct walk walk = {.table = &flow->table};
    walk_add_queue(&walk, flow->id, queue->name);
    walk_to_the_sources(&walk, false);
    if (queue->end.code == PARCEL_ESTATE && queue->feeds[0])
        walk_add(&walk, queue->feeds, FEED_INDIRECT);
    else if (queue->end.code == PARCEL_ESTATE)
        list_each (const parcel_output, output, &flow->outputs, in_flow)
            walk_add(&walk, output->name, FEED_INDIRECT);
    table_each (at, &walk.met, "outputs/") {
        struct key_parts feed = parts_of(at.key);
        flow_record(
            flow,
            has_running_source(&flow->table, feed.first) ? "0" : table_get(&flow->table, "serial"),
            "heard/%s/%s", feed.first, queue->name);
    }
    walk_end(&walk);
}

static bool have_all_ended_well(const struct table *table, const char *output)
{
    table_each (at, table, "outputs/%s/", output)
        if (parse_producer(at.name, at.value).is_open ||
            parse_producer(at.name, at.value).failure[0])
            return false;
    return true;
}

/* An end that nobody has had waits for a late consumer. So does a failure, unless the whole run has
 * failed: nobody is left, and either there were consumers or the output is being opened again. */
static void mark_what_lives(struct walk *walk, const char *opening)
{
    const struct table *table = walk->table;
    bool has_members = false;
    table_each (at, table, "inputs/") {
        struct key_parts input = parts_of(at.key);
        has_members |= member_is_live(table, input.first);
        if (at.value[0] && member_is_live(table, input.first))
            walk_add_queue(walk, input.first, input.second);
    }
    table_each (at, table, "outputs/")
        has_members |= member_is_live(table, parts_of(at.key).second);
    bool had_consumers = table_has_prefix(table, "inputs/");
    table_each (at, table, "outputs/") {
        struct key_parts record = parts_of(at.key);
        if (member_is_live(table, record.second) ||
            (!table_has_prefix(table, "heard/%s/", record.first) &&
             (has_members || (!had_consumers && strcmp(record.first, opening) != 0) ||
              have_all_ended_well(table, record.first))))
            walk_add(walk, record.first, FEED_INDIRECT);
    }
    walk_to_the_sources(walk, true);
}

static bool is_litter(const struct walk *walk, const char *kind, const char *key)
{
    struct key_parts parts = parts_of(key);
    if (strcmp(kind, "former") == 0)
        return !table_get(&walk->met, "%s", key) &&
               !(table_get(walk->table, "names/%s", parts.first) &&
                 table_has_prefix(&walk->met, "outputs/%s/", parts.second));
    if (strcmp(kind, "past") == 0)
        return table_has_prefix(walk->table, "outputs/%s/", parts.first) &&
               !table_has_prefix(&walk->met, "outputs/%s/", parts.first);
    if (strcmp(kind, "outputs") == 0 || strcmp(kind, "heard") == 0)
        return !table_has_prefix(&walk->met, "outputs/%s/", parts.first);
    return !table_get(walk->table, "seen/%s", parts.first) &&
           !table_get(&walk->met, "members/%s", parts.first);
}

/* The outputs go first, so that another member that sweeps meanwhile finds the same litter. */
int runs_sweep(parcel_flow *flow, const char *output, uint64_t deadline, parcel_error *error)
{
    static const char *const kinds[] = {"past",  "outputs", "heard", "former",
                                        "feeds", "inputs",  "facts"};
    struct walk walk = {.table = &flow->table};
    struct table litter = {0};
    int status = 0;
    flow_lock(flow);
    if (flow->litter > flow->table.count / 8) {
        flow->litter = 0;
        mark_what_lives(&walk, output);
        for (size_t i = 0; i < count_of(kinds); i++)
            table_each (at, &flow->table, "%s/", kinds[i])
                if (is_litter(&walk, kinds[i], at.key))
                    table_put(&litter, "", "%zu%s", i, at.key);
    }
    flow_unlock(flow);
    if (!walk_end(&walk) || litter.is_short_of_memory)
        status = fail_plainly(error, PARCEL_ENOMEM);
    table_each (at, &litter, "%s", "") {
        const char *heard = text_after(at.key + 1, "heard/");
        if (status == 0 && heard)
            status = flow_write(flow, flow_key(flow, "past/%s", heard), "", deadline, error);
        if (status == 0)
            status = flow_write(flow, flow_key(flow, "%s", at.key + 1), NULL, deadline, error);
    }
    table_destroy(&litter);
    flow_lock(flow);
    flow->litter += status < 0 ? flow->table.count : 0;
    flow_unlock(flow);
    return status;
}
