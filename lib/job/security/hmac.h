/* HMAC-SHA-256 (RFC 2104 and FIPS 180-4). Every connection needs it, and OpenSSL is optional. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { DIGEST_SIZE = 32 };

struct digest {
    unsigned char bytes[DIGEST_SIZE];
};

/* It leaves nothing of the key on the stack. */
void hmac(const void *key, size_t key_size, const void *data, size_t size, struct digest *mac);
/* A key for one purpose, from a secret that is already random: HKDF-Expand of RFC 5869. `purpose`
 * may have 63 bytes. */
void hkdf_expand(const struct digest *secret, const void *purpose, size_t size, struct digest *key);
/* Its time does not depend on where they differ. */
bool digests_are_equal(const struct digest *a, const struct digest *b);
