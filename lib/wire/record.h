/* Plans a parcel's record, writes it, and parses it. It is all inline, so that a caller which knows
 * the shape of its record pays for no other. */
#pragma once

#include "base/copy.h"
#include "link.h"
#include "wire/packet.h"

/* ---- Planning ---- */

/* The record that every parcel can be reduced to. */
enum { WIRE_MIN_RECORD = 96 };

/* A record that is about to be written. The parcel's sizes must add up to less than 2^60. */
struct wire_draft {
    const parcel_message *message;
    parcel_action action;
    unsigned flags;
    uint64_t call;
    size_t size, record_size; /* after its head; and in all */
    size_t eager_chunk;       /* chunks up to this size are in the list */
    bool gathers;             /* the link appends the last piece, from where it lies */
};

/* What a rendezvous leaves at the sender. The plan gives the sizes, and lend.c the places. */
struct wire_leftovers {
    size_t count;            /* of pieces */
    struct wire_iov *pieces; /* in order */
    struct wire_spill spill; /* whose remainder is set even if nothing is spilled */
    struct wire_validity validity;
};

/* A parcel's pieces are its body, which is piece 0, and then its chunks. */
static inline struct link_piece wire_piece(const parcel_message *message, size_t piece)
{
    if (piece == 0)
        return (struct link_piece){without_const(message->body), message->body_size, NULL};
    return (struct link_piece){message->chunks[piece - 1].data, message->chunks[piece - 1].size,
                               NULL};
}

static inline bool wire_piece_stays(const struct wire_draft *draft, size_t piece, size_t size)
{
    return piece == 0 ? draft->flags & WIRE_SPILLED && size > 0 : size > draft->eager_chunk;
}

static inline size_t wire_table_size(size_t chunk_count)
{
    return wire_padded(chunk_count * sizeof(uint64_t));
}

/* Of the body and the list. The last piece has no padding. */
static IN_LINE size_t wire_contents_size(const struct wire_draft *draft)
{
    const parcel_message *message = draft->message;
    size_t size = message->body_size + wire_table_size(message->chunk_count);
    for (size_t i = 0; i < message->chunk_count; i++)
        size = wire_padded(size) + (message->chunks[i].size > draft->eager_chunk
                                        ? WIRE_ALIGNMENT
                                        : message->chunks[i].size);
    return size;
}

static IN_LINE void wire_set_size(struct wire_draft *draft, size_t contents)
{
    draft->size = wire_preamble_size(draft->flags) + contents;
    draft->record_size = wire_record_size(draft->size);
}

/* With all of the parcel in it, however large that makes it. */
static IN_LINE struct wire_draft
wire_plan_eager(const parcel_message *message, parcel_action action, uint64_t call, bool wants_ack)
{
    unsigned flags = wants_ack                          ? WIRE_TAGGED | WIRE_COUNTED
                     : call || message->chunk_count > 0 ? WIRE_TAGGED
                                                        : 0;
    struct wire_draft draft = {message, action, flags, call, .eager_chunk = SIZE_MAX};
    wire_set_size(&draft, wire_contents_size(&draft));
    return draft;
}

/* Brings a record down to `most` bytes. Chunks above `small_chunk` stay behind first, since a
 * handler that fetches cannot start without the body. */
static inline struct wire_leftovers wire_plan_rendezvous(struct wire_draft *draft, size_t most,
                                                         size_t small_chunk, bool tells_validity)
{
    const parcel_message *message = draft->message;
    struct wire_leftovers left = {0};
    draft->flags = WIRE_TAGGED | (tells_validity ? WIRE_VALIDITY : 0U);
    draft->eager_chunk = small_chunk;
    size_t contents = wire_contents_size(draft);
    wire_set_size(draft, contents);
    if (draft->record_size > most) {
        draft->flags |= WIRE_SPILLED;
        wire_set_size(draft, sizeof(struct wire_spill));
        left.count = message->body_size > 0;
        left.spill.list.size = contents - min_u64(contents, wire_padded(message->body_size));
    }
    for (size_t i = 0; i < message->chunk_count; i++)
        if (message->chunks[i].size > small_chunk) {
            left.count++;
            left.spill.remainder += wire_padded(message->chunks[i].size);
        }
    return left;
}

