/* Sizes a parcel's record and lays it out. The fit check and the writer share one plan. */
#pragma once

#include "base/copy.h"
#include "base/util.h"
#include "wire/format.h"

#include <parcel/parcel.h>
#include <string.h>

/* A parcel's pieces are its body (piece 0) and then its chunks. */
#define WIRE_NO_PIECE SIZE_MAX

/* The record that every parcel can be reduced to. */
#define WIRE_MIN_RECORD                                                                            \
    (sizeof(struct wire_head) + sizeof(struct wire_tags) + sizeof(struct wire_contents) +          \
     sizeof(struct wire_spill))

struct wire_limits {
    size_t record;      /* the largest record: a multiple of 16, and at least WIRE_MIN_RECORD */
    size_t small_chunk; /* when not everything fits, chunks up to this size still go eagerly */
    size_t piece;       /* a larger piece stays behind even if it fits; at least small_chunk */
};

struct wire_plan {
    unsigned flags;       /* enum wire_record_flag */
    size_t record_size;   /* padded */
    size_t iov_list_size; /* padded */
    bool body_is_eager;
    size_t eager_chunk;  /* chunks up to this size go eagerly */
    size_t remote_count; /* pieces left at the sender */
    struct wire_remainder remainder;
    size_t gathered; /* a piece that the link appends from the caller's memory, or WIRE_NO_PIECE */
};

/* What the sender has arranged for a plan. */
struct wire_arrangement {
    struct wire_tags tags;
    struct wire_validity validity;
    const struct wire_iov *remote; /* one for each piece left at the sender, in order */
    struct wire_iov iov_list;      /* where a spilled iov list can be read */
};

static inline parcel_chunk wire_piece(const parcel_message *message, size_t piece)
{
    if (piece == 0)
        return (parcel_chunk){.data = without_const(message->body), .size = message->body_size};
    return message->chunks[piece - 1];
}

static inline bool wire_piece_is_eager(const struct wire_plan *plan, size_t piece, size_t size)
{
    return piece == 0 ? plan->body_is_eager : size <= plan->eager_chunk;
}

static inline size_t wire_plain_size(size_t body_size)
{
    return round_up(sizeof(struct wire_head) + body_size, WIRE_ALIGNMENT);
}

/* A header as whole words: a link that reads one back would have to wait for stores to its parts.
 */
struct wire_words {
    uint64_t first, token, last;
};

static inline struct wire_words wire_words_of(struct wire_header header)
{
    return (struct wire_words){
        (uint64_t)header.version | (uint64_t)header.flags << 8 |
            (uint64_t)header.window_log2 << 11 | (uint64_t)header.control_count << 16 |
            (uint64_t)header.channel << 23 | (uint64_t)header.sequence << 32 |
            (uint64_t)header.received << 48,
        header.token,
        (uint64_t)header.source | (uint64_t)header.limit << 24 |
            (uint64_t)header.record_count << 48};
}

/* `fixed` has the fields that never change on a stream, and `rest` the others. */
static inline void wire_write_header(unsigned char *packet, const struct wire_words *fixed,
                                     struct wire_header rest)
{
    struct wire_words words = wire_words_of(rest);
    words.first |= fixed->first;
    words.token |= fixed->token;
    words.last |= fixed->last;
    memcpy(packet, &words.first, sizeof words.first);
    memcpy(packet + offsetof(struct wire_words, token), &words.token, sizeof words.token);
    memcpy(packet + offsetof(struct wire_words, last), &words.last, sizeof words.last);
}

