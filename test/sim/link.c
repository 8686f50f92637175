/* The simulated link. It does all that link.h allows, and fails the run if the core does more.
 *
 * A send or read happens at one moment and completes at a later one. It touches its buffers only
 * when it happens, so a buffer that was handed back early gives wrong bytes. */
#include "sim.h"

#include "base/clock.h"
#include "base/error.h"
#include "packets/packets.h"
#include "support/pieces.h"

#include <stdlib.h>

#define LINKS_PART offsetof(struct link_op, resend)

struct flying {
    struct link_packet packet;
    struct list node;
    uint64_t due;
    _Alignas(16) unsigned char bytes[];
};

struct transfer {
    struct list node;
    struct link_op *op;
    uint64_t peer;
    struct link_piece pieces[LINK_MAX_PIECES];
    size_t piece_count; /* 0 for a read */
    const struct link_rma *segments;
    size_t segment_count;
    uint64_t due;
    bool has_happened;
    int status;
};

struct region {
    struct list node;
    unsigned char *base;
    size_t size;
    unsigned access;
    uint64_t key;
};

struct sim_link {
    struct link link;
    size_t port;
    struct list arriving, transfers; /* by due time */
    struct list lent;                /* packets that the core has */
    size_t lent_count;
    struct list regions;
    unsigned char *reserved;
    size_t reserved_size;
    uint64_t refuses_until, last_read_due;
};

static struct sim_link *sim_of(struct link *link)
{
    return container_of(link, struct sim_link, link);
}

struct link *sim_link_wrapped(struct sim_link *link)
{
    struct link *wrapped = &link->link;
    REQUIRE(packets_wrap(&wrapped), "no memory");
    return wrapped;
}

static struct flying *flying_at(struct list *node)
{
    return container_of(node, struct flying, node);
}

static struct transfer *transfer_at(struct list *node)
{
    return container_of(node, struct transfer, node);
}

/* NULL once its port has closed. */
static struct sim_link *link_at(uint64_t address)
{
    return world.ports[address >> 8].links[address & 0xff];
}

static uint64_t after_delay(uint64_t longest)
{
    return world.now +
           (world.weather.is_lockstep ? 1 : below(longest / (1 + below(8) * below(8)) + 1));
}

static bool is_refusing(struct sim_link *link)
{
    if (chance(world.weather.refusal))
        link->refuses_until = after_delay(200 * MICROSECOND) + 1;
    return world.now < link->refuses_until;
}

static void check_piece(struct sim_link *link, const struct link_piece *piece, unsigned access)
{
    bool is_covered = !link->link.traits.needs_local_mr;
    list_each (const struct region, region, &link->regions, node) {
        const unsigned char *data = piece->data;
        is_covered |= region == piece->descriptor && region->access & access &&
                      data >= region->base && data + piece->size <= region->base + region->size;
    }
    REQUIRE(is_covered, "a buffer of %zu bytes has no registration that allows its use",
            piece->size);
}

/* The core's, or zeroes for a packet that the numbering link has made by itself. */
static struct wire_header header_of(const struct link_packet *packet)
{
    struct wire_header header = {0};
    if (packet->size == LINK_HEADROOM)
        return header;
    REQUIRE(packet->size >= LINK_HEADROOM + sizeof header, "a malformed packet was sent");
    memcpy(&header, packet->data + LINK_HEADROOM, sizeof header);
    REQUIRE(packet->size >=
                LINK_HEADROOM + sizeof header + header.control_count * sizeof(struct wire_control),
            "a malformed packet was sent");
    return header;
}

static void launch(uint64_t to, const struct link_piece *pieces, size_t count)
{
    struct sim_link *target = link_at(to);
    if (!target)
        return;
    struct flying *flying = sim_allocate(sizeof *flying + link_size_of(pieces, count));
    flying->packet.data = flying->bytes;
    for (size_t i = 0; i < count; flying->packet.size += pieces[i++].size)
        memcpy(flying->bytes + flying->packet.size, pieces[i].data, pieces[i].size);
    REQUIRE(flying->packet.size <= target->link.traits.packet_size,
            "a packet of %zu bytes is larger than its receive buffer", flying->packet.size);
    struct wire_header header = header_of(&flying->packet);
    for (size_t i = 1; i <= header.control_count; i++) {
        struct wire_control control;
        memcpy(&control, flying->bytes + flying->packet.size - i * sizeof control, sizeof control);
        world.windows_returned += control.kind == WIRE_CONTROL_RETURN && control.a > 0;
    }
    flying->due = after_delay(world.weather.packet_delay);
    struct list *before = target->arriving.previous;
    while (world.weather.reorders && before != &target->arriving &&
           flying_at(before)->due > flying->due)
        before = before->previous;
    list_insert_before(before->next, &flying->node);
}

