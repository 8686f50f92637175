/* What one end of a connection proves itself with: an access key, or a certificate. The key lies in
 * a page that core dumps leave out. Any thread may use them. */
#pragma once

#include "job/security/tls.h"

#include <stdatomic.h>

enum { MAX_ACCESS_KEY = 256 };

/* These are on the wire. */
enum security_method {
    SECURITY_NONE,         /* this end has no credentials of the kind that was asked for */
    SECURITY_PROOF,        /* each end proves that it has the key, and nothing is encrypted */
    SECURITY_TLS_KEY,      /* TLS, with a pre-shared key that is derived from it */
    SECURITY_CERTIFICATES, /* TLS, with a certificate at each end */
    /* The rest are for guests beyond loopback, without encrypt=on. */
    SECURITY_TLS_BY_DEFAULT, /* as TLS_KEY */
    SECURITY_TLS_IF_ASKED,   /* or else a proof */
    SECURITY_LACKS_OPENSSL,  /* and has not been told to do without */
    SECURITY_METHODS
};

struct credentials {
    atomic_uint holds;
    enum security_method method;
    uint64_t job; /* as in the request */
    struct tls_context *tls;
    char key[MAX_ACCESS_KEY + 1];
};

struct credentials_request {
    const char *key;      /* it is trimmed, and may be empty */
    const char *key_file; /* if this is not NULL, it holds the key */
    bool encrypts;
    const struct certificate_files *certificates; /* if so, in place of a key; or NULL */
    uint64_t job; /* for a store at an address that another job may have taken; or 0 */
};

/* If they encrypt, the process writes no core dump from then on, since OpenSSL keeps its keys on
 * the heap. Fails with EINVAL, ESYSTEM or ENOMEM. */
int credentials_create(const struct credentials_request *request, struct credentials **credentials,
                       parcel_error *error);
/* The same key, for guests beyond loopback. Core dumps stay as they are. NULL if memory is short.
 */
struct credentials *credentials_beyond_loopback(struct credentials *credentials, bool wants_tls);
/* The last drop wipes them. It passes over NULL. */
struct credentials *credentials_hold(struct credentials *credentials);
void credentials_drop(struct credentials *credentials);

/* Whether they would keep anyone out. */
static inline bool credentials_are_secret(const struct credentials *credentials)
{
    return credentials->key[0] || credentials->method == SECURITY_CERTIFICATES;
}

/* ---- Files that hold secrets. Both functions fail with EINVAL. ---- */

/* If every user of the host can read or write the file, this closes it to them, or else fails. */
int key_file_keep_private(const char *path, parcel_error *error);
/* The key is all of the file's text but its outer space, as an editor or a shell saved it. */
int key_file_read(const char *path, char key[MAX_ACCESS_KEY + 1], parcel_error *error);
