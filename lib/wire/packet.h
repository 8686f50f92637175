/* The wire format. Fields are little-endian, and bit-fields fill from bit 0.
 *
 *   packet    header | record... | control message...
 *   record    head | [tags] | [validity] | body | list
 *   list      the size of each chunk | the bytes of each, or its address and key at the sender
 *
 * A body and list that are too long for a packet stay at the sender too, and a spill says where.
 *
 * The header and a head are 8 bytes each, so that a body and each chunk are aligned to 16. */
#pragma once

#include "base/util.h"

#include <assert.h>
#include <parcel/parcel.h>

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

/* The bits of `control_count`, `credit` and `acks`. */
#define WIRE_HEADER_ANSWERS UINT64_C(0xffffffff0000fe00)

enum wire_record_flag {
    WIRE_TAGGED = 1 << 0,  /* every other flag needs this one */
    WIRE_COUNTED = 1 << 1, /* it is all here, and its sender wants to know of its delivery */
    WIRE_SPILLED = 1 << 2,
    WIRE_VALIDITY = 1 << 3, /* in a stream's first record that leaves bytes at the sender */
};

struct wire_head {
    uint32_t action;
    uint32_t shape; /* the bytes that follow, unpadded, with the flags above WIRE_SIZE_BITS */
};

struct wire_tags {
    uint64_t call; /* the caller's id for this request, or for the call that this answers; or 0 */
    uint32_t chunk_count;
    uint32_t body_size; /* 0 if it is spilled */
};

/* A word of the sender's that keeps a value known to both for as long as its buffers are valid. */
struct wire_validity {
    uint64_t address, key;
};

struct wire_iov {
    uint64_t size, address, key;
};

/* In a chunk's size: its bytes are in the list. */
#define WIRE_EAGER (UINT64_C(1) << 63)

struct wire_spill {
    struct wire_iov body, list;
    uint64_t remainder; /* lets the receiver budget for the whole parcel at once */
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
    WIRE_CONTROL_HOLD_ACKS, /* a: whether acks should wait for a packet to travel with */
    WIRE_CONTROL_GATHER,    /* up the tree. a, b: sums; c: a lost rank + 1, or 0 */
    WIRE_CONTROL_RESULT,    /* down the tree, with the same fields */
    WIRE_CONTROL_GOODBYE,
    WIRE_CONTROL_ASK_KEY,    /* a: a window; b: a hash of its rkey; c: the remote's number */
    WIRE_CONTROL_KEY,        /* a: its address; b: its key; c: as above; round: its epoch, or 0 */
    WIRE_CONTROL_RETURN_KEY, /* c: as above */
};

struct wire_control {
    uint16_t kind;
    uint16_t collective;
    uint32_t round;
    uint64_t a, b, c;
};

static_assert(sizeof(struct wire_header) == 8 && sizeof(struct wire_head) == 8, "alignment");
static_assert(sizeof(struct wire_spill) == 56 && sizeof(struct wire_control) == 32, "no padding");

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

/* The bytes between a record's head and its body or spill. */
static inline size_t wire_preamble_size(unsigned flags)
{
    return (flags & WIRE_TAGGED ? sizeof(struct wire_tags) : 0) +
           (flags & WIRE_VALIDITY ? sizeof(struct wire_validity) : 0);
}
