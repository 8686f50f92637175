/* Properties of the packet code, over seeded random parcels. */
#include "pattern.h"
#include "support/cargo.h"
#include "support/setting.h"
#include "job/peers/address.h"
#include "wire/layout.h"
#include "wire/parse.h"

#include <criterion/criterion.h>
#include <inttypes.h>

#define EXPECT(claim) expect(claim, #claim)

enum { MOST_CHUNKS = 64 };

static uint64_t current_case;

static void expect(bool holds, const char *claim)
{
    if (!holds)
        cr_assert_fail("case %" PRIu64 " of TEST_SEED=%" PRIu64 ": %s", current_case, test_seed(),
                       claim);
}

/* A parcel as its sender would put it on the wire. Remote addresses are piece numbers. */
struct encoded {
    struct cargo *cargo;
    parcel_message message;
    struct wire_limits limits;
    struct wire_plan plan;
    unsigned char *record, *iov_list; /* each exactly as large as planned, for the sanitizer */
    size_t size;
};

static struct encoded encode_random(uint64_t *state)
{
    struct shape shape = {*state, pattern_size(state, 13), pattern_size(state, 6),
                          pattern_size(state, 12), true};
    struct encoded e = {.cargo = cargo_create(shape),
                        .limits = {.record = WIRE_MIN_RECORD + 16 * pattern_size(state, 9),
                                   .small_chunk = pattern_size(state, 10)}};
    struct wire_iov remote[1 + MOST_CHUNKS];
    size_t remote_count = 0;
    e.limits.piece = e.limits.small_chunk + pattern_size(state, 14);
    cargo_fill(e.cargo);
    e.message = cargo_message(e.cargo);
    e.message.action = (parcel_action)*state;
    e.plan = wire_plan(&e.message, pattern_below(state, 2), e.limits);
    if (pattern_below(state, 2))
        e.plan.gathered = wire_gather_candidate(&e.plan, &e.message, 1);
    for (size_t piece = 0; piece <= shape.chunk_count; piece++)
        if (!wire_piece_is_eager(&e.plan, piece, wire_piece(&e.message, piece).size))
            remote[remote_count++] =
                (struct wire_iov){wire_piece(&e.message, piece).size, piece, 99};
    EXPECT(remote_count == e.plan.remote_count && e.plan.record_size <= e.limits.record);

    e.record = malloc(e.plan.record_size);
    e.size = wire_write_record(e.record, &e.plan, &e.message,
                               &(struct wire_arrangement){.tags.send = 5,
                                                          .remote = remote,
                                                          .iov_list.size = e.plan.iov_list_size});
    if (e.plan.gathered != WIRE_NO_PIECE) {
        parcel_chunk tail = wire_piece(&e.message, e.plan.gathered);
        EXPECT(e.size + tail.size <= e.plan.record_size);
        memcpy(e.record + e.size, tail.data, tail.size);
        e.size += tail.size;
    }
    EXPECT(e.size <= e.plan.record_size &&
           (e.size == e.plan.record_size || e.plan.gathered != WIRE_NO_PIECE));
    if (e.plan.flags & WIRE_SPILLED) {
        e.iov_list = malloc(e.plan.iov_list_size);
        EXPECT(wire_write_iov_list(e.iov_list, &e.plan, &e.message, remote) ==
               e.plan.iov_list_size);
    }
    return e;
}

static void discard(struct encoded *e)
{
    free(e->record);
    free(e->iov_list);
    cargo_destroy(e->cargo);
}

static void check_iov_list(const struct encoded *e, const struct wire_iov_list *iov_list)
{
    struct wire_remainder remainder;
    EXPECT(wire_check_iov_list(iov_list, e->cargo->total, &remainder) == NULL);
    EXPECT(remainder.body == e->plan.remainder.body &&
           remainder.chunks == e->plan.remainder.chunks);
    for (size_t piece = 0; piece <= iov_list->chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(iov_list, piece);
        parcel_chunk sent = wire_piece(&e->message, piece);
        EXPECT(wire_iov_size(iov) == sent.size);
        if (wire_iov_is_eager(iov))
            EXPECT(memcmp(iov_list->bytes + iov.address, sent.data, sent.size) == 0);
        else
            EXPECT(iov.address == piece && iov.key == 99);
    }
    EXPECT(e->cargo->total == 0 ||
           wire_check_iov_list(iov_list, e->cargo->total - 1, &remainder) != NULL);
}

