/* Decides which of a parcel's bytes go eagerly in its record, writes the record, and parses it. */
#include "core/record.h"

/* ---- Planning ---- */

static inline size_t table_size(size_t chunk_count)
{
    return wire_padded((1 + chunk_count) * sizeof(struct wire_iov));
}

/* The bytes between a record's head and its body, iov list or spill. */
static inline size_t preamble_size(unsigned flags)
{
    return (flags & WIRE_TAGGED ? sizeof(struct wire_tags) : 0) +
           (flags & WIRE_VALIDITY ? sizeof(struct wire_validity) : 0);
}

/* Returns whether the record fits. */
static inline bool plan_iov_list(struct wire_draft *draft, const struct wire_limits *limits,
                                 bool body_is_eager, size_t eager_chunk)
{
    const parcel_message *message = draft->message;
    size_t eager = body_is_eager ? wire_padded(message->body_size) : 0;
    size_t remote = 0;
    size_t remote_count = !body_is_eager;
    for (size_t chunk = 0; chunk < message->chunk_count; chunk++) {
        size_t size = message->chunks[chunk].size;
        *(size <= eager_chunk ? &eager : &remote) += wire_padded(size);
        remote_count += size > eager_chunk;
    }
    draft->flags = WIRE_TAGGED | WIRE_IOV_LIST |
                   (remote_count > 0 && limits->must_tell_validity ? WIRE_VALIDITY : 0U);
    draft->body_is_eager = body_is_eager;
    draft->eager_chunk = eager_chunk;
    draft->remote_count = remote_count;
    draft->remainder =
        (struct wire_remainder){body_is_eager ? 0 : wire_padded(message->body_size), remote};
    draft->iov_list_size = table_size(message->chunk_count) + eager;
    draft->record_size = wire_record_size(preamble_size(draft->flags) + draft->iov_list_size);
    return draft->record_size <= limits->record;
}

static inline bool plan_body_alone(struct wire_draft *draft, const struct wire_limits *limits,
                                   bool is_tagged)
{
    draft->flags = is_tagged ? WIRE_TAGGED : 0;
    draft->body_is_eager = true;
    draft->remote_count = 0;
    draft->record_size = wire_record_size(preamble_size(draft->flags) + draft->message->body_size);
    return draft->record_size <= limits->record;
}

/* Large chunks stay behind first, since a handler that fetches cannot start without the body. */
static void plan_rendezvous(struct wire_draft *draft, const struct wire_limits *limits)
{
    size_t body_size = draft->message->body_size;
    if (plan_iov_list(draft, limits, true, limits->small_chunk) ||
        (body_size > 0 && plan_iov_list(draft, limits, false, limits->small_chunk)))
        return;
    plan_iov_list(draft, limits, body_size <= limits->record, limits->small_chunk);
    draft->flags |= WIRE_SPILLED | (limits->must_tell_validity ? WIRE_VALIDITY : 0U);
    draft->record_size = wire_record_size(preamble_size(draft->flags) + sizeof(struct wire_spill));
}

void wire_plan(struct wire_draft *draft, bool wants_ack, const struct wire_limits *limits)
{
    draft->gathered = WIRE_NO_PIECE;
    if (draft->message->chunk_count > 0 ? plan_iov_list(draft, limits, true, SIZE_MAX)
                                        : plan_body_alone(draft, limits, wants_ack || draft->call))
        draft->flags |= wants_ack ? WIRE_COUNTED : 0U;
    else
        plan_rendezvous(draft, limits);
}

size_t wire_gather_candidate(const struct wire_draft *draft, size_t smallest)
{
    size_t best = WIRE_NO_PIECE;
    size_t best_size = smallest - 1;
    for (size_t piece = 0; piece <= draft->message->chunk_count && !(draft->flags & WIRE_SPILLED);
         piece++) {
        size_t size = wire_piece(draft->message, piece).size;
        if (size > best_size && wire_piece_is_eager(draft, piece, size)) {
            best = piece;
            best_size = size;
        }
    }
    return best;
}

/* ---- Writing ---- */

