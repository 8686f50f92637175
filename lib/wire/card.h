/* A port's card: all that a peer needs to know before sending to it.
 *
 *   card   struct wire_card | a name for each lane's fabric link | one for each lane's local link
 *   name   a 16-bit length, which is 0 if there is no such link | its bytes */
#pragma once

#include "wire/format.h"

#include <parcel/parcel.h>

#define WIRE_CARD_MAGIC UINT32_C(0x6c637270) /* "prcl" */

enum { WIRE_FABRIC_SIZE = 40, WIRE_MIN_PACKET = 256 };

struct wire_card {
    uint32_t magic; /* this and `version` keep their places in every version */
    uint16_t version;
    uint16_t lanes;
    uint16_t channels;
    uint16_t window_log2; /* the credit that each channel starts with */
    uint32_t packet_size;
    uint64_t max_parcel;
    uint64_t incarnation;          /* random, and told only to holders of the job's key */
    uint64_t place;                /* ports with the same one use their local links; 0 for none */
    char fabric[WIRE_FABRIC_SIZE]; /* provider and protocol, which otherwise must match; or empty */
};

struct wire_name {
    const unsigned char *bytes;
    size_t size;
};

/* Returns the size of the card, and writes it if `bytes` is not NULL. */
size_t wire_write_card(unsigned char *bytes, const struct wire_card *card,
                       const struct wire_name *names);

/* Checks a card, and that its owner can talk to the owner of `ours`. Fails with EJOB, and a
 * sentence that lacks its subject ("speaks wire version 2, ..."). */
int wire_parse_card(const unsigned char *bytes, size_t size, const struct wire_card *ours,
                    struct wire_card *card, parcel_error *error);

/* The nth name in the bytes that follow a checked card's struct. */
struct wire_name wire_card_name(const unsigned char *names, unsigned index);

static inline bool wire_cards_are_near(const struct wire_card *a, const struct wire_card *b)
{
    return a->place != 0 && a->place == b->place;
}
