/* A port's address record: all that a peer needs to know before sending to it.
 *
 *   record  struct wire_address | a name for each lane's fabric link | one for each lane's local
 * link name   a 16-bit length, which is 0 if there is no such link | its bytes */
#pragma once

#include "wire/format.h"

#include <parcel/parcel.h>

#define WIRE_ADDRESS_MAGIC UINT32_C(0x6c637270) /* "prcl" */

enum { WIRE_FABRIC_SIZE = 40, WIRE_MIN_PACKET = 256 };

struct wire_address {
    uint32_t magic; /* this and `version` keep their places in every version */
    uint16_t version;
    uint16_t lanes;
    uint16_t channels;
    uint16_t window_log2; /* the credit that each channel starts with */
    uint32_t packet_size;
    uint64_t max_parcel;
    uint64_t incarnation;          /* random, and told only to holders of the job's key */
    uint64_t host_id;              /* ports with the same one use their local links; 0 for none */
    char fabric[WIRE_FABRIC_SIZE]; /* provider and protocol, which otherwise must match; or empty */
};

struct wire_name {
    const unsigned char *bytes;
    size_t size;
};

/* Returns the size of the address record, and writes it if `bytes` is not NULL. */
size_t wire_write_address(unsigned char *bytes, const struct wire_address *record,
                          const struct wire_name *names);

/* Checks an address record, and that its owner can talk to the owner of `ours`. Fails with EJOB,
 * and a sentence that lacks its subject ("speaks wire version 2, ..."). */
int wire_parse_address(const unsigned char *bytes, size_t size, const struct wire_address *ours,
                       struct wire_address *record, parcel_error *error);

/* The nth name in the bytes that follow a checked address record's struct. */
struct wire_name wire_address_name(const unsigned char *names, unsigned index);

static inline bool wire_addresses_are_near(const struct wire_address *a,
                                           const struct wire_address *b)
{
    return a->host_id != 0 && a->host_id == b->host_id;
}
