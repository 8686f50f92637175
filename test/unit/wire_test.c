/* Properties of the packet code, over seeded random parcels. */
#include "core/record.h"
#include "job/peers/address.h"
#include "packets/packets.h"
#include "pattern.h"
#include "support/cargo.h"
#include "support/setting.h"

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
    struct wire_draft draft;
    unsigned char *record, *iov_list; /* each exactly as large as planned, for the sanitizer */
    size_t size;
};

static const struct wire_validity validity = {7, 8};

static void encode_random(struct encoded *e, uint64_t *state)
{
    struct shape shape = {*state, pattern_size(state, 13), pattern_size(state, 6),
                          pattern_size(state, 12), true};
    struct wire_limits limits = {WIRE_MIN_RECORD + 16 * pattern_size(state, 9),
                                 pattern_size(state, 10), pattern_below(state, 2)};
    static struct wire_iov remote[1 + MOST_CHUNKS];
    struct wire_draft *draft = &e->draft;
    size_t remote_count = 0;
    *e = (struct encoded){.cargo = cargo_create(shape)};
    cargo_fill(e->cargo);
    e->message = cargo_message(e->cargo);
    *draft = (struct wire_draft){&e->message, (parcel_action)*state, pattern_below(state, 2),
                                 .remote = remote, .validity = validity};
    wire_plan(draft, pattern_below(state, 2), &limits);
    draft->spilled.size = draft->iov_list_size;
    if (pattern_below(state, 2))
        draft->gathered = wire_gather_candidate(draft, 1);
    for (size_t piece = 0; piece <= shape.chunk_count; piece++)
        if (!wire_piece_is_eager(draft, piece, wire_piece(&e->message, piece).size))
            remote[remote_count++] =
                (struct wire_iov){wire_piece(&e->message, piece).size, piece, 99};
    EXPECT(remote_count == draft->remote_count && draft->record_size <= limits.record);
    EXPECT(!(draft->flags & WIRE_VALIDITY) ==
           !(limits.must_tell_validity && wire_leaves_bytes(draft)));

    e->record = malloc(draft->record_size);
    e->size = wire_write_record(e->record, draft, NULL, 0);
    if (draft->gathered != WIRE_NO_PIECE) {
        parcel_chunk tail = wire_piece(&e->message, draft->gathered);
        EXPECT(e->size + tail.size <= draft->record_size);
        memcpy(e->record + e->size, tail.data, tail.size);
        e->size += tail.size;
    }
    EXPECT(e->size <= draft->record_size &&
           (e->size == draft->record_size || draft->gathered != WIRE_NO_PIECE));
    if (draft->flags & WIRE_SPILLED) {
        e->iov_list = malloc(draft->iov_list_size);
        wire_write_iov_list(e->iov_list, draft);
    }
}

static void discard(struct encoded *e)
{
    free(e->record);
    free(e->iov_list);
    cargo_destroy(e->cargo);
}

static void check_iov_list(const struct encoded *e, const struct wire_record *record)
{
    EXPECT(record->spill.remainder.body == e->draft.remainder.body &&
           record->spill.remainder.chunks == e->draft.remainder.chunks);
    for (size_t piece = 0; piece <= record->tags.chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(record, piece);
        parcel_chunk sent = wire_piece(&e->message, piece);
        EXPECT(wire_iov_size(iov) == sent.size);
        if (wire_iov_is_eager(iov))
            EXPECT(memcmp(record->bytes + iov.address, sent.data, sent.size) == 0);
        else
            EXPECT(iov.address == piece && iov.key == 99);
    }
}

/* As a receiver would, once it has read any iov list that was spilled. */
static const char *parse(const struct encoded *e, uint64_t max_parcel, struct wire_record *record,
                         struct wire_validity *told)
{
    struct wire_cursor cursor = {e->record, e->record + e->size};
    const char *flaw = wire_parse_record(&cursor, max_parcel, record, told);
    EXPECT(flaw || (cursor.at >= cursor.end && cursor.at < cursor.end + WIRE_ALIGNMENT));
    if (flaw || !e->iov_list)
        return flaw;
    record->bytes = e->iov_list;
    record->size = record->spill.iov_list.size;
    return wire_check_spilled(record, max_parcel);
}

Test(wire, what_is_written_fits_its_plan_and_parses_back)
{
    uint32_t shapes_seen = 0;
    for (current_case = 0; current_case < 20000; current_case++) {
        uint64_t state = pattern_mix(test_seed(), current_case);
        struct encoded e;
        struct wire_record record;
        struct wire_validity told = {0};
        encode_random(&e, &state);
        EXPECT(e.cargo->total == 0 || parse(&e, e.cargo->total - 1, &record, &told) != NULL);
        EXPECT(parse(&e, e.cargo->total, &record, &told) == NULL);
        EXPECT(record.action == e.draft.action && record.tags.call == e.draft.call &&
               record.tags.chunk_count == e.message.chunk_count);
        EXPECT(told.key == (record.flags & WIRE_VALIDITY ? validity.key : 0));
        EXPECT(e.iov_list ||
               ((size_t)(record.bytes - e.record) + sizeof(struct wire_header)) % WIRE_ALIGNMENT ==
                   0);
        if (record.flags & WIRE_IOV_LIST)
            check_iov_list(&e, &record);
        else
            EXPECT(record.size == e.message.body_size &&
                   memcmp(record.bytes, e.message.body, record.size) == 0);
        shapes_seen |= 1U << record.flags;
        discard(&e);
    }
    cr_assert_eq(__builtin_popcount(shapes_seen), 8, "every kind of record must have come up");
}

