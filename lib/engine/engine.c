/* Builds an engine from its options, and takes it down. */
#include "engine/engine.h"

#include "am/am.h"
#include "base/error.h"
#include "base/text.h"
#include "engine/pass.h"
#include "engine/streams.h"
#include "reliable/credit.h"
#include "reliable/reliable.h"
#include "sync/barrier.h"
#include "sync/flush.h"
#include "transfer/transfer.h"

#include <stdlib.h>

static void rank_contacted(void *arg, struct peer *rank, bool is_doubted)
{
    struct host *host = ((struct context *)arg)->host;
    if (host->contacted)
        host->contacted(host, rank, is_doubted);
}

static void peers_changed(void *arg, bool has_ended)
{
    struct context *context = arg;
    lanes_defer(context, DEFERRED_REVIEW_PEERS);
    if (has_ended && context->host->peers_changed)
        context->host->peers_changed(context->host);
}

bool engine_init(struct context *context, struct host *host)
{
    *context = (struct context){.host = host};
    options_init(&context->options);
    context->peers = peers_create(&context->log,
                                  (struct peers_callbacks){rank_contacted, peers_changed, context});
    return context->peers && reliable_open(context, &stream_callbacks) && am_open(context) &&
           collectives_open(context);
}

/* A quarter of the receive budget is reserved in advance, as every channel's first window. */
static int choose_first_window(struct context *context, parcel_error *error)
{
    struct options *options = &context->options;
    uint64_t per_window_byte =
        (uint64_t)4 * CREDIT_MEMORY_FACTOR * context->ranks * options->channels;
    uint64_t least = per_window_byte << WIRE_MIN_WINDOW_LOG2;
    if (options->receive_budget == 0)
        options->receive_budget = max_u64(256 * MIB, least);
    if (options->receive_budget < least)
        return fail(error, PARCEL_EINVAL,
                    "receive_budget is %s, but %zu ranks with %u channels need at least %s: raise "
                    "it, or lower channels",
                    text_of_size(options->receive_budget).text, context->ranks,
                    (unsigned)options->channels, text_of_size(least).text);
    context->address.window_log2 = (uint16_t)min_u64(
        log2_floor(options->receive_budget / per_window_byte), WIRE_MAX_WINDOW_LOG2);
    return 0;
}

static void fill_address(struct context *context, const struct engine_setup *setup)
{
    struct wire_address *record = &context->address;
    record->magic = WIRE_ADDRESS_MAGIC;
    record->version = WIRE_VERSION;
    record->lanes = (uint16_t)context->options.lanes;
    record->channels = (uint16_t)context->options.channels;
    record->max_parcel = context->options.max_parcel;
    record->features = WIRE_FEATURES | (context->options.encrypt ? WIRE_ENCRYPTS : 0);
    record->incarnation = setup->incarnation;
}

static bool open_lane(struct lane *lane, struct context *context)
{
    return lane_open(lane, context) && reliable_open_lane(lane) && transfer_open_lane(lane) &&
           am_open_lane(lane) && flush_open_lane(lane);
}

/* From the top down, since a kept parcel holds its stream until now. */
static void destroy_lane(struct lane *lane)
{
    lane_close_links(lane);
    am_close_lane(lane);
    flush_close_lane(lane);
    transfer_close_lane(lane);
    reliable_close_lane(lane);
    lane_destroy(lane);
}

