/* AES-128-GCM. It needs OpenSSL to be loaded, as any TLS context sees to. */
#pragma once

#include "job/security/hmac.h"

#include <sys/uio.h>

enum { AEAD_NONCE_SIZE = 12, AEAD_TAG_SIZE = 16 };

struct aead;

/* Each serves one direction. NULL if memory is short. */
struct aead *aead_create(bool encrypts);
/* NULL is ignored. */
void aead_free(struct aead *aead);
/* It uses the first half. */
bool aead_set_key(struct aead *aead, const struct digest *key);

/* Setting a nonce is slow. This does it early, and a wrong guess costs only the time. */
void aead_prepare(struct aead *aead, const void *nonce);
/* Joins the pieces as it encrypts them. No nonce may come twice under one key. */
bool aead_encrypt(struct aead *aead, const void *nonce, const struct iovec *pieces, size_t count,
                  unsigned char *ciphertext, unsigned char *tag);
/* In place. After a failure the bytes mean nothing. */
bool aead_decrypt(struct aead *aead, const void *nonce, unsigned char *bytes, size_t size,
                  unsigned char *tag);
