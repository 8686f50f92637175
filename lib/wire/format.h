/* The wire format, and nothing else. Fields are little-endian, and bit-fields fill from bit 0.
 *
 *   packet    header | record... | control message...
 *   record    head | [tags] | body                      a parcel with no chunks
 *             head | [tags] | contents | iov list       chunks, or a body too large to go eagerly
 *             head | [tags] | contents | spill          a large iov list, which is read first
 *             head | tags | one chunk | body         a small body with one lent chunk
 *   iov list  iov of the body | iov of each chunk | the bytes that go eagerly
 *
 * The header is 24 bytes and a record's head is 8, so that what follows each head is aligned to 16.
 * With any more, the smallest packet would cost another cache line in
 * libfabric's shm provider. */
#pragma once

#include <assert.h>
#include <stdint.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
              "the wire structs are copied as they lie in a 64-bit little-endian host");

enum {
    WIRE_VERSION = 3,
    WIRE_ALIGNMENT = 16,
    WIRE_MAX_CHUNKS = 1 << 28,
    WIRE_MAX_CONTROLS = 127,
    WIRE_PARCEL_CHARGE = 128, /* credit per parcel on top of its bytes, for the receiver's handle */
    WIRE_MIN_WINDOW_LOG2 = 11,
    WIRE_MAX_WINDOW_LOG2 = 22,
    WIRE_GUEST_WINDOW_LOG2 =
        15, /* the first, whatever the address record says: no budget counted it */
    WIRE_REPLY_WINDOW_LOG2 = 20, /* it needs no budget, since the caller asked for each reply */
};

enum wire_packet_flag {
    WIRE_NUMBERED = 1 << 0, /* has records or control messages, and uses up `sequence` */
    WIRE_PROBE = 1 << 1,    /* asks for an answer, to learn what has arrived */
    WIRE_ANSWER = 1 << 2,
};

/* Running totals are cut to their low bits, and are widened again from the last value known. */
struct wire_header {
    uint64_t version : 8;
    uint64_t flags : 3;
    uint64_t window_log2 : 5; /* the window for the opposite direction */
    uint64_t control_count : 7;
    uint64_t channel : 9;
    uint64_t sequence : 16;
    uint64_t received : 16; /* opposite direction: the next sequence number expected */

    uint64_t token; /* both ports' random incarnations, combined */

    uint64_t source : 24; /* the sender's slot in the receiver's table of peers */
    uint64_t limit : 24;  /* opposite direction: the total charge allowed, in units of 16 */
    uint64_t record_count : 16;
};

#define WIRE_16_BITS 0xffffU
#define WIRE_24_BITS 0xffffffU

/* The credit that a packet's records use. It is a multiple of 16. */
static inline uint32_t wire_charge(uint32_t record_bytes, uint32_t record_count)
{
    uint32_t padded = (record_bytes + WIRE_ALIGNMENT - 1) & ~(uint32_t)(WIRE_ALIGNMENT - 1);
    return padded + record_count * WIRE_PARCEL_CHARGE;
}

enum wire_record_flag {
    WIRE_TAGGED = 1 << 0,
    WIRE_IOV_LIST = 1 << 1,
    WIRE_SPILLED = 1 << 2,   /* only with WIRE_IOV_LIST */
    WIRE_ONE_CHUNK = 1 << 3, /* only with WIRE_TAGGED and WIRE_IOV_LIST */
    /* A record that is no parcel, and that a port which does not know it skips. The other bits are
     * then its kind. A record that must be understood needs a feature bit (address.h). */
    WIRE_OPTIONAL = 1 << 7,
};

enum { WIRE_SIZE_BITS = 24, WIRE_ONE_CHUNK_FLAGS = WIRE_TAGGED | WIRE_IOV_LIST | WIRE_ONE_CHUNK };

struct wire_head {
    uint32_t action;
    uint32_t shape; /* the bytes that follow, unpadded, with the flags above WIRE_SIZE_BITS */
};

struct wire_tags {
    uint64_t send; /* the id to return in a WIRE_CONTROL_ACK, or 0 */
    uint64_t call; /* the caller's id for this request, or for the call that this answers; or 0 */
};

/* Each channel is four on the wire, so that none waits for another's credit: 4c for the program's
 * parcels and requests, 4c + 1 for replies, 4c + 2 for the library's layers, and 4c + 3 for its
 * collectives. The layers have the actions from here up, and the collectives the first two. */
#define WIRE_LAYER_ACTIONS UINT32_C(0xf0000000)
enum { WIRE_COLLECTIVE_ACTIONS = 2 };

/* A reply's action is one of these. An error's body is a 32-bit code, and then text. */
enum wire_reply_action { WIRE_REPLY, WIRE_REPLY_ERROR };

/* A word of the sender's that holds `value` for as long as its buffers may be believed. */
struct wire_validity {
    uint64_t address, key, value;
};

struct wire_contents {
    struct wire_validity validity;
    uint64_t chunk_count;
};

/* In an iov's size: the bytes are in the iov list, at offset `address`. */
#define WIRE_EAGER (UINT64_C(1) << 63)

struct wire_iov {
    uint64_t size, address, key;
};

/* The iov list of the commonest parcel, in few enough bytes for an inject. The body follows, and
 * then an eager chunk. The validity word is the one that an earlier record gave. */
struct wire_one_chunk {
    struct wire_iov chunk;
    uint64_t body_size;
};

/* Bytes left at the sender, with each piece padded to the alignment. */
struct wire_remainder {
    uint64_t body, chunks;
};

struct wire_spill {
    struct wire_iov iov_list;
    struct wire_remainder remainder; /* lets the receiver budget for the whole parcel at once */
};

/* Control messages use no byte credit, and take effect on arrival, ahead of the parcels still
 * waiting.
 */
enum wire_control_kind {
    WIRE_CONTROL_ACK = 1,   /* a: the id from the tags */
    WIRE_CONTROL_NO_ACTION, /* a: the id from the tags, or 0; b: the action; c: the call, or 0 */
    WIRE_CONTROL_FLUSH,     /* a: report progress until this many parcels are handled */
    WIRE_CONTROL_HANDLED,   /* a: parcels handled so far */
    WIRE_CONTROL_GATHER,    /* up the tree. a, b: sums; c: a lost rank + 1, or 0 */
    WIRE_CONTROL_RESULT,    /* down the tree, with the same fields */
    WIRE_CONTROL_GOODBYE,
    WIRE_CONTROL_NO_REPLY,  /* c: the call */
    WIRE_CONTROL_WITHDRAW,  /* a: the id from the tags; b: how many parcels came before it */
    WIRE_CONTROL_WITHDRAWN, /* in place of the ack, with the same field */
    WIRE_CONTROL_RECLAIM,   /* a: the smaller window to go back to, as its logarithm */
    WIRE_CONTROL_RETURN,    /* a: the credit given back; b: whether the window was made smaller */
    /* In a kind: a port which does not know it skips it. Any other new kind needs a feature bit. */
    WIRE_CONTROL_OPTIONAL = 1 << 15,
};

struct wire_control {
    uint16_t kind;
    uint16_t collective;
    uint32_t round;
    uint64_t a, b, c;
};

static_assert(sizeof(struct wire_header) == 24 && sizeof(struct wire_head) == 8, "alignment");
static_assert(sizeof(struct wire_tags) == 16 && sizeof(struct wire_contents) == 32, "alignment");
static_assert(sizeof(struct wire_spill) == 40 && sizeof(struct wire_control) == 32, "no padding");
