/* The life of a context. */
#include "port/context.h"

#include "base/error.h"
#include "base/text.h"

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
    lanes_defer(context, WORK_REVIEW_PEERS);
    if (has_ended && context->host->peers_changed)
        context->host->peers_changed(context->host);
}

bool context_init(struct context *context, struct host *host)
{
    *context = (struct context){.host = host};
    options_init(&context->options);
    context->peers = peers_create(&context->log,
                                  (struct peers_callbacks){rank_contacted, peers_changed, context});
    return context->peers && collectives_open(context);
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

static void fill_address(struct context *context, const struct context_setup *setup)
{
    struct wire_address *record = &context->address;
    record->magic = WIRE_ADDRESS_MAGIC;
    record->version = WIRE_VERSION;
    record->lanes = (uint16_t)context->options.lanes;
    record->channels = (uint16_t)context->options.channels;
    record->max_parcel = context->options.max_parcel;
    record->features = WIRE_FEATURES | (context->options.encrypt == OPTION_ON ? WIRE_ENCRYPTS : 0);
    record->incarnation = setup->incarnation;
}

static void set_budgets(struct context *context)
{
    const struct options *options = &context->options;
    for (enum account account = 0; account < ACCOUNTS; account++)
        budget_pool_init(&context->send_budgets[account], options->send_budget / 2, options->lanes,
                         &context->send_lease);
    budget_pool_init(&context->receive_budget, options->receive_budget / 2, options->lanes,
                     &context->receive_lease);
    context->window_growth = options->receive_budget / 4;
}

int context_open(struct context *context, const struct context_setup *setup, parcel_error *error)
{
    struct options *options = &context->options;
    context->rank = setup->rank;
    context->ranks = setup->ranks;
    fill_address(context, setup);
    peers_set_job(context->peers, setup->rank, setup->ranks, &context->address);
    int status = choose_first_window(context, error);
    if (status < 0)
        return status;
    set_budgets(context);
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
        if (!lane_open(lane, context)) {
            lane_destroy(lane);
            return fail_plainly(error, PARCEL_ENOMEM);
        }
        context->lane_count++;
    }
    return 0;
}

int context_add_links(struct context *context, enum transport transport, struct link **links,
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

int context_add_fabric(struct context *context, struct link **links, const char *protocol,
                       parcel_error *error)
{
    snprintf(context->address.fabric, sizeof context->address.fabric, "%s", protocol);
    return context_add_links(context, TRANSPORT_FABRIC, links, error);
}

int context_add_local(struct context *context, struct link **links, uint64_t host_id,
                      parcel_error *error)
{
    context->address.host_id = host_id;
    return context_add_links(context, TRANSPORT_LOCAL, links, error);
}

void context_shut(struct context *context)
{
    if (context->peers)
        peers_close(context->peers);
    /* A last completion may still use any lane, so none is freed until all have run theirs. */
    for (unsigned index = 0; index < context->lane_count; index++)
        pass_run_last(&context->lanes[index]);
}

void context_destroy(struct context *context)
{
    context_shut(context);
    for (unsigned index = 0; index < context->lane_count; index++)
        lane_destroy(&context->lanes[index]);
    free(context->lanes);
    if (context->pool)
        pool_drop(context->pool);
    free(context->collectives);
    actions_destroy(&context->actions);
    if (context->peers)
        peers_destroy(context->peers);
    watchers_destroy(&context->watchers);
}

static void add_counters(const struct lane *lane, struct counters *total)
{
    uint64_t peak =
        max_u64(total->of[READS_IN_FLIGHT_PEAK], lane->counters.of[READS_IN_FLIGHT_PEAK]);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        total->of[counter] += lane->counters.of[counter];
    total->of[READS_IN_FLIGHT_PEAK] = peak;
    total->of[POOL_MISSES] += lane->cache.misses;
}

void context_read_counters(struct context *context, struct counters *total)
{
    *total = (struct counters){0};
    uint64_t cached = 0;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        add_counters(lane, total);
        cached += lane->cache.bytes;
        lane_unlock(lane);
    }
    if (context->pool)
        pool_usage(context->pool, &total->of[POOL_BYTES], &total->of[POOL_USED_BYTES]);
    total->of[POOL_USED_BYTES] -= min_u64(cached, total->of[POOL_USED_BYTES]);
    peers_count(context->peers, total);
}
