/* TLS 1.3, as bytes in and bytes out. It knows no sockets, and so raises no SIGPIPE. */
#pragma once

#include "base/bytes.h"
#include "job/security/hmac.h"

#include <parcel/parcel.h>

enum { TLS_RECORD_SIZE = 16384 };

struct tls_context;
struct tls;

/* Paths of PEM files. Each end shows a certificate, and accepts only those that `ca` has signed. */
struct certificate_files {
    const char *certificate, *private_key, *ca;
};

/* With no `files`, it is for pre-shared keys. Fails with EINVAL, ESYSTEM or ENOMEM. */
int tls_context_create(const struct certificate_files *files, struct tls_context **context,
                       parcel_error *error);
/* Reads the files again if they have changed, and fails likewise. One thread must do this and open
 * all of their connections. */
int tls_context_refresh(struct tls_context *context, parcel_error *error);
/* NULL is ignored. */
void tls_context_free(struct tls_context *context);

struct tls_request {
    bool is_client;
    const struct digest *psk; /* or NULL, with certificates */
    const char *key_name;     /* what the user calls that key */
    const char *host;         /* the name or IP address that the server's certificate must have */
};

/* NULL if memory is short. */
struct tls *tls_open(struct tls_context *context, const struct tls_request *request);
/* NULL is ignored. */
void tls_close(struct tls *tls);
bool tls_is_established(const struct tls *tls);

/* Takes all that has come, which to start a client may be nothing. What must go back is appended to
 * `outgoing`, even after a failure. That is EREFUSED, with a sentence that lacks its subject; or
 * ENOMEM. */
int tls_receive(struct tls *tls, struct bytes *incoming, struct bytes *plaintext,
                struct bytes *outgoing, parcel_error *why);
/* Takes one record's worth of `plaintext`. */
bool tls_send(struct tls *tls, struct bytes *plaintext, struct bytes *outgoing);
/* A secret that only the two ends of this connection have (RFC 8446, section 7.5). */
bool tls_export(struct tls *tls, const char *label, struct digest *secret);