static void schedule(struct sim_link *link, struct transfer *transfer, uint64_t due)
{
    struct list *before = link->transfers.previous;
    while (before != &link->transfers && transfer_at(before)->due > due)
        before = before->previous;
    transfer->due = due;
    list_insert_before(before->next, &transfer->node);
}

static int break_down(struct sim_link *link, const char *what)
{
    return fail(&link->link.trouble, PARCEL_EFABRIC, "a simulated %s failed", what);
}

static int sim_reserve(struct link *base, uint64_t to, size_t size, unsigned char **packet)
{
    struct sim_link *link = sim_of(base);
    REQUIRE(size <= base->traits.inject_size, "an inject of %zu bytes is too large", size);
    REQUIRE(!link->reserved, "a reserve had no commit");
    (void)to;
    if (is_refusing(link))
        return PARCEL_EAGAIN;
    *packet = link->reserved = sim_allocate(size);
    link->reserved_size = size;
    return 0;
}

static int sim_commit(struct link *base, uint64_t to, size_t size)
{
    struct sim_link *link = sim_of(base);
    REQUIRE(link->reserved && size == link->reserved_size, "a commit does not match its reserve");
    int status = is_refusing(link) ? PARCEL_EAGAIN : 0;
    if (status == 0 && chance(world.weather.send_failure))
        status = break_down(link, "inject");
    /* Losing a bare header must do no harm, so that happens in any bad weather. */
    bool is_bare = size == sizeof(struct packet_header);
    if (status == 0 && !chance(is_bare ? world.weather.send_failure : world.weather.loss))
        launch(to, &(struct link_piece){link->reserved, size, NULL}, 1);
    free(link->reserved);
    link->reserved = NULL;
    return status;
}

static void perform(struct sim_link *link, struct transfer *transfer);

static int post(struct sim_link *link, struct transfer wanted, uint64_t due)
{
    list_each (struct transfer, transfer, &link->transfers, node)
        REQUIRE(transfer->op != wanted.op, "an operation was posted twice");
    if (is_refusing(link))
        return PARCEL_EAGAIN;
    /* A send that fails may have been delivered, so it cannot be refused. */
    bool is_only_a_copy = wanted.piece_count > 0 && world.weather.sends_by_copying;
    bool may_be_done = wanted.piece_count > 0
                           ? !world.weather.send_failure
                           : !link->link.traits.reads_in_order || list_empty(&link->transfers);
    if (is_only_a_copy || (may_be_done && chance(world.weather.done_at_once))) {
        perform(link, &wanted);
        world.done_at_once++;
        return wanted.status < 0 ? wanted.status : LINK_DONE;
    }
    struct transfer *transfer = sim_allocate(sizeof *transfer);
    *transfer = wanted;
    memset(transfer->op, 0xc7, LINKS_PART);
    schedule(link, transfer, due);
    return 0;
}

static int sim_send(struct link *base, uint64_t to, const struct link_piece *pieces, size_t count,
                    struct link_op *op)
{
    struct transfer transfer = {.op = op, .peer = to, .piece_count = count};
    REQUIRE(count == 1 || base->traits.gather_size != SIZE_MAX, "this link cannot gather");
    for (size_t i = 0; i < count; i++) {
        check_piece(sim_of(base), &pieces[i], LINK_SOURCE);
        transfer.pieces[i] = pieces[i];
    }
    return post(sim_of(base), transfer,
                after_delay(world.weather.reorders ? world.weather.packet_delay : 0));
}

static int sim_read(struct link *base, uint64_t from, const struct link_rma *segments, size_t count,
                    struct link_op *op)
{
    struct sim_link *link = sim_of(base);
    size_t size = link_size_of_segments(segments, count);
    REQUIRE(size <= base->traits.read_size + base->traits.reads_in_order * sizeof(uint64_t) &&
                count > 0 && count <= max_u64(base->traits.read_segments, 1),
            "a read of %zu bytes in %zu segments", size, count);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(segments[i].local.size > 0, "a read has an empty segment");
        check_piece(link, &segments[i].local, LINK_TARGET);
    }
    uint64_t due = after_delay(world.weather.packet_delay);
    link->last_read_due = base->traits.reads_in_order ? max_u64(due, link->last_read_due) : due;
    return post(
        link,
        (struct transfer){.op = op, .peer = from, .segments = segments, .segment_count = count},
        link->last_read_due);
}

/* NULL if there is none, or no link. */
static const struct region *region_with(struct sim_link *link, uint64_t key)
{
    if (!link)
        return NULL;
    list_each (struct region, region, &link->regions, node)
        if (region->key == key)
            return region;
    return NULL;
}