Test(wire, what_is_written_fits_its_plan_and_parses_back)
{
    unsigned shapes_seen = 0;
    for (current_case = 0; current_case < 20000; current_case++) {
        uint64_t state = pattern_mix(test_seed(), current_case);
        struct encoded e = encode_random(&state);
        struct wire_cursor cursor = {e.record, e.record + e.size};
        struct wire_record record;
        EXPECT(wire_parse_record(&cursor, e.cargo->total, &record) == NULL &&
               cursor.at == cursor.end);
        EXPECT(record.action == e.message.action &&
               record.contents.chunk_count == e.message.chunk_count);
        EXPECT(record.tags.send == (e.plan.flags & WIRE_TAGGED ? 5 : 0));
        EXPECT(e.iov_list ||
               ((size_t)(record.bytes - e.record) + sizeof(struct wire_header)) % WIRE_ALIGNMENT ==
                   0);
        if (e.iov_list)
            check_iov_list(&e, &(struct wire_iov_list){e.iov_list, record.spill.iov_list.size,
                                                       e.message.chunk_count, false});
        else if (record.flags & WIRE_IOV_LIST)
            check_iov_list(&e, &(struct wire_iov_list){record.bytes, record.size,
                                                       e.message.chunk_count, false});
        else
            EXPECT(record.size == e.message.body_size &&
                   memcmp(record.bytes, e.message.body, record.size) == 0);
        shapes_seen |= 1U << record.flags;
        discard(&e);
    }
    cr_assert_eq(shapes_seen, 0x8f, "every kind of record must have come up");
}

/* Whatever the parser accepts lies within the bytes that it was given. */
Test(wire, damaged_records_stay_in_bounds)
{
    uint64_t refused = 0;
    for (current_case = 0; current_case < 20000; current_case++) {
        uint64_t state = pattern_mix(test_seed(), current_case);
        struct encoded e = encode_random(&state);
        e.record[pattern_below(&state, min_u64(e.size, 128))] ^=
            (unsigned char)(1 + pattern_below(&state, 255));
        struct wire_cursor cursor = {
            e.record, e.record + e.size - (current_case % 4 ? 0 : pattern_below(&state, e.size))};
        struct wire_record record;
        struct wire_remainder remainder;
        const char *flaw = wire_parse_record(&cursor, MIB, &record);
        struct wire_iov_list iov_list = {record.bytes, record.size, record.contents.chunk_count,
                                         false};
        bool has_iov_list = !flaw && (record.flags & ~(unsigned)WIRE_TAGGED) == WIRE_IOV_LIST;
        EXPECT(flaw || (record.bytes + record.size <= cursor.end && cursor.at <= cursor.end &&
                        cursor.at > e.record));
        EXPECT(flaw || record.spill.iov_list.size <= MIB + 40 * (record.contents.chunk_count + 2));
        if (has_iov_list)
            flaw = wire_check_iov_list(&iov_list, MIB, &remainder);
        for (size_t piece = 0; has_iov_list && !flaw && piece <= iov_list.chunk_count; piece++) {
            struct wire_iov iov = wire_iov_at(&iov_list, piece);
            EXPECT(wire_iov_is_eager(iov) ? iov.address + wire_iov_size(iov) <= iov_list.size
                                          : iov.size <= MIB);
        }
        refused += flaw != NULL;
        discard(&e);
    }
    cr_assert_gt(refused, 1000);
}

Test(wire, plain_records_are_the_same_from_both_writers)
{
    unsigned char body[200];
    pattern_fill(body, sizeof body, 1);
    for (size_t size = 0; size <= sizeof body; size++) {
        unsigned char fast[256];
        unsigned char planned[256];
        parcel_message message = {.action = 3, .body = body, .body_size = size};
        struct wire_plan plan =
            wire_plan(&message, false, (struct wire_limits){sizeof planned, 0, SIZE_MAX});
        memset(fast, 1, sizeof fast);
        memset(planned, 2, sizeof planned);
        wire_write_plain(fast, 3, body, size);
        cr_assert_eq(wire_write_record(planned, &plan, &message, NULL), wire_plain_size(size));
        cr_assert_arr_eq(fast, planned, wire_plain_size(size), "size %zu", size);
    }
}

