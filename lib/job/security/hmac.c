/* SHA-256, and the keyed functions that are built on it. */
#include "job/security/hmac.h"

#include <stdint.h>
#include <string.h>

enum { BLOCK_SIZE = 64, ROUNDS = 64, INNER_PAD = 0x36, OUTER_PAD = 0x5c };

struct sha256 {
    uint32_t state[8];
    uint64_t size;
    unsigned char block[BLOCK_SIZE];
    uint32_t schedule[ROUNDS], work[8]; /* here, so that they are wiped with the rest */
};

/* The fractions of the first primes' square roots, and of their cube roots. */
static const struct sha256 empty = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                              0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
static const uint32_t round_constants[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, unsigned right)
{
    return word >> right | word << (32 - right);
}

static void fill_schedule(struct sha256 *hash)
{
    uint32_t *w = hash->schedule;
    memcpy(w, hash->block, BLOCK_SIZE);
    for (int t = 0; t < 16; t++)
        w[t] = __builtin_bswap32(w[t]);
    for (int t = 16; t < ROUNDS; t++)
        w[t] = w[t - 16] + (rotate(w[t - 15], 7) ^ rotate(w[t - 15], 18) ^ w[t - 15] >> 3) +
               w[t - 7] + (rotate(w[t - 2], 17) ^ rotate(w[t - 2], 19) ^ w[t - 2] >> 10);
}

static void compress(struct sha256 *hash)
{
    enum { A, B, C, D, E, F, G, H };
    uint32_t *v = memcpy(hash->work, hash->state, sizeof hash->work);
    fill_schedule(hash);
    for (int t = 0; t < ROUNDS; t++) {
        uint32_t first = v[H] + (rotate(v[E], 6) ^ rotate(v[E], 11) ^ rotate(v[E], 25)) +
                         ((v[E] & v[F]) ^ (~v[E] & v[G])) + round_constants[t] + hash->schedule[t];
        uint32_t second = (rotate(v[A], 2) ^ rotate(v[A], 13) ^ rotate(v[A], 22)) +
                          ((v[A] & v[B]) ^ (v[A] & v[C]) ^ (v[B] & v[C]));
        memmove(&v[B], &v[A], H * sizeof *v);
        v[E] += first;
        v[A] = first + second;
    }
    for (int i = A; i <= H; i++)
        hash->state[i] += v[i];
}

static void add_byte(struct sha256 *hash, unsigned byte)
{
    hash->block[hash->size++ % BLOCK_SIZE] = (unsigned char)byte;
    if (hash->size % BLOCK_SIZE == 0)
        compress(hash);
}

static void add(struct sha256 *hash, const unsigned char *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        add_byte(hash, data[i]);
}

/* The hash is left empty. */
static void finish(struct sha256 *hash, struct digest *digest)
{
    uint64_t bits = __builtin_bswap64(8 * hash->size);
    add_byte(hash, 0x80);
    while (hash->size % BLOCK_SIZE != BLOCK_SIZE - sizeof bits)
        add_byte(hash, 0);
    add(hash, (const unsigned char *)&bits, sizeof bits);
    for (size_t i = 0; i < DIGEST_SIZE; i++)
        digest->bytes[i] = (unsigned char)(hash->state[i / 4] >> (24 - 8 * (i % 4)));
    explicit_bzero(hash, sizeof *hash);
    *hash = empty;
}

static void add_padded(struct sha256 *hash, const unsigned char *key, size_t size, unsigned pad)
{
    for (size_t i = 0; i < BLOCK_SIZE; i++)
        add_byte(hash, (i < size ? key[i] : 0U) ^ pad);
}

void hmac(const void *key, size_t key_size, const void *data, size_t size, struct digest *mac)
{
    struct sha256 hash = empty;
    struct digest shortened;
    if (key_size > BLOCK_SIZE) {
        add(&hash, key, key_size);
        finish(&hash, &shortened);
        key = &shortened;
        key_size = sizeof shortened;
    }
    add_padded(&hash, key, key_size, INNER_PAD);
    add(&hash, data, size);
    finish(&hash, mac);
    add_padded(&hash, key, key_size, OUTER_PAD);
    add(&hash, mac->bytes, DIGEST_SIZE);
    finish(&hash, mac);
    explicit_bzero(&shortened, sizeof shortened);
}

void hkdf_expand(const struct digest *secret, const void *purpose, size_t size, struct digest *key)
{
    unsigned char input[BLOCK_SIZE];
    memcpy(input, purpose, size);
    input[size] = 1; /* the number of the one block that is wanted */
    hmac(secret, sizeof *secret, input, size + 1, key);
}

bool digests_are_equal(const struct digest *a, const struct digest *b)
{
    volatile unsigned differences = 0;
    for (size_t i = 0; i < DIGEST_SIZE; i++)
        differences |= a->bytes[i] ^ b->bytes[i];
    return differences == 0;
}
