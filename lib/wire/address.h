/* A port's address record: all that a peer needs to know before sending to it.
 *
 *   record   struct wire_address | field...
 *   field    a 16-bit type | a 16-bit length | its bytes        one of an unknown type is skipped
 *   names    for each lane: a 16-bit length | its link's name */
#pragma once

#include "base/bytes.h"

#include <parcel/parcel.h>

#define WIRE_ADDRESS_MAGIC UINT32_C(0x6c637270) /* "prcl" */
/* A bit for each addition to this wire version. Two ports use only those that both have. */
#define WIRE_FEATURES UINT64_C(0)
/* Among those bits, but two ports must agree on it. */
#define WIRE_ENCRYPTS (UINT64_C(1) << 63)
/* To a guest: its fabric would not reach this connection's other end. */
#define WIRE_AVOIDS_FABRIC (UINT64_C(1) << 62)

enum {
    WIRE_VERSION = 5,
    WIRE_FABRIC_SIZE = 40,
    WIRE_MIN_PACKET = 256,
    WIRE_MIN_MAX_PARCEL = 1024,
    WIRE_MIN_WINDOW_LOG2 = 11,
    WIRE_MAX_WINDOW_LOG2 = 22,
    WIRE_GUEST_WINDOW_LOG2 = 15, /* the first, whatever its record says: no budget counted it */
};

struct wire_address {
    uint32_t magic; /* this and `version` keep their places in every version */
    uint16_t version;
    uint16_t lanes;
    uint16_t channels;
    uint16_t window_log2; /* the credit that each channel starts with */
    uint32_t packet_size;
    uint64_t features;
    uint64_t max_parcel;
    uint64_t incarnation;          /* random, and told only to holders of the job's key */
    uint64_t host_id;              /* ports with the same one use their local links; 0 for none */
    char fabric[WIRE_FABRIC_SIZE]; /* provider and protocol, which otherwise must match; or empty */
};

enum wire_field {
    WIRE_FIELD_FABRIC_NAMES = 1,
    WIRE_FIELD_LOCAL_NAMES,
    WIRE_FIELD_RANK, /* what only the ranks of a job tell each other; see port/start.c */
    WIRE_FIELD_TCP,  /* these two are whole records, of the links for guests beside the fabric */
    WIRE_FIELD_ENCRYPTED_TCP,
    WIRE_FIELD_HOST, /* for a guest: its host's id, whichever links it has */
};

struct wire_name {
    const unsigned char *bytes;
    size_t size;
};

/* These add a field. False if memory is short. */
bool wire_append_field(struct bytes *record, enum wire_field type, const void *value, size_t size);
bool wire_append_names(struct bytes *record, enum wire_field type, const struct wire_name *names,
                       size_t count);

/* Checks a record, and that its owner can talk to the owner of `ours`. Fails with EJOB, and a
 * sentence that lacks its subject ("speaks wire version 3, ..."). */
int wire_parse_address(const unsigned char *bytes, size_t size, const struct wire_address *ours,
                       struct wire_address *record, parcel_error *error);
/* A field of a record. It is empty if the record has none of that type. */
struct wire_name wire_address_field(const unsigned char *bytes, size_t size, enum wire_field type);
/* One lane's name, from the field for the link that the two ports share. */
struct wire_name wire_address_name(const unsigned char *names, unsigned lane);

/* What to say of a port of another version, as a sentence that lacks its subject. */
int wire_refuse_version(unsigned version, parcel_error *error);

static inline bool wire_addresses_are_near(const struct wire_address *a,
                                           const struct wire_address *b)
{
    return a->host_id != 0 && a->host_id == b->host_id;
}
