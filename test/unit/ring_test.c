/* The local link's rings, with both ends in one process. */
#include "local/state.h"
#include "pattern.h"

#include <criterion/criterion.h>
#include <unistd.h>

enum { LINKS = 8, STRANGER = LINKS - 1, MOST_POLLS = 100000 };

static struct link *links[LINKS];
static uint64_t addresses[LINKS]; /* from the first link to each of the others */
static unsigned char bytes[LOCAL_MAX_PACKET];

static struct link_connection connections[LINKS][LINKS];
static int greetings;

static int greet(struct link *link, uint32_t slot, unsigned lane, uint64_t token)
{
    (void)slot, (void)lane, (void)token;
    greetings++;
    return link == links[STRANGER] ? PARCEL_EINVAL : 0;
}

static uint64_t resolve(int from, int to)
{
    uint64_t *address = &connections[from][to].address;
    struct link_peer peer = {.name = links[to]->name,
                             .name_size = links[to]->name_size,
                             .connection = &connections[from][to]};
    cr_assert_eq(local_resolve(links[from], &peer, address), 0);
    return *address;
}

static void open_links(void)
{
    cr_assert_eq(local_open(&(struct local_request){.pool_file = -1}, links, LINKS, NULL), 0);
    for (int to = 1; to < LINKS; to++) {
        links[to]->greet = greet;
        addresses[to] = resolve(0, to);
        if (to != STRANGER)
            resolve(to, 0);
    }
}

static void close_links(void)
{
    for (int index = 0; index < LINKS; index++)
        if (links[index])
            links[index]->methods->close(links[index]);
}

TestSuite(ring, .init = open_links, .fini = close_links);

static int put(int to, size_t size, uint64_t seed)
{
    unsigned char *packet = NULL;
    if (local_reserve(links[0], addresses[to], size, &packet) < 0)
        return PARCEL_EAGAIN;
    pattern_fill(seed % 2 ? bytes : packet, size, seed);
    if (seed % 2)
        local_fill(links[0], packet, bytes, size);
    return local_commit(links[0], addresses[to], size);
}

static struct link_packet *take_packet(int at, size_t size, uint64_t seed)
{
    struct link_event event = {0};
    for (int polls = 0; !event.packet; polls++) {
        cr_assert_lt(polls, MOST_POLLS);
        local_poll(links[at], &event, 1);
    }
    cr_assert_eq(event.packet->size, size);
    cr_assert(pattern_holds(event.packet->data, size, seed));
    return event.packet;
}

static void expect_packet(int at, size_t size, uint64_t seed)
{
    local_recycle(links[at], take_packet(at, size, seed));
}

static size_t size_of(uint64_t number)
{
    return 1 + pattern_mix(1, number) % (number % 3 == 0 ? LOCAL_MAX_PACKET : 2 * CELL_BYTES);
}

Test(ring, full_rings_keep_every_packet_and_only_four_widen)
{
    int wide = 0;
    for (int to = 1; to < STRANGER; to++) {
        for (uint64_t sent = 0, taken = 0; taken < 1500; taken++) {
            while (put(to, size_of(sent), sent) == 0)
                sent++;
            expect_packet(to, size_of(taken), taken);
        }
        wide += outbound_at(addresses[to])->ring_size == SEGMENT_BYTES;
    }
    cr_assert_eq(wide, 4);
}

Test(ring, impossible_parts_come_out_as_empty_packets)
{
    static const struct {
        uint64_t packet_size;
        uint32_t place;
    } lies[] = {{LOCAL_MAX_PACKET + 1, 0},
                {200, 8},
                {200, SEGMENT_BYTES - CACHE_LINE},
                {UINT32_MAX, UINT32_MAX}};
    for (uint32_t index = 0; index < count_of(lies); index++) {
        cr_assert_eq(put(1, 200, 0), 0);
        struct cell *cell = &outbound_at(addresses[1])->segment->cells[index];
        cell->place = lies[index].place;
        cell->mark = lies[index].packet_size << 32 | (index + 1);
        expect_packet(1, 0, 0);
    }
    cr_assert_eq(put(1, 200, 7), 0);
    expect_packet(1, 200, 7);
}