/* Copies a piece, and zeroes what follows it up to `padded_size`. */
static inline unsigned char *put_piece(unsigned char *at, parcel_chunk piece, size_t padded_size,
                                       struct link *link, uint64_t to)
{
    if (padded_size > piece.size && padded_size >= WIRE_ALIGNMENT)
        memset(at + padded_size - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    else if (padded_size > piece.size)
        wire_put(at, 0);
    if (piece.size >= KIB && link && link->methods->fill)
        link->methods->fill(link, to, at, piece.data, piece.size);
    else if (piece.size > 0)
        copy_chunk(at, piece.data, piece.size);

    return at + padded_size;
}

static inline unsigned char *put_iov(unsigned char *at, uint64_t size, uint64_t address,
                                     uint64_t key)
{
    return wire_put(wire_put(wire_put(at, size), address), key);
}

static inline unsigned char *put_iov_list(unsigned char *iov_list, const struct wire_draft *draft,
                                          struct link *link, uint64_t to)
{
    const parcel_message *message = draft->message;
    const struct wire_iov *remote = draft->remote;
    unsigned char *entry = iov_list;
    unsigned char *at = iov_list + table_size(message->chunk_count);
    wire_put(at - sizeof(uint64_t), 0);
    for (size_t piece = 0; piece <= message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        size_t padded = wire_padded(bytes.size);
        if (!wire_piece_is_eager(draft, piece, bytes.size)) {
            entry = put_iov(entry, remote->size, remote->address, remote->key);
            remote++;
        } else if (piece == draft->gathered) {
            entry = put_iov(entry, bytes.size | WIRE_EAGER, draft->iov_list_size - padded, 0);
        } else {
            entry = put_iov(entry, bytes.size | WIRE_EAGER, (uint64_t)(at - iov_list), 0);
            at = padded > 0 ? put_piece(at, bytes, padded, link, to) : at;
        }
    }
    return at;
}

void wire_write_iov_list(unsigned char *iov_list, const struct wire_draft *draft)
{
    put_iov_list(iov_list, draft, NULL, 0);
}

/* The bytes after the head. It does not count the padding of a piece that is gathered. */
static inline size_t size_in_head(const struct wire_draft *draft)
{
    size_t preamble = preamble_size(draft->flags);
    if (!(draft->flags & WIRE_IOV_LIST))
        return preamble + draft->message->body_size;
    if (unlikely(draft->flags & WIRE_SPILLED))
        return preamble + sizeof(struct wire_spill);
    size_t gathered =
        draft->gathered == WIRE_NO_PIECE ? 0 : wire_piece(draft->message, draft->gathered).size;
    return preamble + draft->iov_list_size - (wire_padded(gathered) - gathered);
}

/* It goes from front to back, since the far end may be reading ahead. */
size_t wire_write_record(unsigned char *record, const struct wire_draft *draft, struct link *link,
                         uint64_t to)
{
    const parcel_message *message = draft->message;
    unsigned char *end = record + draft->record_size;
    unsigned char *at = wire_put_head(record, draft->action, size_in_head(draft), draft->flags);
    if (draft->flags & WIRE_TAGGED)
        at = wire_put(wire_put(at, draft->call), message->chunk_count);
    if (unlikely(draft->flags & WIRE_VALIDITY))
        at = wire_put(wire_put(at, draft->validity.address), draft->validity.key);
    if (unlikely(draft->flags & WIRE_SPILLED))
        at = mempcpy(at, &(struct wire_spill){draft->spilled, draft->remainder},
                     sizeof(struct wire_spill));
    else if (draft->flags & WIRE_IOV_LIST)
        at = put_iov_list(at, draft, link, to);
    else if (draft->gathered == WIRE_NO_PIECE)
        at = put_piece(at, wire_piece(message, 0), (size_t)(end - at), link, to);
    if (draft->gathered == WIRE_NO_PIECE && at < end) /* an iov list ends half way to a head */
        at = wire_put(at, 0);
    return (size_t)(at - record);
}

/* ---- Parsing ---- */

static const char too_large[] = "a parcel above max_parcel";
static const char too_short[] = "more chunks than the iov list holds";

/* Moves the first `size` bytes of the record into `part`, if they are there. */
static inline bool take(struct wire_record *record, void *part, size_t size)
{
    if (record->size < size)
        return false;
    memcpy(part, record->bytes, size);
    record->bytes += size;
    record->size -= size;
    return true;
}

/* Checks every iov, and adds up what is left at the sender. */
static inline const char *check_iov_list(const struct wire_record *record, uint64_t allowed,
                                         struct wire_remainder *remainder)
{
    if ((1 + record->tags.chunk_count) * sizeof(struct wire_iov) > record->size)
        return too_short;
    for (size_t piece = 0; piece <= record->tags.chunk_count; piece++) {
        struct wire_iov iov = wire_iov_at(record, piece);
        size_t size = wire_iov_size(iov);
        if (size > allowed)
            return too_large;
        allowed -= size;
        if (!wire_iov_is_eager(iov) && size == 0)
            return "an empty piece to be read";
        if (!wire_iov_is_eager(iov))
            *(piece == 0 ? &remainder->body : &remainder->chunks) += wire_padded(size);
        else if (iov.address % WIRE_ALIGNMENT || iov.address > record->size ||
                 size > record->size - iov.address)
            return "a piece outside its iov list";
    }
    return NULL;
}

/* A spill's sizes decide an allocation before the iov list is seen, so they are bounded here. */
static const char *check_spill(const struct wire_record *record, uint64_t max_parcel)
{
    const struct wire_spill *spill = &record->spill;
    uint64_t pieces = record->tags.chunk_count + 1;
    uint64_t most = max_parcel + (pieces + 1) * (sizeof(struct wire_iov) + WIRE_ALIGNMENT);
    if (spill->iov_list.size > most || spill->remainder.body > most ||
        spill->remainder.chunks > most ||
        spill->iov_list.size + spill->remainder.body + spill->remainder.chunks > most)
        return too_large;
    return spill->iov_list.size < pieces * sizeof(struct wire_iov) ? too_short : NULL;
}

const char *wire_check_spilled(const struct wire_record *record, uint64_t max_parcel)
{
    struct wire_remainder found = {0};
    const char *flaw = check_iov_list(record, max_parcel, &found);
    if (!flaw && memcmp(&found, &record->spill.remainder, sizeof found) != 0)
        flaw = "an iov list that contradicts its record";
    return flaw;
}

static inline bool flags_make_sense(unsigned flags)
{
    const unsigned rendezvous = WIRE_SPILLED | WIRE_VALIDITY;
    return flags == 0 ||
           (flags | WIRE_COUNTED | WIRE_IOV_LIST) == (WIRE_TAGGED | WIRE_COUNTED | WIRE_IOV_LIST) ||
           (flags | rendezvous) == (WIRE_TAGGED | WIRE_IOV_LIST | rendezvous);
}

const char *wire_parse_record(struct wire_cursor *cursor, uint64_t max_parcel,
                              struct wire_record *record, struct wire_validity *validity)
{
    static const char cut_short[] = "a record cut short";
    struct wire_head head;
    *record = (struct wire_record){.bytes = cursor->at, .size = (size_t)(cursor->end - cursor->at)};
    if (!take(record, &head, sizeof head))
        return cut_short;
    size_t size = head.shape & ((1U << WIRE_SIZE_BITS) - 1);
    unsigned flags = head.shape >> WIRE_SIZE_BITS;
    if (size > record->size)
        return cut_short;
    if (!flags_make_sense(flags))
        return "a record of unknown shape";
    record->action = head.action;
    record->flags = flags;
    record->size = size;
    cursor->at += wire_record_size(size);
    if ((flags & WIRE_TAGGED && !take(record, &record->tags, sizeof record->tags)) ||
        (flags & WIRE_VALIDITY && !take(record, validity, sizeof *validity)) ||
        (flags & WIRE_SPILLED && !take(record, &record->spill, sizeof record->spill)))
        return cut_short;
    if (record->tags.chunk_count > (flags & WIRE_IOV_LIST ? WIRE_MAX_CHUNKS : 0))
        return "too many chunks";
    if (!(flags & WIRE_IOV_LIST))
        return record->size > max_parcel ? too_large : NULL;
    if (flags & WIRE_SPILLED)
        return check_spill(record, max_parcel);
    struct wire_remainder *remainder = &record->spill.remainder;
    const char *flaw = check_iov_list(record, max_parcel, remainder);
    return flags & WIRE_COUNTED && remainder->body | remainder->chunks
               ? "a parcel that wants two acks"
               : flaw;
}
