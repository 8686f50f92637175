/* The local link's rings, with both ends in one process; and its choice between copy and read. */
#include "local/connections.h"
#include "local/local.h"
#include "local/rings.h"
#include "pattern.h"

#include <criterion/criterion.h>

enum { LINKS = 7, MOST_POLLS = 100000 };

static struct link *links[LINKS];
static uint64_t addresses[LINKS]; /* from the first link to each of the others */
static unsigned char bytes[LOCAL_MAX_PACKET];

static void open_links(void)
{
    cr_assert_eq(local_open(&(struct local_request){.pool_file = -1}, links, LINKS, NULL), 0);
    for (int to = 1; to < LINKS; to++)
        cr_assert_eq(local_resolve(links[0],
                                   &(struct link_peer){.name = links[to]->name,
                                                       .name_size = links[to]->name_size},
                                   &addresses[to]),
                     0);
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
    unsigned char *packet = bytes;
    bool is_in_place = size <= links[0]->traits.inject_size && seed % 2 == 0;
    if (is_in_place && local_reserve(links[0], addresses[to], size, &packet) < 0)
        return PARCEL_EAGAIN;
    pattern_fill(packet, size, seed);
    if (is_in_place)
        return local_commit(links[0], addresses[to], size);
    int status =
        local_send(links[0], addresses[to], &(struct link_piece){bytes, size, NULL}, 1, NULL);
    return status == LINK_DONE ? 0 : status;
}

static void expect_packet(int at, size_t size, uint64_t seed)
{
    struct link_event event = {0};
    for (int polls = 0; !event.packet; polls++) {
        cr_assert_lt(polls, MOST_POLLS);
        local_poll(links[at], &event, 1);
    }
    cr_assert_eq(event.packet->size, size);
    cr_assert(pattern_holds(event.packet->data, size, seed));
    local_recycle(links[at], event.packet);
}

static size_t size_of(uint64_t number)
{
    return 1 + pattern_mix(1, number) % (number % 3 == 0 ? LOCAL_MAX_PACKET : 2 * CELL_BYTES);
}

Test(ring, full_rings_keep_every_packet_and_only_four_widen)
{
    int wide = 0;
    for (int to = 1; to < LINKS; to++) {
        for (uint64_t sent = 0, taken = 0; taken < 1500; taken++) {
            while (put(to, size_of(sent), sent) == 0)
                sent++;
            expect_packet(to, size_of(taken), taken);
        }
        wide += outbound_at(addresses[to])->is_wide;
    }
    cr_assert_eq(wide, 4);
}

Test(ring, impossible_parts_come_out_as_empty_packets)
{
    static const struct {
        uint64_t packet_size;
        struct part part;
    } lies[] = {{LOCAL_MAX_PACKET + 1, {0, 64, 0}},
                {200, {0, 201, 0}},
                {200, {SEGMENT_BYTES - 199, 200, 0}},
                {UINT32_MAX, {UINT32_MAX, UINT32_MAX, 1}}};
    for (uint32_t index = 0; index < count_of(lies); index++) {
        cr_assert_eq(put(1, 200, 0), 0);
        struct cell *cell = &outbound_at(addresses[1])->segment->cells[index];
        cell->part = lies[index].part;
        cell->mark = lies[index].packet_size << 32 | (index + 1);
        expect_packet(1, 0, 0);
    }
    cr_assert_eq(put(1, 200, 7), 0);
    expect_packet(1, 200, 7);
}

Test(ring, half_a_packet_from_a_dead_producer_is_dropped)
{
    struct link_event event = {0};
    cr_assert_eq(put(1, 8, 0), 0);
    expect_packet(1, 8, 0);
    cr_assert_eq(put(1, 2 * PART_SIZE, 0), 0);
    outbound_at(addresses[1])->segment->cells[2].mark = 0;
    links[0]->methods->close(links[0]);
    links[0] = NULL;
    for (int polls = 0; local_of(links[1])->inbound_count > 0; polls++) {
        local_poll(links[1], &event, 1);
        cr_assert(!event.packet && polls < MOST_POLLS);
    }
    cr_assert_not_null(local_of(links[1])->spare);
}

static unsigned reads_in_a_thousand(const struct selection *selection, size_t size)
{
    unsigned reads = 0;
    for (uint32_t turn = 0; turn < 1000;)
        reads += selection_choose_read(selection->advice, size, &turn);
    return reads;
}

Test(selection, the_cheaper_is_taken_and_the_other_is_still_tried)
{
    struct selection selection = {0};
    selection_sample_read(&selection, 8 * KIB, 4000);
    selection_sample_read(&selection, 64 * KIB, 8000);
    selection_sample_copy(&selection, 8 * KIB, 600);
    selection_sample_copy(&selection, 8 * KIB, 5000000); /* an interruption */
    unsigned trials = reads_in_a_thousand(&selection, 64 * KIB);
    cr_assert(trials > 0 && trials < 50);
    for (int sample = 0; sample < 10; sample++)
        selection_sample_copy(&selection, 8 * KIB, 2400);
    cr_assert_eq(reads_in_a_thousand(&selection, 64 * KIB), 1000 - trials);
    cr_assert_eq(reads_in_a_thousand(&selection, 8 * KIB), trials);
}