/* ---- Writing ---- */

/* Words are stored straight from registers. A struct that was put together in memory would have to
 * be loaded again, and that waits for every earlier store, such as one to a peer's cache. */
static inline unsigned char *wire_put(unsigned char *at, uint64_t word)
{
    memcpy(at, &word, sizeof word);
    return at + sizeof word;
}

/* Padding is zeroed, so that no old bytes of the buffer reach the peer. */
static IN_LINE unsigned char *wire_pad(unsigned char *at, size_t size)
{
    if (size == sizeof(uint64_t))
        wire_put(at, 0);
    else if (size > 0)
        memset(at, 0, size);
    return at + size;
}

static IN_LINE unsigned char *wire_put_head(unsigned char *at, parcel_action action, size_t size,
                                            unsigned flags)
{
    return wire_put(at, action | (uint64_t)(size | flags << WIRE_SIZE_BITS) << 32);
}

/* `link` is NULL unless the room is from its `reserve`. */
static IN_LINE unsigned char *wire_put_piece(unsigned char *at, const void *data, size_t size,
                                             struct link *link)
{
    if (size >= KIB && link && link->methods->fill)
        link->methods->fill(link, at, data, size);
    else if (size > 0)
        copy_chunk(at, data, size);
    return at + size;
}

/* For a parcel that has chunks. `staying` has the places of those that stay, and is NULL if none.
 */
static IN_LINE unsigned char *wire_put_list(unsigned char *table, const struct wire_draft *draft,
                                            const struct wire_iov *staying, struct link *link)
{
    const parcel_chunk *chunk = draft->message->chunks;
    const parcel_chunk *last = chunk + draft->message->chunk_count - 1;
    unsigned char *at = table + wire_table_size(draft->message->chunk_count);
    wire_put(at - sizeof(uint64_t), 0);
    for (;; chunk++) {
        size_t size = chunk->size;
        bool stays = staying && size > draft->eager_chunk;
        table = wire_put(table, stays ? size : size | WIRE_EAGER);
        if (stays) {
            at = wire_put(wire_put(at, staying->address), staying->key);
            staying++;
        } else if (chunk < last || !draft->gathers) {
            at = wire_put_piece(at, chunk->data, size, link);
        }
        if (chunk == last)
            return at;
        at = wire_pad(at, stays ? 0 : -size % WIRE_ALIGNMENT);
    }
}

/* Writes at most draft->record_size bytes, and returns how many. A gathered piece must follow them
 * directly, and ends the packet's records. `left` is NULL for an eager one. */
static IN_LINE size_t wire_write_record(unsigned char *record, const struct wire_draft *draft,
                                        const struct wire_leftovers *left, struct link *link)
{
    const parcel_message *message = draft->message;
    bool is_spilled = left && draft->flags & WIRE_SPILLED;
    uint64_t body_size = is_spilled ? 0 : message->body_size;
    unsigned char *at = wire_put_head(record, draft->action, draft->size, draft->flags);
    if (draft->flags & WIRE_TAGGED)
        at = wire_put(wire_put(at, draft->call), message->chunk_count | body_size << 32);
    if (left && draft->flags & WIRE_VALIDITY)
        at = wire_put(wire_put(at, left->validity.address), left->validity.key);
    if (is_spilled)
        at = mempcpy(at, &left->spill, sizeof left->spill);
    else if (!draft->gathers || message->chunk_count > 0)
        at = wire_put_piece(at, message->body, body_size, link);
    if (!is_spilled && message->chunk_count > 0)
        at = wire_put_list(wire_pad(at, -body_size % WIRE_ALIGNMENT), draft,
                           left ? left->pieces : NULL, link);
    if (!draft->gathers)
        at = wire_pad(at, (size_t)(record + draft->record_size - at));
    return (size_t)(at - record);
}

static inline size_t wire_short_size(uint64_t call, size_t body_size)
{
    return wire_record_size((call ? sizeof(struct wire_tags) : 0) + body_size);
}

