/* Checks each length of a packet against the bytes really there, and against the stated limits. */
#include "wire/parse.h"

static const char too_large[] = "a parcel above max_parcel";

struct wire_note wire_note_at(const struct wire_packet *packet, unsigned index)
{
    struct wire_note note;
    memcpy(&note, packet->records.end + index * sizeof note, sizeof note);
    return note;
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

/* A spill's sizes decide an allocation before the manifest is seen, so they are bounded here. */
static const char *check_spill(const struct wire_record *record, uint64_t max_parcel)
{
    const struct wire_spill *spill = &record->spill;
    uint64_t pieces = record->contents.chunk_count + 1;
    uint64_t most = max_parcel + (pieces + 1) * (sizeof(struct wire_extent) + WIRE_ALIGNMENT);
    if (spill->manifest.size > most || spill->remainder.body > most ||
        spill->remainder.chunks > most ||
        spill->manifest.size + spill->remainder.body + spill->remainder.chunks > most)
        return too_large;
    if (spill->manifest.size < pieces * sizeof(struct wire_extent))
        return "more chunks than the manifest holds";
    return record->tags.send ? NULL : "a spilled parcel with no id";
}

static bool flags_make_sense(unsigned flags)
{
    return flags <= (WIRE_TAGGED | WIRE_MANIFEST) ||
           flags == (WIRE_TAGGED | WIRE_MANIFEST | WIRE_SPILLED);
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
    if (!flags_make_sense(record->flags))
        return "a record of unknown shape";
    if ((record->flags & WIRE_TAGGED && !take(record, &record->tags, sizeof record->tags)) ||
        (record->flags & WIRE_MANIFEST &&
         !take(record, &record->contents, sizeof record->contents)) ||
        (record->flags & WIRE_SPILLED && !take(record, &record->spill, sizeof record->spill)))
        return cut_short;
    if (record->contents.chunk_count > WIRE_MAX_CHUNKS)
        return "too many chunks";
    if (!(record->flags & WIRE_MANIFEST) && record->size > max_parcel)
        return too_large;
    wire_skip(cursor, size);
    return record->flags & WIRE_SPILLED ? check_spill(record, max_parcel) : NULL;
}

const char *wire_check_manifest(const struct wire_manifest *manifest, uint64_t max_parcel,
                                struct wire_remainder *remainder)
{
    *remainder = (struct wire_remainder){0};
    if (manifest->chunk_count >= manifest->size / sizeof(struct wire_extent))
        return "more chunks than the manifest holds";
    uint64_t allowed = max_parcel;
    for (size_t piece = 0; piece <= manifest->chunk_count; piece++) {
        struct wire_extent extent = wire_extent_at(manifest, piece);
        size_t size = wire_extent_size(extent);
        if (size > allowed)
            return too_large;
        allowed -= size;
        if (!wire_extent_rides(extent) && size == 0)
            return "an empty piece to be read";
        if (!wire_extent_rides(extent))
            *(piece == 0 ? &remainder->body : &remainder->chunks) += round_up(size, WIRE_ALIGNMENT);
        else if (extent.address % WIRE_ALIGNMENT || extent.address > manifest->size ||
                 size > manifest->size - extent.address)
            return "a piece outside its manifest";
    }
    return NULL;
}
