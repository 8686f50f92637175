/* Checks each length of a packet against the bytes really there, and against the stated limits. */
#include "wire/parse.h"

static const char too_large[] = "a parcel above max_parcel";

struct wire_control wire_control_at(const unsigned char *controls, unsigned index)
{
    struct wire_control control;
    memcpy(&control, controls + index * sizeof control, sizeof control);
    return control;
}

/* Moves the first `size` bytes of the record into `part`, if they are there. */
static bool take(struct wire_record *record, void *part, size_t size)
{
    if (record->size < size)
        return false;
    memcpy(part, record->bytes, size);
    record->bytes += size;
    record->size -= size;
    return true;
}

/* A spill's sizes decide an allocation before the iov list is seen, so they are bounded here. */
static const char *check_spill(const struct wire_record *record, uint64_t max_parcel)
{
    const struct wire_spill *spill = &record->spill;
    uint64_t pieces = record->contents.chunk_count + 1;
    uint64_t most = max_parcel + (pieces + 1) * (sizeof(struct wire_iov) + WIRE_ALIGNMENT);
    if (spill->iov_list.size > most || spill->remainder.body > most ||
        spill->remainder.chunks > most ||
        spill->iov_list.size + spill->remainder.body + spill->remainder.chunks > most)
        return too_large;
    if (spill->iov_list.size < pieces * sizeof(struct wire_iov))
        return "more chunks than the iov list holds";
    return record->tags.send ? NULL : "a spilled parcel with no id";
}

static bool flags_make_sense(unsigned flags)
{
    return flags <= (WIRE_TAGGED | WIRE_IOV_LIST) || flags == WIRE_ONE_CHUNK_FLAGS ||
           flags == (WIRE_TAGGED | WIRE_IOV_LIST | WIRE_SPILLED);
}

const char *wire_parse_record(struct wire_cursor *cursor, uint64_t max_parcel,
                              struct wire_record *record)
{
    static const char cut_short[] = "a record cut short";
    struct wire_head head;
    *record = (struct wire_record){.bytes = cursor->at, .size = (size_t)(cursor->end - cursor->at)};
    if (!take(record, &head, sizeof head))
        return cut_short;
    size_t size = head.shape & ((1U << WIRE_SIZE_BITS) - 1);
    if (size > record->size)
        return cut_short;
    record->size = size;
    record->action = head.action;
    record->flags = head.shape >> WIRE_SIZE_BITS;
    if (record->flags & WIRE_OPTIONAL) {
        wire_skip(cursor, size);
        return NULL;
    }
    if (!flags_make_sense(record->flags))
        return "a record of unknown shape";
    if ((record->flags & WIRE_TAGGED && !take(record, &record->tags, sizeof record->tags)) ||
        ((record->flags & (WIRE_IOV_LIST | WIRE_ONE_CHUNK)) == WIRE_IOV_LIST &&
         !take(record, &record->contents, sizeof record->contents)) ||
        (record->flags & WIRE_SPILLED && !take(record, &record->spill, sizeof record->spill)))
        return cut_short;
    if (record->flags & WIRE_ONE_CHUNK)
        record->contents.chunk_count = 1;
    if (record->contents.chunk_count > WIRE_MAX_CHUNKS)
        return "too many chunks";
    if (!(record->flags & WIRE_IOV_LIST) && record->size > max_parcel)
        return too_large;
    wire_skip(cursor, size);
    return record->flags & WIRE_SPILLED ? check_spill(record, max_parcel) : NULL;
}

const char *wire_check_iov_list(const struct wire_iov_list *iov_list, uint64_t max_parcel,
                                struct wire_remainder *remainder)
{
    *remainder = (struct wire_remainder){0};
    if (iov_list->is_one_chunk ? iov_list->size < sizeof(struct wire_one_chunk)
                               : iov_list->chunk_count >= iov_list->size / sizeof(struct wire_iov))
        return "more chunks than the iov list holds";
    uint64_t allowed = max_parcel;
    for (size_t piece = 0; piece <= iov_list->chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(iov_list, piece);
        size_t size = wire_iov_size(iov);
        if (size > allowed)
            return too_large;
        allowed -= size;
        if (!wire_iov_is_eager(iov) && size == 0)
            return "an empty piece to be read";
        if (!wire_iov_is_eager(iov))
            *(piece == 0 ? &remainder->body : &remainder->chunks) += round_up(size, WIRE_ALIGNMENT);
        else if (iov.address % WIRE_ALIGNMENT || iov.address > iov_list->size ||
                 size > iov_list->size - iov.address)
            return "a piece outside its iov list";
    }
    return NULL;
}
