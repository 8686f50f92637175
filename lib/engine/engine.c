/* Builds an engine from its options, and takes it down. */
#include "engine/engine.h"

#include "base/error.h"
#include "base/text.h"
#include "engine/credit.h"
#include "engine/lane.h"

#include <stdlib.h>

void engine_init(struct engine *engine, struct engine_host *host)
{
    *engine = (struct engine){.host = host};
    options_init(&engine->options);
    peers_init(&engine->peers);
}

/* A quarter of the receive budget is reserved in advance, as every channel's first window. */
static int choose_first_window(struct engine *engine, parcel_error *error)
{
    struct options *options = &engine->options;
    uint64_t per_window_byte =
        (uint64_t)4 * CREDIT_MEMORY_FACTOR * engine->ranks * options->channels;
    uint64_t least = per_window_byte << WIRE_MIN_WINDOW_LOG2;
    if (options->receive_budget == 0)
        options->receive_budget = max_u64(256 * MIB, least);
    if (options->receive_budget < least)
        return fail(error, PARCEL_EINVAL,
                    "receive_budget is %s, but %zu ranks with %u channels need at least %s: raise "
                    "it, or lower channels",
                    text_of_size(options->receive_budget).text, engine->ranks,
                    (unsigned)options->channels, text_of_size(least).text);
    engine->record.window_log2 = (uint16_t)min_u64(
        log2_floor(options->receive_budget / per_window_byte), WIRE_MAX_WINDOW_LOG2);
    return 0;
}

static void fill_address(struct engine *engine, const struct engine_setup *setup)
{
    struct wire_address *record = &engine->record;
    record->magic = WIRE_ADDRESS_MAGIC;
    record->version = WIRE_VERSION;
    record->lanes = (uint16_t)engine->options.lanes;
    record->channels = (uint16_t)engine->options.channels;
    record->max_parcel = engine->options.max_parcel;
    record->incarnation = setup->incarnation;
}

int engine_open(struct engine *engine, const struct engine_setup *setup, parcel_error *error)
{
    struct options *options = &engine->options;
    engine->rank = setup->rank;
    engine->ranks = setup->ranks;
    fill_address(engine, setup);
    int status = choose_first_window(engine, error);
    if (status < 0)
        return status;
    if (options->pool_max == 0)
        options->pool_max = USUAL_POOL_MAX;
    engine->pool = pool_create(options->pool_max, setup->shares_pool);
    if (!engine->pool)
        return fail(error, PARCEL_ENOMEM,
                    "cannot reserve %s of address space for the pool: lower pool_max",
                    text_of_size(options->pool_max).text);
    engine->lanes = aligned_alloc(CACHE_LINE, options->lanes * sizeof *engine->lanes);
    if (!engine->lanes)
        return fail_plainly(error, PARCEL_ENOMEM);
    while (status == 0 && engine->lane_count < options->lanes)
        status = lane_open(&engine->lanes[engine->lane_count++], engine, error);
    return status;
}

static int add_links(struct engine *engine, int transport, struct link **links, parcel_error *error)
{
    int status = 0;
    if (transport == TRANSPORT_FABRIC || engine->record.packet_size == 0)
        engine->record.packet_size = (uint32_t)links[0]->traits.packet_size;
    for (unsigned index = 0; index < engine->lane_count; index++) {
        struct lane *lane = &engine->lanes[index];
        lane_lock(lane);
        int result = lane_add_link(lane, transport, links[index], error);
        lane_unlock(lane);
        status = result < 0 ? result : status;
    }
    return status;
}

int engine_add_fabric(struct engine *engine, struct link **links, const char *protocol,
                      parcel_error *error)
{
    snprintf(engine->record.fabric, sizeof engine->record.fabric, "%s", protocol);
    return add_links(engine, TRANSPORT_FABRIC, links, error);
}

int engine_add_local(struct engine *engine, struct link **links, uint64_t host_id,
                     parcel_error *error)
{
    engine->record.host_id = host_id;
    return add_links(engine, TRANSPORT_LOCAL, links, error);
}

void engine_shut(struct engine *engine)
{
    peers_end_all(engine, PARCEL_ECLOSED);
    /* A last completion may still use any lane, so none is freed until all have run theirs. */
    for (unsigned index = 0; index < engine->lane_count; index++)
        lane_shut(&engine->lanes[index]);
}

void engine_destroy(struct engine *engine)
{
    engine_shut(engine);
    for (unsigned index = 0; index < engine->lane_count; index++)
        lane_destroy(&engine->lanes[index]);
    free(engine->lanes);
    if (engine->pool)
        pool_drop(engine->pool);
    peers_destroy(&engine->peers);
    actions_destroy(&engine->actions);
    watchers_destroy(&engine->watchers);
}

void engine_abort(struct engine *engine, const char *reason)
{
    if (atomic_exchange(&engine->is_aborting, true))
        return;
    fail(&engine->abort_reason, PARCEL_EABORTED, "%s", reason);
    peers_end_all(engine, PARCEL_EABORTED);
    lanes_defer(engine, DEFERRED_REVIEW_PEERS);
    if (engine->host->peers_changed)
        engine->host->peers_changed(engine->host);
}

int engine_explain_abort(const struct engine *engine, parcel_error *error)
{
    return fail(error, PARCEL_EABORTED, "the port was aborted: %s", engine->abort_reason.text);
}

unsigned char *engine_write_address(const struct engine *engine, size_t *size)
{
    struct wire_name names[2 * MAX_LANES];
    struct wire_name *name = names;
    for (int transport = TRANSPORT_FABRIC; transport <= TRANSPORT_LOCAL; transport++)
        for (unsigned index = 0; index < engine->lane_count; index++) {
            const struct link *link = engine->lanes[index].endpoints[transport].link;
            *name++ =
                link ? (struct wire_name){link->name, link->name_size} : (struct wire_name){0};
        }
    *size = wire_write_address(NULL, &engine->record, names);
    unsigned char *record = malloc(*size);
    if (record)
        wire_write_address(record, &engine->record, names);
    return record;
}

void engine_read_counters(struct engine *engine, struct counters *total)
{
    *total = (struct counters){0};
    uint64_t cached = 0;
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        lane_lock(lane);
        for (int counter = 0; counter < COUNTER_COUNT; counter++)
            total->of[counter] += lane->counters.of[counter];
        total->of[POOL_MISSES] += lane->cache.misses;
        cached += lane->cache.bytes;
        lane_unlock(lane);
    }
    if (engine->pool)
        pool_usage(engine->pool, &total->of[POOL_BYTES], &total->of[POOL_USED_BYTES]);
    total->of[POOL_USED_BYTES] -= min_u64(cached, total->of[POOL_USED_BYTES]);
    peers_count(&engine->peers, total);
}
