/* The wire format, and how records are laid out in it and parsed. Fields are little-endian, and
 * bit-fields fill from bit 0.
 *
 *   packet    header | record... | control message...
 *   record    head | [tags] | [validity] | the body, an iov list or a spill
 *   iov list  iov of the body | iov of each chunk | the bytes that go eagerly
 *
 * The header and a head are 8 bytes each, so that what follows each head is aligned to 16. */
#pragma once

#include "base/copy.h"
#include "link.h"

#include <assert.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
              "the wire structs are copied as they lie in a 64-bit little-endian host");

enum {
    WIRE_ALIGNMENT = 16,
    WIRE_SIZE_BITS = 24,
    WIRE_MAX_CHUNKS = 1 << 28,
    WIRE_MAX_CONTROLS = 127,
    WIRE_PARCEL_CHARGE = 128, /* credit per parcel on top of its bytes, for the receiver's handle */
    WIRE_CREDIT_UNIT = 128,
    WIRE_REPLY_WINDOW_LOG2 = 20, /* it needs no budget, since the caller asked for each reply */
};

/* Each channel is four streams, so that none waits for another's credit. Channel c has the
 * numbers from 4c. */
enum stream_kind {
    STREAM_PARCELS,
    STREAM_REPLIES,
    STREAM_LAYERS,
    STREAM_COLLECTIVES,
    STREAM_KINDS
};

/* The library's layers have the actions from here up, and its collectives the first two. */
#define WIRE_LAYER_ACTIONS UINT32_C(0xf0000000)
enum { WIRE_COLLECTIVE_ACTIONS = 2 };

/* A reply's action is one of these. An error's body is a 32-bit code, and then text. */
enum wire_reply_action { WIRE_REPLY, WIRE_REPLY_ERROR };

struct wire_header {
    uint16_t stream : 9;
    uint16_t control_count : 7;
    uint16_t record_count;
    /* These two are for the opposite direction, and follow all control messages sent so far. */
    uint16_t credit; /* more of it, in units */
    uint16_t acks; /* the oldest WIRE_COUNTED parcels with no answer have reached their handlers */
};

enum wire_record_flag {
    WIRE_TAGGED = 1 << 0,  /* every other flag needs this one */
    WIRE_COUNTED = 1 << 1, /* it is all here, and its sender wants to know of its delivery */
    WIRE_IOV_LIST = 1 << 2,
    WIRE_SPILLED = 1 << 3,  /* the iov list is too long for a packet, and must be read first */
    WIRE_VALIDITY = 1 << 4, /* in a stream's first record that leaves bytes at the sender */
};

struct wire_head {
    uint32_t action;
    uint32_t shape; /* the bytes that follow, unpadded, with the flags above WIRE_SIZE_BITS */
};

struct wire_tags {
    uint64_t call; /* the caller's id for this request, or for the call that this answers; or 0 */
    uint64_t chunk_count;
};

/* A word of the sender's that keeps a value known to both for as long as its buffers are valid. */
struct wire_validity {
    uint64_t address, key;
};

/* In an iov's size: the bytes are in the iov list, at offset `address`. */
#define WIRE_EAGER (UINT64_C(1) << 63)

struct wire_iov {
    uint64_t size, address, key;
};

/* Bytes left at the sender, with each piece padded to the alignment. */
struct wire_remainder {
    uint64_t body, chunks;
};

struct wire_spill {
    struct wire_iov iov_list;
    struct wire_remainder remainder; /* lets the receiver budget for the whole parcel at once */
};

/* Control messages use no credit, and take effect on arrival, ahead of the parcels still waiting.
 * They name a parcel by its ordinal: how many came before it in its stream. */
