/* What one end of a connection proves itself with: an access key, or a certificate. The key lies in
 * a page that core dumps leave out. Any thread may use them. */
#pragma once

#include "job/security/key_file.h"
#include "job/security/tls.h"

/* These are on the wire. */
enum security_method {
    SECURITY_NONE,        /* this end has no credentials of the kind that was asked for */
    SECURITY_PROOF,       /* each end proves that it has the key, and nothing is encrypted */
    SECURITY_TLS_KEY,     /* TLS, with a pre-shared key that is derived from it */
    SECURITY_CERTIFICATES /* TLS, with a certificate at each end */
};

struct credentials;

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
/* The last drop wipes them. Both pass over NULL. */
struct credentials *credentials_hold(struct credentials *credentials);
void credentials_drop(struct credentials *credentials);

/* As tls_context_refresh, if they are certificates. */
int credentials_refresh(struct credentials *credentials, parcel_error *error);

/* NULL has SECURITY_NONE, and no job. */
enum security_method credentials_method(const struct credentials *credentials);
uint64_t credentials_job(const struct credentials *credentials);
/* Whether they would keep anyone out. */
bool credentials_are_secret(const struct credentials *credentials);
void credentials_sign(const struct credentials *credentials, const void *data, size_t size,
                      struct digest *mac);
struct tls_context *credentials_tls(const struct credentials *credentials);

/* The key in a file as an editor may have saved it, for a tool that must pass it on as text. It
 * lasts as long as they do. */
const char *credentials_key(const struct credentials *credentials);