Test(wire, large_pieces_stay_behind_and_small_ones_ride)
{
    static unsigned char bytes[MIB];
    const parcel_chunk chunks[] = {{.data = bytes, .size = KIB}, {.data = bytes, .size = 48 * KIB}};
    parcel_message message = {.body = bytes, .body_size = 8, .chunks = chunks, .chunk_count = 2};
    struct wire_limits limits = {64 * KIB, 2 * KIB, SIZE_MAX};
    cr_assert_eq(wire_plan(&message, false, limits).remote_count, 0);
    limits.piece = 48 * KIB - 1;
    cr_assert_eq(wire_plan(&message, false, limits).remainder.chunks, 48 * KIB);
    limits.piece = SIZE_MAX;
    message.body_size = MIB;
    struct wire_remainder left = wire_plan(&message, false, limits).remainder;
    cr_assert(left.body == MIB && left.chunks == 48 * KIB);
}

Test(wire, header_has_the_documented_bytes)
{
    static const unsigned char bytes[24 + 16] = {3, 1 | 12 << 3, 0, 4 >> 1, 5, 0, 6, 0, 7, 0, 0, 0,
                                                 0, 0,           0, 0,      8, 0, 0, 9, 0, 0, 1, 0};
    struct wire_packet packet;
    cr_assert_null(wire_parse_packet(bytes, sizeof bytes, &packet));
    struct wire_header h = packet.header;
    cr_assert(h.flags == WIRE_NUMBERED && h.window_log2 == 12 && h.channel == 4 &&
              h.sequence == 5 && h.received == 6);
    cr_assert(h.token == 7 && h.source == 8 && h.limit == 9 && h.record_count == 1);
    cr_assert_not_null(wire_parse_packet(bytes, 24, &packet));
    cr_assert_not_null(wire_parse_packet(bytes, 23, &packet));
}

static const struct wire_address ours = {WIRE_ADDRESS_MAGIC, WIRE_VERSION,   2, 8, 16, 4096,
                                         .max_parcel = MIB,  .fabric = "shm"};

/* With a field of a later release before the names. */
static struct bytes record_of(struct wire_address fixed)
{
    const struct wire_name names[] = {{(const unsigned char *)"one", 3},
                                      {(const unsigned char *)"other", 5}};
    struct bytes record = {0};
    cr_assert(bytes_append(&record, &fixed, sizeof fixed) &&
              wire_append_field(&record, (enum wire_field)999, "later", 5) &&
              wire_append_names(&record, WIRE_FIELD_FABRIC_NAMES, names, 2));
    return record;
}

Test(wire, address_records_skip_unknown_fields_and_must_be_whole)
{
    struct wire_address theirs;
    struct bytes record = record_of(ours);
    cr_assert_eq(wire_parse_address(record.data, record.size, &ours, &theirs, NULL), 0);
    struct wire_name names = wire_address_field(record.data, record.size, WIRE_FIELD_FABRIC_NAMES);
    cr_assert_arr_eq(wire_address_name(names.bytes, 1).bytes, "other", 5);
    cr_assert_eq(wire_address_field(record.data, record.size, WIRE_FIELD_RANK).size, 0);
    for (size_t shorter = 0; shorter < record.size; shorter++)
        cr_assert_eq(wire_parse_address(record.data, shorter, &ours, &theirs, NULL), PARCEL_EJOB);
    bytes_clear(&record);
}

static void expect_refusal(struct wire_address theirs, const char *words)
{
    parcel_error error;
    struct bytes record = record_of(theirs);
    cr_assert_eq(wire_parse_address(record.data, record.size, &ours, &theirs, &error), PARCEL_EJOB);
    cr_assert_str_eq(error.text, words);
    bytes_clear(&record);
}

Test(wire, address_records_of_another_version_or_provider_are_refused_by_name)
{
    struct wire_address theirs = ours;
    theirs.version = 2;
    expect_refusal(theirs, "speaks wire version 2, but this port speaks version 3");
    theirs = ours;
    theirs.fabric[0] = 'o';
    expect_refusal(theirs, "uses provider ohm, but this port uses shm");
}
