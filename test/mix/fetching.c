/* Fetches or declines a letter's chunks. Bytes that were not asked for must stay as they were. */
#include "letters.h"
#include "parts.h"

enum { MOST_PIECES = 4 };

static struct loan *open_fetch(enum kind kind, const parcel *p, struct heading heading, size_t size)
{
    struct loan *loan = loan_create(kind, parcel_source(p), size);
    if (heading.may_vanish)
        loan->excuses = EXCUSE(PARCEL_ECANCELED);
    return loan;
}

static void fetch_chunks(parcel *p, struct heading heading, size_t total)
{
    size_t count = parcel_chunk_count(p);
    struct loan *loan = open_fetch(FETCH, p, heading, total + count);
    unsigned char *expected = loan_expect(loan);
    parcel_chunk into[MOST_CHUNKS] = {0};
    for (size_t i = 0, at = 0; i < count; i++) {
        size_t size = parcel_chunks(p)[i].size;
        if (!one_in(8)) {
            into[i] = parcel_chunk_of(loan->bytes + at, size + below(2));
            letter_chunk(heading, i, expected + at, size);
        }
        at += size + 1;
    }
    parcel_completion completion = loan_completion(loan);
    parcel_error error;
    int status = parcel_fetch(p, into, count, &completion, &error);
    if (status < 0)
        loan_end(loan, status, &error);
}

/* `run` is what all the chunks hold, one after another. */
static void fetch_range(parcel *p, struct heading heading, const unsigned char *run, size_t total)
{
    size_t offset = one_in(2) ? 0 : below(total);
    size_t left = one_in(2) ? total - offset : 1 + below(total - offset);
    size_t count = 1 + below(MOST_PIECES);
    struct loan *loan = open_fetch(RANGE_FETCH, p, heading, left + count);
    unsigned char *expected = loan_expect(loan);
    parcel_chunk into[MOST_PIECES] = {0};
    for (size_t i = 0, taken = 0; i < count; taken += into[i++].size) {
        into[i].size = i + 1 == count ? left : below(left + 1);
        left -= into[i].size;
        if (!one_in(8)) {
            into[i].data = loan->bytes + taken + i;
            memcpy(expected + taken + i, run + offset + taken, into[i].size);
        }
    }
    parcel_completion completion = loan_completion(loan);
    parcel_error error;
    int status = parcel_fetch_range(p, offset, into, count, &completion, &error);
    if (status < 0)
        loan_end(loan, status, &error);
}

static void fetch_ranges(parcel *p, struct heading heading, size_t total)
{
    unsigned char *run = allocate(total);
    for (size_t i = 0, at = 0; i < parcel_chunk_count(p); at += parcel_chunks(p)[i++].size)
        letter_chunk(heading, i, run + at, parcel_chunks(p)[i].size);
    for (uint64_t left = 1 + below(3); left > 0; left--)
        fetch_range(p, heading, run, total);
    free(run);
}

void fetch_somehow(parcel *p)
{
    struct heading heading;
    size_t total = 0;
    bool has_bytes = false;
    memcpy(&heading, parcel_body(p), sizeof heading);
    for (size_t i = 0; i < parcel_chunk_count(p); i++) {
        total += parcel_chunks(p)[i].size;
        has_bytes |= parcel_chunks(p)[i].data != NULL;
    }
    if (total == 0)
        return;
    if (has_bytes)
        tally(DELIVERED_CHUNKS);
    else if (one_in(8))
        tally(DECLINED_CHUNKS);
    else if (one_in(2))
        fetch_chunks(p, heading, total);
    else
        fetch_ranges(p, heading, total);
}
