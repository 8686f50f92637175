/* One message at a time through OpenSSL's EVP calls, whose default nonce for GCM is 12 bytes. */
#include "security/aead.h"

#include "security/openssl.h"

enum { SAME_DIRECTION = -1 };

static EVP_CIPHER_CTX *as_context(struct aead *aead)
{
    return (EVP_CIPHER_CTX *)aead;
}

struct aead *aead_create(bool encrypts)
{
    EVP_CIPHER_CTX *context = openssl.EVP_CIPHER_CTX_new();
    if (context &&
        openssl.EVP_CipherInit_ex(context, openssl.EVP_aes_128_gcm(), NULL, NULL, NULL, encrypts))
        return (struct aead *)context;
    openssl.EVP_CIPHER_CTX_free(context);
    return NULL;
}

void aead_free(struct aead *aead)
{
    if (aead)
        openssl.EVP_CIPHER_CTX_free(as_context(aead));
}

bool aead_set_key(struct aead *aead, const struct digest *key)
{
    return openssl.EVP_CipherInit_ex(as_context(aead), NULL, NULL, key->bytes, NULL,
                                     SAME_DIRECTION);
}

bool aead_encrypt(struct aead *aead, const void *nonce, const struct iovec *pieces, size_t count,
                  unsigned char *ciphertext, unsigned char *tag)
{
    EVP_CIPHER_CTX *context = as_context(aead);
    int written = 0;
    bool goes_well = openssl.EVP_CipherInit_ex(context, NULL, NULL, NULL, nonce, SAME_DIRECTION);
    for (size_t i = 0; goes_well && i < count; i++, ciphertext += written)
        goes_well = openssl.EVP_CipherUpdate(context, ciphertext, &written, pieces[i].iov_base,
                                             (int)pieces[i].iov_len);
    return goes_well && openssl.EVP_CipherFinal_ex(context, ciphertext, &written) &&
           openssl.EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, AEAD_TAG_SIZE, tag) > 0;
}

bool aead_decrypt(struct aead *aead, const void *nonce, unsigned char *bytes, size_t size,
                  unsigned char *tag)
{
    EVP_CIPHER_CTX *context = as_context(aead);
    int written = 0;
    return openssl.EVP_CipherInit_ex(context, NULL, NULL, NULL, nonce, SAME_DIRECTION) &&
           openssl.EVP_CipherUpdate(context, bytes, &written, bytes, (int)size) &&
           openssl.EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, AEAD_TAG_SIZE, tag) > 0 &&
           openssl.EVP_CipherFinal_ex(context, bytes + written, &written) > 0;
}
