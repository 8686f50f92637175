/* Parses packets, trusting nothing. Each function returns NULL, or a phrase saying
 * what is wrong. */
#pragma once

#include "base/util.h"
#include "wire/format.h"

#include <stdbool.h>
#include <string.h>

/* The records of a packet that have not been read yet. */
struct wire_cursor {
    const unsigned char *at, *end;
};

struct wire_packet {
    struct wire_header header;
    struct wire_cursor records; /* the control messages begin at its end */
};

struct wire_record {
    uint32_t action;
    unsigned flags;
    struct wire_tags tags;
    struct wire_contents contents;
    struct wire_spill spill;
    const unsigned char *bytes; /* the body or the iov list, unless spilled */
    size_t size;
};

struct wire_iov_list {
    const unsigned char *bytes;
    size_t size;
    size_t chunk_count;
    bool is_one_chunk; /* it begins with a struct wire_one_chunk */
};

/* A greeting only names a stream, for a link that is making a connection. */
static inline bool wire_is_greeting(const struct wire_header *header)
{
    return header->window_log2 == 0;
}

static inline const char *wire_parse_packet(const unsigned char *bytes, size_t size,
                                            struct wire_packet *packet)
{
    struct wire_header *header = &packet->header;
    if (size < sizeof *header || size >> WIRE_SIZE_BITS)
        return "a packet of impossible size";
    memcpy(header, bytes, sizeof *header);
    if (header->version != WIRE_VERSION)
        return "a packet of another wire version";
    size_t rest = size - sizeof *header;
    size_t controls = header->control_count * sizeof(struct wire_control);
    if (controls > rest || (header->record_count > 0) != (rest > controls) ||
        (rest > 0) != !!(header->flags & WIRE_NUMBERED))
        return "a packet whose header contradicts its size";
    if ((header->window_log2 < WIRE_MIN_WINDOW_LOG2 ||
         header->window_log2 > WIRE_MAX_WINDOW_LOG2) &&
        !(wire_is_greeting(header) && header->flags == 0))
        return "a window out of range";
    packet->records = (struct wire_cursor){bytes + sizeof *header, bytes + size - controls};
    return NULL;
}

struct wire_control wire_control_at(const unsigned char *controls, unsigned index);

/* Reads the next record, and moves the cursor past it. */
const char *wire_parse_record(struct wire_cursor *cursor, uint64_t max_parcel,
                              struct wire_record *record);

/* Checks every iov, and adds up what is left at the sender. */
const char *wire_check_iov_list(const struct wire_iov_list *iov_list, uint64_t max_parcel,
                                struct wire_remainder *remainder);

/* The iov of the body (piece 0) or of a chunk, in an iov list that has been checked. */
static inline struct wire_iov wire_iov_at(const struct wire_iov_list *iov_list, size_t piece)
{
    struct wire_iov iov = {.address = sizeof(struct wire_one_chunk)};
    if (!iov_list->is_one_chunk || piece > 0) {
        memcpy(&iov, iov_list->bytes + (iov_list->is_one_chunk ? 0 : piece * sizeof iov),
               sizeof iov);
        return iov;
    }
    memcpy(&iov.size, iov_list->bytes + offsetof(struct wire_one_chunk, body_size),
           sizeof iov.size);
    iov.size |= WIRE_EAGER;
    return iov;
}

static inline bool wire_iov_is_eager(struct wire_iov iov)
{
    return iov.size & WIRE_EAGER;
}

static inline size_t wire_iov_size(struct wire_iov iov)
{
    return iov.size & ~WIRE_EAGER;
}

/* The fast path: true if the next record is whole, untagged and has no chunks. Flags make `shape`
 * larger than any packet, so one comparison checks both. */
static inline bool wire_peek_plain(const struct wire_cursor *cursor, struct wire_head *head)
{
    size_t left = (size_t)(cursor->end - cursor->at);
    if (left < sizeof *head)
        return false;
    memcpy(head, cursor->at, sizeof *head);
    return head->shape <= left - sizeof *head;
}

/* The same for a request or reply that has no chunks and wants no control message. `record` gets
 * only what such a one has. */
static inline bool wire_peek_call(const struct wire_cursor *cursor, struct wire_record *record)
{
    struct wire_head head;
    const size_t before_body = sizeof head + sizeof record->tags;
    size_t left = (size_t)(cursor->end - cursor->at);
    if (left < before_body)
        return false;
    memcpy(&head, cursor->at, sizeof head);
    memcpy(&record->tags, cursor->at + sizeof head, sizeof record->tags);
    record->action = head.action;
    record->bytes = cursor->at + before_body;
    record->size = (size_t)head.shape - (WIRE_TAGGED << WIRE_SIZE_BITS) - sizeof record->tags;
    return record->size <= left - before_body && record->tags.call && !record->tags.send;
}

/* The same for a sound WIRE_ONE_CHUNK record. */
static inline bool wire_peek_one_chunk(const struct wire_cursor *cursor, struct wire_record *record,
                                       struct wire_one_chunk *one)
{
    struct wire_head head;
    const size_t before_list = sizeof head + sizeof record->tags;
    size_t left = (size_t)(cursor->end - cursor->at);
    if (left < before_list + sizeof *one)
        return false;
    memcpy(&head, cursor->at, sizeof head);
    memcpy(&record->tags, cursor->at + sizeof head, sizeof record->tags);
    memcpy(one, cursor->at + before_list, sizeof *one);
    record->action = head.action;
    record->bytes = cursor->at + before_list;
    record->size =
        (size_t)head.shape - (WIRE_ONE_CHUNK_FLAGS << WIRE_SIZE_BITS) - sizeof record->tags;
    if (record->size > left - before_list || record->size < sizeof *one ||
        one->body_size > record->size - sizeof *one)
        return false;
    if (!wire_iov_is_eager(one->chunk))
        return one->chunk.size > 0;
    return one->chunk.address % WIRE_ALIGNMENT == 0 && one->chunk.address <= record->size &&
           wire_iov_size(one->chunk) <= record->size - one->chunk.address;
}

/* Moves on from a plain record with this head and padded size, if the next has the same. */
static inline bool wire_skip_to_twin(struct wire_cursor *cursor, struct wire_head head,
                                     size_t stride)
{
    if ((uintptr_t)cursor->at > (uintptr_t)cursor->end - 2 * stride ||
        memcmp(cursor->at + stride, &head, sizeof head) != 0)
        return false;
    cursor->at += stride;
    return true;
}

/* Moves past a record with `size` bytes after its head. A packet's last one may
 * lack its padding. */
static inline void wire_skip(struct wire_cursor *cursor, size_t size)
{
    cursor->at += min_u64(round_up(sizeof(struct wire_head) + size, WIRE_ALIGNMENT),
                          (size_t)(cursor->end - cursor->at));
}
