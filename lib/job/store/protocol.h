/* The store's protocol. After the handshake (security/handshake.h), each frame is this header, then
 * a key and a value, each with a NUL after it. A request gets one ANSWER with its tag; those of
 * waits and barriers come in any order. */
#pragma once

#include "base/bytes.h"
#include "base/util.h"
#include "job/security/handshake.h"

#include <parcel/store.h>

#define STORE_MAGIC INT64_C(0x65726f7473637270) /* "prcstore" */

enum {
    STORE_VERSION = 3,
    STORE_MAX_RANKS = 1 << 20,
    STORE_MAX_PAYLOAD = 2 * PARCEL_STORE_MAX_VALUE,
    STORE_MAX_LAG = 64 << 20, /* unread changes */
};

enum store_op {
    /* Must come first, and keeps its layout in every version. The tag is the version, `number` is
     * the magic. Its answer's `number` is the magic too. It is also the handshake's preamble. */
    STORE_HELLO = 1,
    STORE_ANSWER,     /* `status` is 0, or a PARCEL_E* code with a sentence as the value */
    STORE_DISCONNECT, /* the value says why; a `status` of EAGAIN means that it is full */
    STORE_ENTRY,      /* of the list with this tag, or with tag 0 a change */
    STORE_SET,
    STORE_GET,
    STORE_ADD,         /* `number` */
    STORE_COMPARE_SET, /* the value's first `number` bytes are those expected; -1 for none */
    STORE_DELETE,
    STORE_LIST,    /* the key is a prefix, and the value a key to go on after; so is the answer's */
    STORE_WAIT,    /* the value is keys, each with a NUL after it */
    STORE_BARRIER, /* `number` is ranks << 32 | rank */
    STORE_GIVE_UP, /* has the wait or barrier with this tag answered now */
    STORE_OPS
};

enum store_flag {
    STORE_OF_SERVER = 1 << 0,    /* HELLO: from the serving process, which does not wait for it */
    STORE_CLAIMS = 1 << 0,       /* SET */
    STORE_WATCHES = 1 << 0,      /* LIST: its entries are changes, and more will follow */
    STORE_DELETED = 1 << 0,      /* ENTRY */
    STORE_NEEDS_SERVER = 1 << 0, /* BARRIER: rank 0 may serve the store, so its closing ends this */
};

struct store_header {
    uint8_t op, flags;
    uint16_t key_size;
    uint32_t tag;
    uint32_t value_size;
    int32_t status;
    int64_t number;
};

struct store_frame {
    struct store_header header; /* its sizes are for the parser */
    const char *key;            /* NULL is written as "" */
    const void *value;
    size_t size;
};

enum store_parsing { STORE_WHOLE, STORE_PARTIAL, STORE_MALFORMED };

/* All of it, or nothing if memory is short. */
bool store_write_frame(struct bytes *out, const struct store_frame *frame);
/* An ANSWER or a DISCONNECT that has the error's code and sentence. */
struct store_frame store_error_frame(enum store_op op, uint32_t tag, const parcel_error *error);
/* The first frame of `in`, which it points into. Its value may have `most` bytes. */
enum store_parsing store_parse_frame(const struct bytes *in, size_t most,
                                     struct store_frame *frame);

static inline size_t store_frame_size(const struct store_header *header)
{
    return sizeof *header + header->key_size + 1 + header->value_size + 1;
}

/* For either end of a connection whose address is of `family`. */
struct handshake_setup store_handshake(struct credentials *credentials, int family, bool is_client);