/* Whatever the parser accepts lies within the bytes that it was given. */
Test(wire, damaged_records_stay_in_bounds)
{
    uint64_t refused = 0;
    for (current_case = 0; current_case < 20000; current_case++) {
        uint64_t state = pattern_mix(test_seed(), current_case);
        struct encoded e;
        encode_random(&e, &state);
        e.record[pattern_below(&state, min_u64(e.size, 128))] ^=
            (unsigned char)(1 + pattern_below(&state, 255));
        struct wire_cursor cursor = {
            e.record, e.record + e.size - (current_case % 4 ? 0 : pattern_below(&state, e.size))};
        struct wire_record record;
        const char *flaw = wire_parse_record(&cursor, MIB, &record, &(struct wire_validity){0});
        bool has_iov_list =
            !flaw && (record.flags & (WIRE_IOV_LIST | WIRE_SPILLED)) == WIRE_IOV_LIST;
        EXPECT(flaw || (record.bytes + record.size <= cursor.end && cursor.at > e.record));
        EXPECT(flaw || record.spill.iov_list.size <= MIB + 40 * (record.tags.chunk_count + 2));
        for (size_t piece = 0; has_iov_list && piece <= record.tags.chunk_count; piece++) {
            struct wire_iov iov = wire_iov_at(&record, piece);
            EXPECT(wire_iov_is_eager(iov) ? iov.address + wire_iov_size(iov) <= record.size
                                          : iov.size <= MIB);
        }
        refused += flaw != NULL;
        discard(&e);
    }
    cr_assert_gt(refused, 1000);
}

static struct wire_draft plan_of(const parcel_message *message, uint64_t call, size_t largest)
{
    struct wire_draft draft = {message, message->action, call, .flags = 0};
    wire_plan(&draft, false, &(struct wire_limits){largest, 2 * KIB, false});
    return draft;
}

Test(wire, short_records_are_the_same_from_both_writers)
{
    unsigned char body[200];
    pattern_fill(body, sizeof body, 1);
    for (size_t size = 0; size <= sizeof body; size++)
        for (uint64_t call = 0; call < 2; call++) {
            unsigned char fast[256];
            unsigned char planned[256];
            parcel_message message = {.action = 3, .body = body, .body_size = size};
            struct wire_draft draft = plan_of(&message, call, sizeof planned);
            memset(fast, 1, sizeof fast);
            memset(planned, 2, sizeof planned);
            wire_write_short(fast, 3, call, body, size);
            cr_assert_eq(wire_write_record(planned, &draft, NULL, 0), wire_short_size(call, size));
            cr_assert_arr_eq(fast, planned, wire_short_size(call, size), "size %zu", size);
        }
}

Test(wire, large_pieces_stay_behind_and_small_ones_ride)
{
    static unsigned char bytes[MIB];
    const parcel_chunk chunks[] = {{.data = bytes, .size = KIB}, {.data = bytes, .size = 48 * KIB}};
    parcel_message message = {.body = bytes, .body_size = 8, .chunks = chunks, .chunk_count = 2};
    cr_assert_eq(plan_of(&message, 0, 64 * KIB).remote_count, 0);
    cr_assert_eq(plan_of(&message, 0, 48 * KIB).remainder.chunks, 48 * KIB);
    message.body_size = MIB;
    struct wire_remainder left = plan_of(&message, 0, 64 * KIB).remainder;
    cr_assert(left.body == MIB && left.chunks == 48 * KIB);
}

Test(wire, headers_have_the_documented_bytes)
{
    static const unsigned char bytes[] = {7, 0,      0, 0,          0,      0, 0,      0,
                                          8, 0,      0, 9 | 1 << 6, 5 << 2, 0, 6 << 1, 0,
                                          4, 3 << 1, 1, 0,          10,     0, 11,     0};
    struct packet_header outer;
    struct wire_header header;
    memcpy(&outer, bytes, sizeof outer);
    memcpy(&header, bytes + sizeof outer, sizeof header);
    cr_assert(outer.token == 7 && outer.source == 8 && outer.lane == 9 &&
              outer.flags == PACKET_PROBE && outer.sequence == 5 && outer.received == 6);
    cr_assert(header.stream == 4 && header.control_count == 3 && header.record_count == 1 &&
              header.credit == 10 && header.acks == 11);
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
    expect_refusal(theirs, "speaks wire version 2, but this port speaks version 4");
    theirs = ours;
    theirs.fabric[0] = 'o';
    expect_refusal(theirs, "uses provider ohm, but this port uses shm");
}
