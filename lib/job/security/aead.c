/* One message at a time through OpenSSL's EVP calls, whose default nonce for GCM is 12 bytes. */
#include "job/security/aead.h"

#include "job/security/openssl.h"

#include <stdlib.h>
#include <string.h>

enum { SAME_DIRECTION = -1 };

struct aead {
    EVP_CIPHER_CTX *context;
    bool is_prepared; /* the context has `nonce`, and has not used it */
    unsigned char nonce[AEAD_NONCE_SIZE];
};

struct aead *aead_create(bool encrypts)
{
    struct aead *aead = calloc(1, sizeof *aead);
    if (aead && (aead->context = openssl.EVP_CIPHER_CTX_new()) != NULL &&
        openssl.EVP_CipherInit_ex(aead->context, openssl.EVP_aes_128_gcm(), NULL, NULL, NULL,
                                  encrypts))
        return aead;
    aead_free(aead);
    return NULL;
}

void aead_free(struct aead *aead)
{
    if (aead)
        openssl.EVP_CIPHER_CTX_free(aead->context);
    free(aead);
}

bool aead_set_key(struct aead *aead, const struct digest *key)
{
    aead->is_prepared = false;
    return openssl.EVP_CipherInit_ex(aead->context, NULL, NULL, key->bytes, NULL, SAME_DIRECTION);
}

static bool begin(struct aead *aead, const void *nonce)
{
    bool has_it = aead->is_prepared && memcmp(aead->nonce, nonce, sizeof aead->nonce) == 0;
    aead->is_prepared = false;
    return has_it ||
           openssl.EVP_CipherInit_ex(aead->context, NULL, NULL, NULL, nonce, SAME_DIRECTION);
}

void aead_prepare(struct aead *aead, const void *nonce)
{
    aead->is_prepared = begin(aead, nonce);
    memcpy(aead->nonce, nonce, sizeof aead->nonce);
}

bool aead_encrypt(struct aead *aead, const void *nonce, const struct iovec *pieces, size_t count,
                  unsigned char *ciphertext, unsigned char *tag)
{
    EVP_CIPHER_CTX *context = aead->context;
    int written = 0;
    bool goes_well = begin(aead, nonce);
    for (size_t i = 0; goes_well && i < count; i++, ciphertext += written)
        goes_well = openssl.EVP_CipherUpdate(context, ciphertext, &written, pieces[i].iov_base,
                                             (int)pieces[i].iov_len);
    return goes_well && openssl.EVP_CipherFinal_ex(context, ciphertext, &written) &&
           openssl.EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, AEAD_TAG_SIZE, tag) > 0;
}

bool aead_decrypt(struct aead *aead, const void *nonce, unsigned char *bytes, size_t size,
                  unsigned char *tag)
{
    EVP_CIPHER_CTX *context = aead->context;
    int written = 0;
    return begin(aead, nonce) &&
           openssl.EVP_CipherUpdate(context, bytes, &written, bytes, (int)size) &&
           openssl.EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, AEAD_TAG_SIZE, tag) > 0 &&
           openssl.EVP_CipherFinal_ex(context, bytes + written, &written) > 0;
}