enum wire_control_kind {
    WIRE_CONTROL_ACK = 1,   /* a: a parcel whose bytes at the sender are no longer needed */
    WIRE_CONTROL_NO_ACTION, /* in place of any ack. a: the parcel; b: its action; c: its call */
    WIRE_CONTROL_NO_REPLY,  /* c: the call */
    WIRE_CONTROL_WITHDRAW,  /* a: the parcel */
    WIRE_CONTROL_WITHDRAWN, /* in place of its ack */
    WIRE_CONTROL_WINDOW,    /* a: the larger window, as its logarithm */
    WIRE_CONTROL_RECLAIM,   /* a: the smaller one to go back to */
    WIRE_CONTROL_RETURN,    /* a: the credit given back; b: whether the window was made smaller */
    WIRE_CONTROL_FLUSH,     /* a: report progress until this many parcels are handled */
    WIRE_CONTROL_HANDLED,   /* a: parcels handled so far */
    WIRE_CONTROL_GATHER,    /* up the tree. a, b: sums; c: a lost rank + 1, or 0 */
    WIRE_CONTROL_RESULT,    /* down the tree, with the same fields */
    WIRE_CONTROL_GOODBYE,
};

struct wire_control {
    uint16_t kind;
    uint16_t collective;
    uint32_t round;
    uint64_t a, b, c;
};

static_assert(sizeof(struct wire_header) == 8 && sizeof(struct wire_head) == 8, "alignment");
static_assert(sizeof(struct wire_spill) == 40 && sizeof(struct wire_control) == 32, "no padding");

static inline bool action_is_of_library(parcel_action action)
{
    return action >= WIRE_LAYER_ACTIONS;
}

static inline enum stream_kind stream_kind_of(parcel_action action)
{
    if (likely(!action_is_of_library(action)))
        return STREAM_PARCELS;
    return action < WIRE_LAYER_ACTIONS + WIRE_COLLECTIVE_ACTIONS ? STREAM_COLLECTIVES
                                                                 : STREAM_LAYERS;
}

static inline size_t wire_padded(size_t size)
{
    return round_up(size, WIRE_ALIGNMENT);
}

/* Of a record with `size` bytes after its head. */
static inline size_t wire_record_size(size_t size)
{
    return wire_padded(sizeof(struct wire_head) + size);
}

/* The credit that a packet's records use. */
static inline uint32_t wire_charge(size_t record_bytes, uint32_t record_count)
{
    return (uint32_t)wire_padded(record_bytes) + record_count * WIRE_PARCEL_CHARGE;
}

/* ---- Writing ---- */

/* Words are stored straight from registers. A struct that was put together in memory would have to
 * be loaded again, and that waits for every earlier store, such as one to a peer's cache. */
static inline unsigned char *wire_put(unsigned char *at, uint64_t word)
{
    memcpy(at, &word, sizeof word);
    return at + sizeof word;
}

static inline unsigned char *wire_put_head(unsigned char *at, parcel_action action, size_t size,
                                           unsigned flags)
{
    return wire_put(at, action | (uint64_t)(size | flags << WIRE_SIZE_BITS) << 32);
}

/* A parcel's pieces are its body, which is piece 0, and then its chunks. */
#define WIRE_NO_PIECE SIZE_MAX

/* The record that every parcel can be reduced to. */
enum { WIRE_MIN_RECORD = 80 };

struct wire_limits {
    size_t record;      /* the largest record: a multiple of 16, and at least WIRE_MIN_RECORD */
    size_t small_chunk; /* when not everything fits, chunks up to this size still go eagerly */
    bool must_tell_validity;
};

/* A record that is about to be written. */
struct wire_draft {
    const parcel_message *message;
    parcel_action action;
    uint64_t call;
    /* wire_plan fills these in. */
    unsigned flags;
    bool body_is_eager;
    size_t record_size, iov_list_size; /* padded */
    size_t eager_chunk;                /* chunks up to this size go eagerly */
    size_t remote_count;               /* pieces left at the sender */
    struct wire_remainder remainder;
    /* The sender arranges these, if the plan needs them. */
    size_t gathered; /* a piece that the link appends from where it lies, or WIRE_NO_PIECE */
    struct wire_iov *remote; /* one for each piece left at the sender, in order */
    struct wire_iov spilled;
    struct wire_validity validity;
};