/* The owner may have taken this memory back, which only the validity word can tell the reader. */
__attribute__((no_sanitize_address)) static void
copy_regardless(volatile unsigned char *to, const unsigned char *from, size_t size)
{
    for (size_t i = 0; i < size; i++)
        to[i] = from[i];
}

static bool has_given_up_on(const struct sim_link *source, const struct sim_link *reader)
{
    return !source || peers_check(world.ports[source->port].context.peers, reader->port, NULL) < 0;
}

static void copy_from(bool is_disowned, void *to, const unsigned char *from, size_t size)
{
    if (is_disowned)
        copy_regardless(to, from, size);
    else
        memcpy(to, from, size);
}

static bool sim_peek(struct link *base, uint64_t from, uint64_t address, uint64_t key,
                     uint64_t *word)
{
    const struct region *found = region_with(link_at(from), key);
    if (!found || below(2))
        return false;
    REQUIRE(address + sizeof *word <= found->size, "a peek outside its region");
    copy_from(has_given_up_on(link_at(from), sim_of(base)), word, found->base + address,
              sizeof *word);
    return true;
}

static int perform_read(struct sim_link *link, uint64_t peer, const struct link_rma *read)
{
    const struct link_piece *into = &read->local;
    struct sim_link *source = link_at(peer);
    check_piece(link, into, LINK_TARGET);
    const struct region *found = region_with(source, read->key);
    bool is_disowned = has_given_up_on(source, link);
    bool is_valid = found && found->access & LINK_FOR_PEERS && read->address <= found->size &&
                    into->size <= found->size - read->address;
    REQUIRE(is_valid || is_disowned, "a read of memory that its owner does not expose");
    if (!is_valid) {
        memset(into->data, 0xbb, into->size);
        return below(2) ? break_down(link, "read") : 0; /* shm checks no keys */
    }
    copy_from(is_disowned, into->data, found->base + read->address, into->size);
    return 0;
}

static void perform(struct sim_link *link, struct transfer *transfer)
{
    transfer->has_happened = true;
    if (transfer->piece_count == 0) {
        for (size_t i = 0; i < transfer->segment_count && transfer->status == 0; i++)
            transfer->status = perform_read(link, transfer->peer, &transfer->segments[i]);
        bool must_fail = world.weather.next_reads_fail > 0;
        world.weather.next_reads_fail -= must_fail;
        if (must_fail || chance(world.weather.read_failure)) {
            memset(transfer->segments->local.data, 0xbb, transfer->segments->local.size);
            transfer->status = break_down(link, "read");
        }
        return;
    }
    for (size_t i = 0; i < transfer->piece_count; i++)
        check_piece(link, &transfer->pieces[i], LINK_SOURCE);
    if (!world.weather.sends_by_copying && chance(world.weather.send_failure))
        transfer->status = break_down(link, "send");
    if (transfer->status == 0 || below(2)) /* an error does not mean that it was not delivered */
        launch(transfer->peer, transfer->pieces, transfer->piece_count);
}

static bool has_gathered_send_in_hand(const struct sim_link *link)
{
    for (struct list *node = link->transfers.next; node != &link->transfers; node = node->next)
        if (transfer_at(node)->has_happened && transfer_at(node)->piece_count > 1)
            return true;
    return false;
}

static bool has_packet_due(const struct sim_link *link)
{
    return !list_empty(&link->arriving) && link->lent_count < world.weather.receive_buffers;
}

static int sim_poll(struct link *base, struct link_event *events, int most)
{
    struct sim_link *link = sim_of(base);
    int count = 0;
    while (count < most && has_packet_due(link) &&
           flying_at(link->arriving.next)->due <= world.now) {
        struct flying *flying = flying_at(list_pop(&link->arriving));
        list_append(&link->lent, &flying->node);
        link->lent_count++;
        world.acks_before_completions +=
            header_of(&flying->packet).acks > 0 && has_gathered_send_in_hand(link);
        events[count++] = (struct link_event){.packet = &flying->packet};
    }
    while (count < most && !list_empty(&link->transfers) &&
           transfer_at(link->transfers.next)->due <= world.now) {
        struct transfer *transfer = transfer_at(list_pop(&link->transfers));
        if (!transfer->has_happened) {
            perform(link, transfer);
            schedule(link, transfer, after_delay(world.weather.completion_delay));
            continue;
        }
        const unsigned char *context = (const unsigned char *)transfer->op;
        REQUIRE(context[0] == 0xc7 && memcmp(context, context + 1, LINKS_PART - 1) == 0,
                "an operation changed while the link had it");
        events[count++] = (struct link_event){.op = transfer->op, .status = transfer->status};
        free(transfer);
        if (events[count - 1].status < 0)
            break;
    }
    return count;
}

