/* What one rank of a very large job holds and sends. Its core is real, and its link discards. */
#include "sim.h"

#include "packets/packets.h"

#include <criterion/criterion.h>
#include <inttypes.h>

struct cost {
    uint64_t packets, wire_bytes, lookups, lookup_bytes, memory;
};

static struct sim_port one;
static struct bytes record;
static struct cost cost;

static int resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    (void)link;
    *address = peer->token;
    return 0;
}

static int reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    static _Alignas(16) unsigned char scratch[256];
    (void)link, (void)to, (void)size;
    *packet = scratch;
    return 0;
}

static int commit(struct link *link, uint64_t to, size_t size)
{
    (void)link, (void)to;
    cost.packets++;
    cost.wire_bytes += size;
    return 0;
}

static int poll_nothing(struct link *link, struct link_event *events, int most)
{
    (void)link, (void)events, (void)most;
    return 0;
}

static int register_nothing(struct link *link, void *base, size_t size, unsigned access,
                            struct link_mr *mr, parcel_error *error)
{
    (void)error;
    (void)link, (void)base, (void)size, (void)access, (void)mr;
    return 0;
}

static void deregister_nothing(struct link *link, struct link_mr *mr)
{
    (void)link, (void)mr;
}

static void close_nothing(struct link *link)
{
    (void)link;
}

static uint64_t now(struct host *host)
{
    (void)host;
    return 0;
}

static void wake(struct host *host)
{
    (void)host;
}

static void open_one_rank_of(size_t ranks)
{
    static const struct link_methods methods = {.resolve = resolve,
                                                .reserve = reserve,
                                                .commit = commit,
                                                .poll = poll_nothing,
                                                .register_memory = register_nothing,
                                                .deregister_memory = deregister_nothing,
                                                .close = close_nothing};
    static struct link link;
    struct link *wrapped = &link;
    link = (struct link){
        &methods, {256, 16 * KIB, 16 * KIB, 16 * KIB, .read_ahead = 1}, -1, .name_size = 16};
    one = (struct sim_port){.host = {.now = now, .wake = wake}};
    cr_assert(packets_wrap(&wrapped) && context_init(&one.context, &one.host) &&
              context_open(&one.context, &(struct context_setup){0, ranks, 1, false}, NULL) == 0 &&
              context_add_fabric(&one.context, &wrapped, "discarding", NULL) == 0 &&
              lanes_write_address(&one.context, &record) &&
              peers_introduce(one.context.peers, 0, record.data, record.size, NULL) == 0);
    for (parcel_peer rank = 1; rank < ranks; rank++)
        cr_assert_eq(peers_presume(one.context.peers, rank, rank), 0);
}

/* Each peer gets one parcel of 8 bytes, which is sent before its address is known. */
static struct cost cost_of(size_t ranks, size_t peers)
{
    uint64_t reserved = 0;
    uint64_t used = 0;
    int64_t before = allocations.bytes;
    cost = (struct cost){0};
    open_one_rank_of(ranks);
    for (parcel_peer rank = 1; rank <= peers; rank++) {
        cr_assert_eq(sim_send_body(&one.context, rank, &rank, sizeof rank), 0);
        cr_assert_eq(cost.packets, rank - 1);
        cr_assert_eq(peers_introduce(one.context.peers, rank, record.data, record.size, NULL), 0);
        port_pass_all(&one);
        cost.lookups++;
        cost.lookup_bytes += record.size;
    }
    pool_usage(one.context.pool, &reserved, &used);
    cost.memory = (uint64_t)(allocations.bytes - before) + used;
    bytes_clear(&record);
    world_close_port(&one);
    printf("%5zu ranks, %5zu peers: %" PRIu64 " packets of %" PRIu64 " B in all, %" PRIu64
           " lookups of %" PRIu64 " B in all, %" PRIu64 " KiB of memory\n",
           ranks, peers, cost.packets, cost.wire_bytes, cost.lookups, cost.lookup_bytes,
           cost.memory / KIB);
    return cost;
}

Test(scale, a_large_job_costs_a_rank_only_what_its_pattern_needs)
{
    enum { HALO = 6, BYTES_PER_RANK = 256, BYTES_PER_PEER = 2048 };
    for (size_t ranks = 64; ranks <= 16384; ranks *= 16) {
        struct cost halo = cost_of(ranks, HALO);
        struct cost all = cost_of(ranks, ranks - 1);
        cr_assert(halo.packets == HALO && all.packets == ranks - 1);
        cr_assert_leq(halo.memory, 128 * KIB + ranks * BYTES_PER_RANK);
        cr_assert_leq(all.memory, halo.memory + ranks * BYTES_PER_PEER);
    }
}
