/* Properties of the packet code, over seeded random parcels. */
#include "packets/packets.h"
#include "pattern.h"
#include "support/cargo.h"
#include "support/setting.h"
#include "wire/address.h"
#include "wire/record.h"

#include <criterion/criterion.h>
#include <inttypes.h>

#define EXPECT(claim) expect(claim, #claim)

enum { MOST_CHUNKS = 64 };

static uint64_t current_case;

static _Noreturn void fail_case(const char *claim)
{
    cr_assert_fail("case %" PRIu64 " of TEST_SEED=%" PRIu64 ": %s", current_case, test_seed(),
                   claim);
    abort();
}

static void expect(bool holds, const char *claim)
{
    if (!holds)
        fail_case(claim);
}

/* A parcel as its sender would put it on the wire. Remote addresses are piece numbers. */
struct encoded {
    struct cargo *cargo;
    parcel_message message;
    struct wire_draft draft;
    struct wire_leftovers left;
    unsigned char *record, *spilled; /* each exactly as large as planned, for the sanitizer */
    size_t size;
};

static const struct wire_validity validity = {7, 8};

/* The body and list, as a receiver would have read them. */
static void spill(struct encoded *e)
{
    size_t body_size = e->message.body_size;
    size_t size = wire_padded(body_size) + e->left.spill.list.size;
    e->left.spill.body.size = body_size;
    EXPECT(size > 0);
    e->spilled = malloc(max_u64(size, 1));
    wire_put_piece(e->spilled, e->message.body, body_size, NULL);
    if (e->message.chunk_count > 0)
        EXPECT(wire_put_list(e->spilled + wire_padded(body_size), &e->draft, e->left.pieces,
                             NULL) == e->spilled + size);
}

static void leave_behind(struct encoded *e, size_t most, uint64_t *state)
{
    static struct wire_iov staying[MOST_CHUNKS];
    bool tells_validity = pattern_below(state, 2);
    size_t count = 0;
    e->left = wire_plan_rendezvous(&e->draft, most, pattern_size(state, 10), tells_validity);
    e->left.pieces = staying;
    e->left.validity = validity;
    for (size_t i = 0; i < e->message.chunk_count; i++)
        if (wire_piece_stays(&e->draft, i + 1, e->message.chunks[i].size))
            staying[count++] = (struct wire_iov){e->message.chunks[i].size, i, 99};
    EXPECT(count + wire_piece_stays(&e->draft, 0, e->message.body_size) == e->left.count);
    EXPECT(!(e->draft.flags & WIRE_VALIDITY) == !tells_validity);
    if (e->draft.flags & WIRE_SPILLED)
        spill(e);
}

static void encode_random(struct encoded *e, uint64_t *state)
{
    struct shape shape = {*state, pattern_size(state, 13), pattern_size(state, 6),
                          pattern_size(state, 12), true};
    size_t most = WIRE_MIN_RECORD + 16 * pattern_size(state, 9);
    struct wire_draft *draft = &e->draft;
    *e = (struct encoded){.cargo = cargo_create(shape)};
    cargo_fill(e->cargo);
    e->message = cargo_message(e->cargo);
    *draft =
        wire_plan_eager(&e->message, (parcel_action)*state, pattern_below(state, 2), *state & 4);
    bool is_eager = draft->record_size <= most;
    if (is_eager)
        draft->gathers = pattern_below(state, 2);
    else
        leave_behind(e, most, state);
    EXPECT(draft->record_size <= most);

    e->record = malloc(draft->record_size);
    e->size = wire_write_record(e->record, draft, is_eager ? NULL : &e->left, NULL);
    if (draft->gathers) {
        struct link_piece tail = wire_piece(&e->message, e->message.chunk_count);
        EXPECT(e->size + tail.size <= draft->record_size);
        wire_put_piece(e->record + e->size, tail.data, tail.size, NULL);
        e->size += tail.size;
    }
    EXPECT(e->size ==
           (draft->gathers ? sizeof(struct wire_head) + draft->size : draft->record_size));
}

static void discard(struct encoded *e)
{
    free(e->record);
    free(e->spilled);
    cargo_destroy(e->cargo);
}

static void check_list(const struct encoded *e, const struct wire_record *record,
                       const parcel_chunk *chunks)
{
    EXPECT(record->spill.remainder == e->left.spill.remainder);
    struct wire_list list = wire_list_of(record, record->body);
    for (size_t i = 0; i < record->chunk_count; i++) {
        struct wire_chunk chunk = wire_next_chunk(&list);
        parcel_chunk sent = e->message.chunks[i];
        EXPECT(chunk.size == sent.size && chunks[i].size == sent.size &&
               chunks[i].data == chunk.bytes);
        if (chunk.bytes)
            EXPECT((chunk.bytes - record->body) % WIRE_ALIGNMENT == 0 &&
                   memcmp(chunk.bytes, sent.data, sent.size) == 0);
        else
            EXPECT(chunk.address == i && chunk.key == 99);
    }
}