static inline parcel_chunk wire_piece(const parcel_message *message, size_t piece)
{
    if (piece == 0)
        return (parcel_chunk){.data = without_const(message->body), .size = message->body_size};
    return message->chunks[piece - 1];
}

static inline bool wire_piece_is_eager(const struct wire_draft *draft, size_t piece, size_t size)
{
    return piece == 0 ? draft->body_is_eager : size <= draft->eager_chunk;
}

static inline bool wire_leaves_bytes(const struct wire_draft *draft)
{
    return draft->remote_count > 0 || draft->flags & WIRE_SPILLED;
}

/* The sizes must add up to less than 2^60. */
void wire_plan(struct wire_draft *draft, bool wants_ack, const struct wire_limits *limits);
/* The largest piece that could be gathered, if it has `smallest` bytes; or WIRE_NO_PIECE. */
size_t wire_gather_candidate(const struct wire_draft *draft, size_t smallest);
/* Writes at most draft->record_size bytes, and returns how many. A gathered piece must follow them
 * directly, and ends the packet's records. `link` is NULL unless the room is from its `reserve`. */
size_t wire_write_record(unsigned char *record, const struct wire_draft *draft, struct link *link,
                         uint64_t to);
/* Writes a spilled iov list: draft->iov_list_size bytes. */
void wire_write_iov_list(unsigned char *iov_list, const struct wire_draft *draft);

static inline size_t wire_short_size(uint64_t call, size_t body_size)
{
    return wire_record_size((call ? sizeof(struct wire_tags) : 0) + body_size);
}

/* The same record as those would make of a short body that is copied. */
static inline void wire_write_short(unsigned char *record, parcel_action action, uint64_t call,
                                    const void *body, size_t size)
{
    /* Padding is zeroed first, so that no old bytes of the buffer reach the peer. */
    memset(record + wire_short_size(call, size) - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    unsigned char *at =
        call ? wire_put_head(record, action, sizeof(struct wire_tags) + size, WIRE_TAGGED)
             : wire_put_head(record, action, size, 0);
    copy_small(call ? wire_put(wire_put(at, call), 0) : at, body, size);
}

/* ---- Parsing, which trusts nothing ---- */

/* The records of a packet that have not been read yet. The last may lack its padding. */
struct wire_cursor {
    const unsigned char *at, *end;
};

struct wire_record {
    parcel_action action;
    unsigned flags;
    struct wire_tags tags;
    const unsigned char *bytes; /* the body or the iov list, unless that is spilled */
    size_t size;
    struct wire_spill spill; /* with no iov list, unless it is spilled */
};

/* These two return NULL, or a phrase that says what is wrong. The first moves the cursor on, and
 * sets *validity if the record has one. The second is for a spilled iov list, once it is read. */
const char *wire_parse_record(struct wire_cursor *cursor, uint64_t max_parcel,
                              struct wire_record *record, struct wire_validity *validity);
const char *wire_check_spilled(const struct wire_record *record, uint64_t max_parcel);

/* The iov of a piece, in an iov list that has been checked. */
static inline struct wire_iov wire_iov_at(const struct wire_record *record, size_t piece)
{
    struct wire_iov iov;
    memcpy(&iov, record->bytes + piece * sizeof iov, sizeof iov);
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

/* Whether the next record is whole and has no flags, which would make `shape` too large. */
static inline bool wire_peek_plain(const struct wire_cursor *cursor, struct wire_head *head)
{
    ptrdiff_t left = cursor->end - cursor->at - (ptrdiff_t)sizeof *head;
    if (left < 0)
        return false;
    memcpy(head, cursor->at, sizeof *head);
    return head->shape <= left;
}