Test(ring, half_a_packet_is_never_passed_on)
{
    struct link_event event = {0};
    unsigned char *packet = NULL;
    cr_assert_eq(put(1, 8, 0), 0);
    expect_packet(1, 8, 0);
    pattern_fill(bytes, 64 * KIB, 3);
    cr_assert_eq(local_reserve(links[0], addresses[1], 64 * KIB, &packet), 0);
    local_fill(links[0], packet, bytes, 32 * KIB);
    for (int polls = 0; polls < 100; polls++)
        cr_assert_eq(local_poll(links[1], &event, 1), 0);
    cr_assert(links[1]->methods->arm(links[1]),
              "a stopped producer must not keep its consumer awake");
    local_fill(links[0], packet + 32 * KIB, bytes + 32 * KIB, 32 * KIB);
    local_commit(links[0], addresses[1], 64 * KIB);
    expect_packet(1, 64 * KIB, 3);
}

Test(ring, a_probe_is_answered_only_once_the_consumer_has_polled)
{
    struct link_event event = {0};
    const struct link_connection *connection = &connections[0][1];
    cr_assert_eq(put(1, 8, 0), 0);
    expect_packet(1, 8, 0);
    local_probe(links[0], addresses[1]);
    local_poll(links[0], &event, 1);
    cr_assert(connection->answers == 0 && connection->delivered != connection->sent);
    cr_assert(local_poll(links[1], &event, 1) == 1 && !event.packet);
    local_poll(links[0], &event, 1);
    cr_assert(connection->answers == 1 && connection->delivered == connection->sent);
}

Test(ring, a_held_packet_stays_whole_and_holds_up_no_other)
{
    cr_assert_eq(put(1, 5000, 1), 0);
    struct link_packet *held = take_packet(1, 5000, 1);
    for (uint64_t number = 0; number < 1000; number++) {
        cr_assert_eq(put(1, size_of(number), number), 0);
        expect_packet(1, size_of(number), number);
    }
    cr_assert(pattern_holds(held->data, 5000, 1));
    local_recycle(links[1], held);
}

Test(ring, a_caller_that_the_core_does_not_know_leaves_nothing)
{
    struct link_event event = {0};
    cr_assert_eq(put(STRANGER, 8, 0), 0);
    cr_assert_eq(local_poll(links[STRANGER], &event, 1), 0);
    cr_assert_eq(greetings, 1);
    cr_assert(list_empty(&local_of(links[STRANGER])->callers));
    cr_assert_eq(local_poll(links[STRANGER], &event, 1), 0);
}

/* The first link reads from another, which polls. Returns what that one has learnt of it. */
static bool is_known_to_read_unaided(int from)
{
    enum { FETCHES = 3, SIZE = 300000 };
    static unsigned char source[SIZE];
    static unsigned char targets[FETCHES][SIZE];
    static struct counters counters;
    struct link_op ops[FETCHES];
    struct link_rma segments[FETCHES];
    struct link_mr mr;
    links[0]->counters = &counters;
    links[0]->greet = greet;
    cr_assert_eq(put(from, 8, 0), 0);
    expect_packet(from, 8, 0);
    local_probe(links[from], connections[from][0].address);
    for (int looks = 0; !outbound_at(addresses[from])->inbound; looks++) {
        cr_assert_lt(looks, MOST_POLLS);
        connections_look(local_of(links[0]));
    }
    pattern_fill(source, SIZE, (uint64_t)from);
    cr_assert_eq(local_register(links[from], source, SIZE, LINK_FOR_RANKS, &mr, NULL), 0);
    for (int i = 0; i < FETCHES; i++) {
        segments[i] = (struct link_rma){{targets[i], SIZE, NULL}, (uintptr_t)source, mr.key};
        list_init(&ops[i].in_link);
        cr_assert_eq(local_read(links[0], addresses[from], &segments[i], 1, &ops[i]), 0);
    }
    for (int ended = 0, polls = 0; ended < FETCHES; polls++) {
        struct link_event event = {0};
        cr_assert_lt(polls, MOST_POLLS);
        local_poll(links[from], &event, 1);
        if (local_poll(links[0], &event, 1) && event.op)
            cr_assert(event.status == 0 && pattern_holds(targets[ended++], SIZE, (uint64_t)from));
    }
    local_deregister(links[from], &mr);
    return connections[from][0].reads_unaided;
}

Test(ring, a_sender_learns_whether_its_reader_could_manage_alone)
{
    cr_assert_not(is_known_to_read_unaided(1));
    local_of(links[0])->request.may_use_cma = true;
    struct iovec byte = {bytes, 1};
    if (process_vm_readv(getpid(), &byte, 1, &byte, 1, 0) < 0)
        cr_skip_test("this machine does not allow process_vm_readv");
    cr_assert(is_known_to_read_unaided(2));
}
