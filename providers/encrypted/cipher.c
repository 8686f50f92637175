/* Numbers packets, changes keys, and turns away replays. */
#include "encrypted/cipher.h"

#include "base/util.h"

#include <assert.h>
#include <string.h>

static_assert(sizeof(struct nonce) == AEAD_NONCE_SIZE, "no padding");

#define NO_EPOCH UINT64_MAX

bool cipher_open(struct cipher *cipher, bool encrypts, const struct digest *secret,
                 unsigned from_lane, unsigned to_lane)
{
    *cipher =
        (struct cipher){aead_create(encrypts), *secret, from_lane, to_lane, .epoch = NO_EPOCH};
    return cipher->aead != NULL;
}

void cipher_close(struct cipher *cipher)
{
    aead_free(cipher->aead);
    explicit_bzero(cipher, sizeof *cipher);
}

static bool use_key_for(struct cipher *cipher, uint64_t number)
{
    uint64_t epoch = number / PACKETS_PER_KEY;
    if (likely(epoch == cipher->epoch))
        return true;
    struct digest key;
    uint64_t purpose[] = {cipher->from_lane, cipher->to_lane, epoch};
    hkdf_expand(&cipher->secret, purpose, sizeof purpose, &key);
    cipher->epoch = aead_set_key(cipher->aead, &key) ? epoch : NO_EPOCH;
    explicit_bzero(&key, sizeof key);
    return cipher->epoch == epoch;
}

static struct nonce nonce_for(const struct cipher *cipher, uint8_t kind, uint16_t attempt)
{
    struct nonce nonce = {(uint8_t)cipher->from_lane, kind, attempt, {0}};
    memcpy(nonce.number, &cipher->number, sizeof cipher->number);
    return nonce;
}

void cipher_prepare(struct cipher *cipher, uint8_t kind)
{
    struct nonce next = nonce_for(cipher, kind, (uint16_t)(cipher->attempt + 1));
    if (use_key_for(cipher, cipher->number))
        aead_prepare(cipher->aead, &next);
}

bool cipher_encrypt(struct cipher *cipher, uint32_t source, uint8_t kind,
                    const struct iovec *pieces, size_t count, unsigned char *packet)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += pieces[i].iov_len;
    if (unlikely(++cipher->attempt == 0))
        cipher->number++;
    struct trailer trailer = {source, nonce_for(cipher, kind, cipher->attempt), {0}};
    bool is_done = use_key_for(cipher, cipher->number) &&
                   aead_encrypt(cipher->aead, &trailer.nonce, pieces, count, packet, trailer.tag);
    memcpy(packet + size, &trailer, sizeof trailer);
    return is_done;
}

void cipher_count_as_sent(struct cipher *cipher)
{
    cipher->number++;
    cipher->attempt = 0;
}

static uint64_t *word_for(struct replay_window *window, uint64_t number)
{
    return &window->seen[number % REPLAY_WINDOW / 64];
}

static uint64_t bit_for(uint64_t number)
{
    return UINT64_C(1) << number % 64;
}

bool cipher_decrypt(struct cipher *cipher, struct replay_window *window, struct trailer *trailer,
                    unsigned char *ciphertext, size_t size)
{
    uint64_t number;
    memcpy(&number, trailer->nonce.number, sizeof number);
    if (number < cipher->number &&
        (cipher->number - number > REPLAY_WINDOW || *word_for(window, number) & bit_for(number)))
        return false;
    if (!use_key_for(cipher, number) ||
        !aead_decrypt(cipher->aead, &trailer->nonce, ciphertext, size, trailer->tag))
        return false;
    for (uint64_t skipped = number, left = REPLAY_WINDOW; skipped > cipher->number && left > 0;
         left--) {
        skipped--;
        *word_for(window, skipped) &= ~bit_for(skipped);
    }
    *word_for(window, number) |= bit_for(number);
    cipher->number = max_u64(cipher->number, number + 1);
    return true;
}