/* As a receiver would, once it has read what was spilled. */
static const char *parse(const struct encoded *e, uint64_t max_parcel, struct wire_record *record,
                         parcel_chunk *chunks, struct wire_validity *told)
{
    struct wire_cursor cursor = {e->record, e->record + e->size};
    const char *flaw = wire_parse_record(&cursor, max_parcel, record, told);
    if (flaw)
        return flaw;
    EXPECT(cursor.at >= cursor.end && cursor.at < cursor.end + WIRE_ALIGNMENT);
    if (e->spilled)
        record->body = e->spilled;
    return wire_parse_list(record, max_parcel, chunks, true);
}

Test(wire, what_is_written_fits_its_plan_and_parses_back)
{
    uint32_t shapes_seen = 0;
    for (current_case = 0; current_case < 20000; current_case++) {
        uint64_t state = pattern_mix(test_seed(), current_case);
        struct encoded e;
        struct wire_record record;
        parcel_chunk chunks[MOST_CHUNKS] = {0};
        struct wire_validity told = {0};
        encode_random(&e, &state);
        EXPECT(e.cargo->total == 0 ||
               parse(&e, e.cargo->total - 1, &record, chunks, &told) != NULL);
        EXPECT(parse(&e, e.cargo->total, &record, chunks, &told) == NULL);
        EXPECT(record.action == e.draft.action && record.call == e.draft.call &&
               record.chunk_count == e.message.chunk_count);
        EXPECT(told.key == (record.flags & WIRE_VALIDITY ? validity.key : 0));
        EXPECT(e.spilled ||
               ((size_t)(record.body - e.record) + sizeof(struct wire_header)) % WIRE_ALIGNMENT ==
                   0);
        EXPECT(record.body_size == e.message.body_size &&
               memcmp(record.body, e.message.body, record.body_size) == 0);
        check_list(&e, &record, chunks);
        shapes_seen |= 1U << record.flags;
        discard(&e);
    }
    cr_assert_eq(__builtin_popcount(shapes_seen), 6, "every kind of record must have come up");
}

/* Returns whether its list was accepted. */
static bool expect_in_bounds(struct wire_record *record, const unsigned char *end)
{
    EXPECT(record->body_size <= record->size && record->body + record->size <= end);
    parcel_chunk *chunks = calloc(record->chunk_count + 1, sizeof *chunks);
    bool is_sound = wire_parse_list(record, MIB, chunks, true) == NULL;
    for (size_t i = 0; is_sound && i < record->chunk_count; i++)
        EXPECT(chunks[i].data ? (unsigned char *)chunks[i].data + chunks[i].size <= end
                              : chunks[i].size > 0 && chunks[i].size <= MIB);
    free(chunks);
    return is_sound;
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
        if (wire_parse_record(&cursor, MIB, &record, &(struct wire_validity){0}))
            refused++;
        else if (record.flags & WIRE_SPILLED)
            EXPECT(record.size + record.spill.remainder <=
                   MIB + 48 * ((size_t)record.chunk_count + 1));
        else
            refused += !expect_in_bounds(&record, cursor.end);
        discard(&e);
    }
    cr_assert_gt(refused, 1000);
}

Test(wire, short_records_are_the_same_from_both_writers)
{
    unsigned char body[200];
    pattern_fill(body, sizeof body, 1);
    for (size_t size = 0; size <= sizeof body; size++)
        for (uint64_t call = 0; call < 2; call++) {
            unsigned char fast[256];
            unsigned char planned[256];
            parcel_message message = {.body = body, .body_size = size};
            struct wire_draft draft = wire_plan_eager(&message, 3, call, false);
            memset(fast, 1, sizeof fast);
            memset(planned, 2, sizeof planned);
            wire_write_short(fast, 3, call, body, size, NULL);
            cr_assert_eq(wire_write_record(planned, &draft, NULL, NULL),
                         wire_short_size(call, size));
            cr_assert_arr_eq(fast, planned, wire_short_size(call, size), "size %zu", size);
        }
}

Test(wire, large_pieces_stay_behind_and_small_ones_ride)
{
    static unsigned char bytes[MIB];
    const parcel_chunk chunks[] = {{.data = bytes, .size = KIB}, {.data = bytes, .size = 48 * KIB}};
    parcel_message message = {.body = bytes, .body_size = 8, .chunks = chunks, .chunk_count = 2};
    struct wire_draft draft = wire_plan_eager(&message, 0, 0, false);
    cr_assert(draft.record_size > 49 * KIB && draft.record_size < 50 * KIB);
    struct wire_leftovers left = wire_plan_rendezvous(&draft, 48 * KIB, 2 * KIB, false);
    cr_assert(left.count == 1 && left.spill.remainder == 48 * KIB && !(draft.flags & WIRE_SPILLED));
    message.body_size = MIB;
    left = wire_plan_rendezvous(&draft, 64 * KIB, 2 * KIB, false);
    cr_assert(left.count == 2 && left.spill.remainder == 48 * KIB && draft.flags & WIRE_SPILLED);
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
    expect_refusal(theirs, "speaks wire version 2, but this port speaks version 5");
    theirs = ours;
    theirs.fabric[0] = 'o';
    expect_refusal(theirs, "uses provider ohm, but this port uses shm");
}