/* The same record as that would make of a body that is copied, with no call for a few words. */
static IN_LINE void wire_write_short(unsigned char *record, parcel_action action, uint64_t call,
                                     const void *body, size_t size, struct link *link)
{
    memset(record + wire_short_size(call, size) - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    unsigned char *at =
        call ? wire_put_head(record, action, sizeof(struct wire_tags) + size, WIRE_TAGGED)
             : wire_put_head(record, action, size, 0);
    if (call)
        at = wire_put(wire_put(at, call), (uint64_t)size << 32);
    if (is_a_few_words(size))
        copy_small(at, body, size);
    else
        wire_put_piece(at, body, size, link);
}

/* ---- Parsing, which trusts nothing. A flaw is NULL, or a phrase that says what is wrong ---- */

/* The records of a packet that have not been read yet. The last may lack its padding. */
struct wire_cursor {
    const unsigned char *at, *end;
};

struct wire_record {
    const unsigned char *body; /* which the list follows. Neither is here yet if they are spilled */
    size_t body_size;
    parcel_action action;
    uint32_t flags, chunk_count;
    uint64_t call;
    size_t size;             /* of the body and the list */
    struct wire_spill spill; /* has only its remainder, unless they are spilled */
};

#define WIRE_CUT_SHORT "a record cut short"
#define WIRE_TOO_LARGE "a parcel above max_parcel"

static inline uint64_t wire_get(const unsigned char *at)
{
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* Whether the next record is whole and has no flags, which would make `shape` too large. */
static inline bool wire_peek_plain(const struct wire_cursor *cursor, struct wire_head *head)
{
    ptrdiff_t left = cursor->end - cursor->at - (ptrdiff_t)sizeof *head;
    if (left < 0)
        return false;
    memcpy(head, cursor->at, sizeof *head);
    return head->shape <= left;
}

/* A spill's sizes decide an allocation before its list is seen, so they are bounded here. */
static inline const char *wire_parse_spill(struct wire_record *record, uint64_t max_parcel)
{
    struct wire_spill *spill = &record->spill;
    if (record->size != sizeof *spill)
        return WIRE_CUT_SHORT;
    memcpy(spill, record->body, sizeof *spill);
    uint64_t most = max_parcel + 3 * (uint64_t)record->chunk_count * WIRE_ALIGNMENT;
    if (spill->body.size > max_parcel || spill->list.size > most || spill->remainder > most ||
        spill->body.size + spill->list.size + spill->remainder > most)
        return WIRE_TOO_LARGE;
    record->body_size = spill->body.size;
    record->size = wire_padded(spill->body.size) + spill->list.size;
    return record->size == 0 ? "a spill of nothing" : NULL;
}

/* Moves the cursor on, and sets *validity if the record has one. wire_parse_list must follow. */
static IN_LINE const char *wire_parse_record(struct wire_cursor *cursor, uint64_t max_parcel,
                                             struct wire_record *record,
                                             struct wire_validity *validity)
{
    const unsigned rendezvous = WIRE_SPILLED | WIRE_VALIDITY;
    const unsigned char *at = cursor->at + sizeof(struct wire_head);
    uint64_t head = at <= cursor->end ? wire_get(cursor->at) : 0;
    unsigned flags = (unsigned)(head >> 32 >> WIRE_SIZE_BITS);
    size_t size = head >> 32 & ((1U << WIRE_SIZE_BITS) - 1);
    size_t preamble = wire_preamble_size(flags);
    if (unlikely((ptrdiff_t)size > cursor->end - at || size < preamble))
        return WIRE_CUT_SHORT;
    if (unlikely(flags > (WIRE_TAGGED | WIRE_COUNTED) ? (flags & ~rendezvous) != WIRE_TAGGED
                                                      : flags == WIRE_COUNTED))
        return "a record of unknown shape";
    uint64_t counts = likely(flags) ? wire_get(at + sizeof(uint64_t)) : size << 32;
    cursor->at += wire_record_size(size);
    record->action = (parcel_action)head;
    record->flags = flags;
    record->call = likely(flags) ? wire_get(at) : 0;
    record->chunk_count = (uint32_t)counts;
    record->body = at + preamble;
    record->body_size = counts >> 32;
    record->size = size - preamble;
    record->spill.remainder = 0;
    if (unlikely(flags & WIRE_VALIDITY))
        memcpy(validity, at + sizeof(struct wire_tags), sizeof *validity);
    const char *flaw = unlikely(flags & WIRE_SPILLED) ? wire_parse_spill(record, max_parcel) : NULL;
    if (unlikely(flaw || record->body_size > max_parcel))
        return flaw ? flaw : WIRE_TOO_LARGE;
    if (unlikely(record->body_size + record->chunk_count * sizeof(uint64_t) > record->size))
        return WIRE_CUT_SHORT;
    return unlikely(record->chunk_count > WIRE_MAX_CHUNKS) ? "too many chunks" : NULL;
}

/* One entry of a list that has been checked. */
struct wire_chunk {
    size_t size;
    const unsigned char *bytes; /* NULL if they stay at the sender */
    uint64_t address, key;
};

struct wire_list {
    const unsigned char *size, *bytes; /* of the next chunk */
};

/* `body` is the record's, or wherever else its list lies behind that. */
static inline struct wire_list wire_list_of(const struct wire_record *record,
                                            const unsigned char *body)
{
    const unsigned char *table = body + wire_padded(record->body_size);
    return (struct wire_list){table, table + wire_table_size(record->chunk_count)};
}

static IN_LINE struct wire_chunk wire_next_chunk(struct wire_list *list)
{
    const unsigned char *at = list->bytes;
    uint64_t size = wire_get(list->size);
    list->size += sizeof size;
    list->bytes += size & WIRE_EAGER ? wire_padded(size - WIRE_EAGER) : WIRE_ALIGNMENT;
    return size & WIRE_EAGER
               ? (struct wire_chunk){size - WIRE_EAGER, at, 0, 0}
               : (struct wire_chunk){size, NULL, wire_get(at), wire_get(at + sizeof size)};
}

/* A place in a parcel's chunks, taken as one run of bytes. */
struct wire_position {
    struct wire_chunk chunk;
    struct wire_list rest;
    size_t skipped; /* from the start of that chunk */
};

/* Moves over the part of one chunk that comes next, up to `most` bytes, and returns it. */
static inline struct wire_chunk wire_next_part(struct wire_position *at, size_t most)
{
    while (at->skipped >= at->chunk.size) {
        at->skipped -= at->chunk.size;
        at->chunk = wire_next_chunk(&at->rest);
    }
    struct wire_chunk part = {min_u64(most, at->chunk.size - at->skipped),
                              at->chunk.bytes ? at->chunk.bytes + at->skipped : NULL,
                              at->chunk.address + at->skipped, at->chunk.key};
    at->skipped += part.size;
    return part;
}

/* Checks the list, and fills in `chunks`: their sizes, and if it `shows_bytes` those that are here.
 * It sets the remainder, or checks that of a spill. */
static IN_LINE const char *wire_parse_list(struct wire_record *record, uint64_t max_parcel,
                                           parcel_chunk *chunks, bool shows_bytes)
{
    uint64_t allowed = max_parcel - record->body_size;
    uint64_t remainder = 0;
    size_t table = wire_padded(record->body_size);
    size_t start = table + wire_table_size(record->chunk_count);
    if (unlikely(start > record->size) && record->chunk_count > 0)
        return WIRE_CUT_SHORT;
    for (size_t i = 0; i < record->chunk_count; i++) {
        uint64_t word = wire_get(record->body + table + i * sizeof word);
        size_t size = word & ~WIRE_EAGER;
        size_t end = start + (word & WIRE_EAGER ? size : WIRE_ALIGNMENT);
        if (unlikely(size > allowed || end > record->size || word == 0))
            return size > allowed ? WIRE_TOO_LARGE : WIRE_CUT_SHORT;
        allowed -= size;
        remainder += word & WIRE_EAGER ? 0 : wire_padded(size);
        chunks[i] =
            parcel_chunk_of(shows_bytes && word & WIRE_EAGER ? record->body + start : NULL, size);
        start = wire_padded(end);
    }
    if (record->flags & WIRE_SPILLED ? remainder != record->spill.remainder
                                     : remainder > 0 && record->flags & WIRE_COUNTED)
        return "a list that contradicts its record";
    record->spill.remainder = remainder;
    return NULL;
}