/* The fast path: an untagged parcel with no chunks, in wire_plain_size bytes at `record`. */
static inline void wire_write_plain(unsigned char *record, parcel_action action, const void *body,
                                    size_t size)
{
    struct wire_head head = {action, (uint32_t)size};
    /* Padding is zeroed first, so that no old bytes of the buffer reach the peer. */
    memset(record + wire_plain_size(size) - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    memcpy(record, &head, sizeof head);
    copy_small(record + sizeof head, body, size);
}

/* Only the head, for a body that follows from where it lies. */
static inline void wire_write_plain_head(unsigned char *record, parcel_action action, size_t size)
{
    memcpy(record, &(struct wire_head){action, (uint32_t)size}, sizeof(struct wire_head));
}

static inline size_t wire_tagged_size(size_t body_size)
{
    return wire_plain_size(sizeof(struct wire_tags) + body_size);
}

/* The same with tags, in wire_tagged_size bytes. */
static inline void wire_write_tagged(unsigned char *record, parcel_action action,
                                     struct wire_tags tags, const void *body, size_t size)
{
    struct wire_head head = {action,
                             (uint32_t)(sizeof tags + size) | WIRE_TAGGED << WIRE_SIZE_BITS};
    memset(record + wire_tagged_size(size) - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    memcpy(record, &head, sizeof head);
    memcpy(record + sizeof head, &tags, sizeof tags);
    copy_small(record + sizeof head + sizeof tags, body, size);
}

/* A WIRE_ONE_CHUNK record, up to where an eager chunk begins. */
static inline size_t wire_one_chunk_size(size_t body_size)
{
    return sizeof(struct wire_head) + sizeof(struct wire_tags) + sizeof(struct wire_one_chunk) +
           round_up(body_size, WIRE_ALIGNMENT);
}

/* All of one whose chunk is left at the sender. */
static inline size_t wire_rendezvous_size(size_t body_size)
{
    return wire_tagged_size(sizeof(struct wire_one_chunk) + body_size);
}

/* Writes either of those. The address of an eager chunk is filled in here. */
static inline void wire_write_one_chunk(unsigned char *record, const parcel_message *message,
                                        parcel_action action, struct wire_tags tags,
                                        struct wire_iov chunk)
{
    size_t size = wire_one_chunk_size(message->body_size);
    struct wire_one_chunk one = {chunk, message->body_size};
    const size_t before_list = sizeof(struct wire_head) + sizeof tags;
    size_t end = before_list + sizeof one + message->body_size;
    if (chunk.size & WIRE_EAGER) {
        one.chunk.address = size - before_list;
        end = size + (chunk.size & ~WIRE_EAGER);
    }
    struct wire_head head = {action, (uint32_t)(end - sizeof head) | WIRE_ONE_CHUNK_FLAGS
                                                                         << WIRE_SIZE_BITS};
    size_t written = chunk.size & WIRE_EAGER ? size : round_up(end, WIRE_ALIGNMENT);
    memset(record + written - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    memcpy(record, &head, sizeof head);
    memcpy(record + sizeof head, &tags, sizeof tags);
    memcpy(record + before_list, &one, sizeof one);
    copy_small(record + before_list + sizeof one, message->body, message->body_size);
}

static inline parcel_chunk wire_largest_piece(const parcel_message *message)
{
    parcel_chunk largest = wire_piece(message, 0);
    for (size_t chunk = 0; chunk < message->chunk_count; chunk++)
        if (message->chunks[chunk].size > largest.size)
            largest = message->chunks[chunk];
    return largest;
}

/* The sizes must add up to less than 2^60. A parcel that leaves bytes behind is always tagged. */
struct wire_plan wire_plan(const parcel_message *message, bool tagged, struct wire_limits limits);

/* The largest piece that could be gathered, if it has `smallest` bytes, which must be 1 or more; or
 * WIRE_NO_PIECE. Set plan->gathered to take it up. */
size_t wire_gather_candidate(const struct wire_plan *plan, const parcel_message *message,
                             size_t smallest);

/* Writes at most plan->record_size bytes, and returns how many. A gathered piece must follow them
 * directly, and ends the packet's records. */
size_t wire_write_record(unsigned char *record, const struct wire_plan *plan,
                         const parcel_message *message, const struct wire_arrangement *arranged);

/* Writes a spilled iov list: plan->iov_list_size bytes. */
size_t wire_write_iov_list(unsigned char *iov_list, const struct wire_plan *plan,
                           const parcel_message *message, const struct wire_iov *remote);
