/* Writes letters, and checks those that arrive. */
#include "letters.h"

struct shape {
    size_t text_size; /* of the body, after the heading */
    size_t chunk_count, chunk_sizes[MOST_CHUNKS];
};

/* Most are small, so that many are under way. Limits lie near powers of two, less some header. */
static size_t size_from(uint64_t *state, unsigned most_bits)
{
    unsigned bits = pattern_below(state, 6) == 0 ? most_bits : 13;
    if (pattern_below(state, 2) == 0)
        return pattern_size(state, bits);
    size_t power = (size_t)128 << pattern_below(state, bits - 6);
    return power + 16 - pattern_below(state, 144);
}

static struct shape shape_of(uint64_t state)
{
    struct shape shape = {0};
    shape.text_size = pattern_below(&state, 2) ? size_from(&state, 17) : pattern_below(&state, 64);
    if (pattern_below(&state, 3) == 0)
        shape.chunk_count = pattern_below(&state, 2) ? 1 : 1 + pattern_below(&state, MOST_CHUNKS);
    for (size_t i = 0; i < shape.chunk_count; i++)
        shape.chunk_sizes[i] = size_from(&state, 21);
    return shape;
}

void letter_chunk(struct heading heading, size_t index, void *data, size_t size)
{
    pattern_fill(data, size, heading.key + 1 + index);
}

static void *copy_to_pool(const void *data, size_t size)
{
    void *copy = parcel_alloc(port, size > 0 ? size : 1);
    return copy ? memcpy(copy, data, size) : NULL;
}

static void free_gifts(struct letter *letter)
{
    for (; letter->gift_count > 0; letter->gift_count--)
        parcel_free(port, letter->gifts[letter->gift_count - 1]);
}

/* Moves the letter to the pool, unless that is full, as a low `ulimit -l` can make it. */
static bool give(struct letter *letter)
{
    parcel_message *message = &letter->message;
    for (size_t i = 0; i <= message->chunk_count; i++) {
        parcel_chunk piece =
            i == 0 ? parcel_chunk_of(message->body, message->body_size) : letter->chunks[i - 1];
        letter->gifts[i] = copy_to_pool(piece.data, piece.size);
        if (!letter->gifts[i]) {
            free_gifts(letter);
            return false;
        }
        letter->gift_count++;
    }
    message->flags |= PARCEL_GIVE;
    message->body = letter->gifts[0];
    for (size_t i = 0; i < message->chunk_count; i++)
        letter->chunks[i].data = letter->gifts[1 + i];
    return true;
}

static enum kind way_to_send(struct heading heading)
{
    if (heading.may_vanish || one_in(2))
        return LENT_PARCEL;
    return one_in(4) ? GIVEN_PARCEL : COPIED_PARCEL;
}

void letter_write(struct letter *letter, parcel_peer to, struct heading heading)
{
    struct shape shape = shape_of(heading.key);
    size_t body_size = sizeof heading + shape.text_size;
    size_t total = body_size;
    for (size_t i = 0; i < shape.chunk_count; i++)
        total += 1 + shape.chunk_sizes[i];
    struct loan *loan = loan_create(way_to_send(heading), to, total);
    *letter = (struct letter){.message = {.to = to,
                                          .flags = one_in(4) ? PARCEL_NOW : 0,
                                          .body = loan->bytes,
                                          .body_size = body_size,
                                          .chunks = letter->chunks,
                                          .chunk_count = shape.chunk_count},
                              .loan = loan};

    memcpy(loan->bytes, &heading, sizeof heading);
    pattern_fill(loan->bytes + sizeof heading, shape.text_size, heading.key);
    unsigned char *at = loan->bytes + body_size;
    for (size_t i = 0; i < shape.chunk_count; at += shape.chunk_sizes[i++]) {
        at++; /* so that pieces which are wrongly run together show */
        letter_chunk(heading, i, at, shape.chunk_sizes[i]);
        letter->chunks[i] = parcel_chunk_of(at, shape.chunk_sizes[i]);
    }

    if (loan->kind == LENT_PARCEL)
        letter->message.completion = loan_completion(loan);
    if (loan->kind == GIVEN_PARCEL && !give(letter))
        loan->kind = COPIED_PARCEL;
    if (heading.may_vanish)
        loan->excuses = EXCUSE(PARCEL_ECANCELED);
}

bool letter_sent(struct letter *letter, int status, const parcel_error *error)
{
    struct loan *loan = letter->loan;
    if (status < 0)
        free_gifts(letter);
    if (status < 0 || loan->kind != LENT_PARCEL)
        loan_end(loan, status, error);
    memset(letter->chunks, 0, sizeof letter->chunks); /* the array is always free on return */
    return status >= 0;
}

static bool is_aligned(const void *data, size_t size)
{
    return size == 0 || (uintptr_t)data % PARCEL_ALIGNMENT == 0;
}

struct heading letter_read(const parcel *p)
{
    struct heading heading;
    const unsigned char *body = parcel_body(p);
    REQUIRE(parcel_body_size(p) >= sizeof heading, "a body is too short for its heading");
    REQUIRE(is_aligned(body, sizeof heading), "a body is not aligned");
    memcpy(&heading, body, sizeof heading);

    struct shape shape = shape_of(heading.key);
    REQUIRE(heading.worker < WORKERS && parcel_body_size(p) == sizeof heading + shape.text_size &&
                parcel_chunk_count(p) == shape.chunk_count,
            "a parcel does not match its heading");
    REQUIRE(pattern_holds(body + sizeof heading, shape.text_size, heading.key),
            "a body of %zu bytes is not what was sent", parcel_body_size(p));
    for (size_t i = 0; i < shape.chunk_count; i++) {
        parcel_chunk chunk = parcel_chunks(p)[i];
        REQUIRE(chunk.size == shape.chunk_sizes[i], "a chunk has %zu bytes, not %zu", chunk.size,
                shape.chunk_sizes[i]);
        REQUIRE(is_aligned(chunk.data, chunk.size), "a chunk is not aligned");
        REQUIRE(!chunk.data || pattern_holds(chunk.data, chunk.size, heading.key + 1 + i),
                "a chunk of %zu bytes is not what was sent", chunk.size);
    }
    return heading;
}