uint64_t sim_link_due(const struct sim_link *link)
{
    return min_u64(has_packet_due(link) ? flying_at(link->arriving.next)->due : NEVER,
                   list_empty(&link->transfers) ? NEVER : transfer_at(link->transfers.next)->due);
}

static void sim_recycle(struct link *base, struct link_packet *packet)
{
    struct flying *flying = container_of(packet, struct flying, packet);
    sim_of(base)->lent_count--;
    list_remove(&flying->node);
    explicit_bzero(flying->bytes, packet->size);
    free(flying);
}

static int sim_register(struct link *base, void *data, size_t size, unsigned access,
                        struct link_mr *mr, parcel_error *error)
{
    if (allocations.is_fallible && chance(world.weather.mr_failure))
        return fail(error, PARCEL_ENOMEM, "a simulated registration failed");
    struct region *region = sim_allocate(sizeof *region);
    *region =
        (struct region){.base = data, .size = size, .access = access, .key = below(UINT64_MAX)};
    list_append(&sim_of(base)->regions, &region->node);
    *mr = (struct link_mr){region, region, region->key, (uintptr_t)data, 0};
    return 0;
}

static void sim_deregister(struct link *base, struct link_mr *mr)
{
    (void)base;
    list_remove(&((struct region *)mr->handle)->node);
    free(mr->handle);
}

static bool overlap(const void *a, size_t a_size, const void *b, size_t b_size)
{
    return a_size > 0 && b_size > 0 && (uintptr_t)a < (uintptr_t)b + b_size &&
           (uintptr_t)b < (uintptr_t)a + a_size;
}

static bool touches(const struct transfer *transfer, const void *data, size_t size)
{
    bool does = false;
    for (size_t i = 0; i < transfer->piece_count; i++)
        does |= overlap(transfer->pieces[i].data, transfer->pieces[i].size, data, size);
    for (size_t i = 0; i < transfer->segment_count; i++)
        does |=
            overlap(transfer->segments[i].local.data, transfer->segments[i].local.size, data, size);
    return does;
}

void sim_links_must_not_hold(const struct sim_port *port, const void *data, size_t size)
{
    for (size_t lane = 0; lane < count_of(port->links) && port->links[lane]; lane++) {
        list_each (struct transfer, transfer, &port->links[lane]->transfers, node)
            REQUIRE(!touches(transfer, data, size),
                    "a buffer was handed back while the link had it");
        list_each (struct region, region, &port->links[lane]->regions, node)
            REQUIRE(!overlap(region->base, region->size, data, size),
                    "a buffer was handed back while still registered");
    }
}

static int sim_resolve(struct link *base, const struct link_peer *peer, uint64_t *address)
{
    REQUIRE(peer->name_size == base->name_size, "a name of %zu bytes", peer->name_size);
    memcpy(address, peer->name, sizeof *address);
    return 0;
}

static bool sim_arm(struct link *base)
{
    return sim_link_due(sim_of(base)) > world.now;
}

static void sim_close(struct link *base)
{
    struct sim_link *link = sim_of(base);
    uint64_t address;
    memcpy(&address, base->name, sizeof address);
    world.ports[link->port].links[address & 0xff] = NULL;
    REQUIRE(link->lent_count == 0, "the core still has a receive buffer");
    list_each (struct flying, flying, &link->arriving, node)
        free(flying);
    list_each (struct transfer, transfer, &link->transfers, node)
        free(transfer);
    list_each (struct region, region, &link->regions, node)
        free(region);
    free(link);
}

struct sim_link *sim_link_open(size_t port, unsigned lane)
{
    static const struct link_methods methods = {.resolve = sim_resolve,
                                                .reserve = sim_reserve,
                                                .commit = sim_commit,
                                                .send = sim_send,
                                                .read = sim_read,
                                                .peek = sim_peek,

                                                .poll = sim_poll,
                                                .recycle = sim_recycle,
                                                .register_memory = sim_register,
                                                .deregister_memory = sim_deregister,
                                                .arm = sim_arm,
                                                .close = sim_close};
    struct sim_link *link = sim_allocate(sizeof *link);
    uint64_t address = port << 8 | lane;
    link->link = (struct link){.methods = &methods,
                               .traits = world.weather.traits,
                               .descriptor = -1,
                               .name_size = sizeof address};
    memcpy(link->link.name, &address, sizeof address);
    link->port = port;
    list_init(&link->arriving);
    list_init(&link->transfers);
    list_init(&link->lent);
    list_init(&link->regions);
    return link;
}