int engine_open(struct context *context, const struct engine_setup *setup, parcel_error *error)
{
    struct options *options = &context->options;
    context->rank = setup->rank;
    context->ranks = setup->ranks;
    fill_address(context, setup);
    peers_set_job(context->peers, setup->rank, setup->ranks, &context->address);
    int status = choose_first_window(context, error);
    if (status < 0)
        return status;
    reliable_set_budgets(context);
    am_set_budget(context);
    if (options->pool_max == 0)
        options->pool_max = USUAL_POOL_MAX;
    context->pool = pool_create(options->pool_max, setup->shares_pool);
    if (!context->pool)
        return fail(
            error, PARCEL_ENOMEM,
            "cannot reserve %s of address space for the pool: lower pool_max, or raise ulimit -v",
            text_of_size(options->pool_max).text);
    context->lanes = aligned_alloc(CACHE_LINE, options->lanes * sizeof *context->lanes);
    if (!context->lanes)
        return fail_plainly(error, PARCEL_ENOMEM);
    while (context->lane_count < options->lanes) {
        struct lane *lane = &context->lanes[context->lane_count];
        if (!open_lane(lane, context)) {
            destroy_lane(lane);
            return fail_plainly(error, PARCEL_ENOMEM);
        }
        context->lane_count++;
    }
    return 0;
}

static int add_links(struct context *context, enum transport transport, struct link **links,
                     parcel_error *error)
{
    int status = 0;
    if (transport == TRANSPORT_FABRIC || context->address.packet_size == 0)
        context->address.packet_size = (uint32_t)links[0]->traits.packet_size;
    for (unsigned index = 0; index < context->lane_count; index++) {
        struct lane *lane = &context->lanes[index];
        lane_lock(lane);
        int result = lane_add_link(lane, transport, links[index], error);
        lane_unlock(lane);
        status = result < 0 ? result : status;
    }
    return status;
}

int engine_add_fabric(struct context *context, struct link **links, const char *protocol,
                      parcel_error *error)
{
    snprintf(context->address.fabric, sizeof context->address.fabric, "%s", protocol);
    return add_links(context, TRANSPORT_FABRIC, links, error);
}

int engine_add_local(struct context *context, struct link **links, uint64_t host_id,
                     parcel_error *error)
{
    context->address.host_id = host_id;
    return add_links(context, TRANSPORT_LOCAL, links, error);
}

void engine_shut(struct context *context)
{
    if (context->peers)
        peers_close(context->peers);
    /* A last completion may still use any lane, so none is freed until all have run theirs. */
    for (unsigned index = 0; index < context->lane_count; index++)
        pass_run_last(&context->lanes[index]);
}

void engine_destroy(struct context *context)
{
    engine_shut(context);
    for (unsigned index = 0; index < context->lane_count; index++)
        destroy_lane(&context->lanes[index]);
    free(context->lanes);
    if (context->pool)
        pool_drop(context->pool);
    collectives_close(context);
    am_close(context);
    reliable_close(context);
    if (context->peers)
        peers_destroy(context->peers);
    watchers_destroy(&context->watchers);
}

static bool write_names(const struct context *context, enum transport transport,
                        enum wire_field field, struct bytes *record)
{
    struct wire_name names[MAX_LANES];
    for (unsigned index = 0; index < context->lane_count; index++) {
        const struct link *link = endpoint_link(lane_endpoint(&context->lanes[index], transport));
        if (!link)
            return true;
        names[index] = (struct wire_name){link->name, link->name_size};
    }
    return wire_append_names(record, field, names, context->lane_count);
}

bool engine_write_address(const struct context *context, struct bytes *record)
{
    return bytes_append(record, &context->address, sizeof context->address) &&
           write_names(context, TRANSPORT_FABRIC, WIRE_FIELD_FABRIC_NAMES, record) &&
           write_names(context, TRANSPORT_LOCAL, WIRE_FIELD_LOCAL_NAMES, record);
}

void engine_read_counters(struct context *context, struct counters *total)
{
    *total = (struct counters){0};
    uint64_t cached = 0;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        lane_add_counters(lane, total, &cached);
        lane_unlock(lane);
    }
    if (context->pool)
        pool_usage(context->pool, &total->of[POOL_BYTES], &total->of[POOL_USED_BYTES]);
    total->of[POOL_USED_BYTES] -= min_u64(cached, total->of[POOL_USED_BYTES]);
    peers_count(context->peers, total);
}
