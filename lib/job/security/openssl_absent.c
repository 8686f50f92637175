/* In place of tls.c and aead.c, in a build without OpenSSL. No context can be made, and so nothing
 * else here is ever given anything to work on. */
#include "base/error.h"
#include "job/security/aead.h"
#include "job/security/tls.h"

#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

int tls_context_create(const struct certificate_files *files, struct tls_context **context,
                       parcel_error *error)
{
    return fail(error, PARCEL_EINVAL,
                "encrypt=on needs OpenSSL, and this libparcel was built without it: install "
                "OpenSSL's headers, and build it again with -Dopenssl=enabled");
}

// clang-format off
void tls_context_free(struct tls_context *context) {}
int tls_context_refresh(struct tls_context *context, parcel_error *error) { abort(); }
void tls_close(struct tls *tls) {}
void aead_free(struct aead *aead) {}
struct tls *tls_open(struct tls_context *context, const struct tls_request *request) { abort(); }
bool tls_is_established(const struct tls *tls) { abort(); }
int tls_receive(struct tls *tls, struct bytes *incoming, struct bytes *plaintext,
                struct bytes *outgoing, parcel_error *why) { abort(); }
bool tls_send(struct tls *tls, struct bytes *plaintext, struct bytes *outgoing) { abort(); }
bool tls_export(struct tls *tls, const char *label, struct digest *secret) { abort(); }
struct aead *aead_create(bool encrypts) { abort(); }
bool aead_set_key(struct aead *aead, const struct digest *key) { abort(); }
void aead_prepare(struct aead *aead, const void *nonce) { abort(); }
bool aead_encrypt(struct aead *aead, const void *nonce, const struct iovec *pieces, size_t count,
                  unsigned char *ciphertext, unsigned char *tag) { abort(); }
bool aead_decrypt(struct aead *aead, const void *nonce, unsigned char *bytes, size_t size,
                  unsigned char *tag) { abort(); }
// clang-format on
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
