/* One direction between two lanes: its keys, its nonces, and the packets that it has seen.
 *
 *   packet   ciphertext | trailer
 *
 * All of the trailer is authenticated: `source` picks the key, and the rest is the nonce. */
#pragma once

#include "job/security/aead.h"

#include <stdint.h>

enum {
    /* A packet has 1 MiB at most, so this is within the 360 GiB of RFC 8446, section 5.5. */
    PACKETS_PER_KEY = 1 << 18,
    /* How late a packet may come. It is only half the range of the sequence numbers in packets.h,
     * so that no old packet can pass for a new one there. */
    REPLAY_WINDOW = 1 << 14,
};

struct nonce {
    uint8_t lane, kind; /* the sender's lane, and what the plaintext is */
    uint16_t attempt;   /* a packet that the link refuses leaves no gap in `number` */
    uint32_t number[2];
};

struct trailer {
    uint32_t source; /* the sender's slot in the receiver's directory */
    struct nonce nonce;
    unsigned char tag[AEAD_TAG_SIZE];
};

struct cipher {
    struct aead *aead;
    struct digest secret;
    uint32_t from_lane, to_lane;
    uint64_t epoch;  /* of the key that `aead` has */
    uint64_t number; /* the next to send; or one more than the highest received */
    uint16_t attempt;
};

struct replay_window {
    uint64_t seen[REPLAY_WINDOW / 64];
};

/* False if memory is short. cipher_close must follow either way. */
bool cipher_open(struct cipher *cipher, bool encrypts, const struct digest *secret,
                 unsigned from_lane, unsigned to_lane);
void cipher_close(struct cipher *cipher);

/* Does early what can be done for the next packet, supposing that it is of this kind. */
void cipher_prepare(struct cipher *cipher, uint8_t kind);
/* Writes the packet, with the trailer's `source` and `kind` as given. Each call has a new nonce. */
bool cipher_encrypt(struct cipher *cipher, uint32_t source, uint8_t kind,
                    const struct iovec *pieces, size_t count, unsigned char *packet);
/* The last packet may have left the process. */
void cipher_count_as_sent(struct cipher *cipher);
/* In place. False for one that is not authentic, or has come before, or is too old to tell. */
bool cipher_decrypt(struct cipher *cipher, struct replay_window *window, struct trailer *trailer,
                    unsigned char *ciphertext, size_t size);
