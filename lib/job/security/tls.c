/* Drives OpenSSL through a pair of memory BIOs. */
#include "job/security/tls.h"

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "job/security/credentials.h"
#include "job/security/openssl.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* AES-GCM allows 2^24.5 for a key (RFC 8446, section 5.5), and OpenSSL does not count them. */
enum { RECORDS_PER_KEY = 1 << 16 };

struct tls {
    SSL *ssl;
    struct digest psk;
    const char *key_name;
    bool has_psk, is_established;
    uint64_t records_sent;
};

enum { CERTIFICATE, PRIVATE_KEY, AUTHORITIES, FILES };

struct tls_context {
    SSL_CTX *current;
    bool has_files;
    char paths[FILES][PATH_MAX];
    uint64_t version; /* of the files that `current` was made from */
};

/* ---- Pre-shared keys ---- */

static const unsigned char psk_identity[] = {'p', 'a', 'r', 'c', 'e', 'l'};

static int make_psk_session(SSL *ssl, SSL_SESSION **made)
{
    static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};
    const struct tls *tls = openssl.SSL_get_ex_data(ssl, 0);
    const SSL_CIPHER *cipher = openssl.SSL_CIPHER_find(ssl, aes_128_gcm_sha256);
    SSL_SESSION *session = openssl.SSL_SESSION_new();
    bool is_made = session && cipher &&
                   openssl.SSL_SESSION_set1_master_key(session, tls->psk.bytes, DIGEST_SIZE) &&
                   openssl.SSL_SESSION_set_cipher(session, cipher) &&
                   openssl.SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
    if (is_made)
        *made = session;
    else
        openssl.SSL_SESSION_free(session);
    return is_made;
}

static int offer_psk(SSL *ssl, const EVP_MD *hash, const unsigned char **identity, size_t *size,
                     SSL_SESSION **session)
{
    (void)hash; /* there is one suite */
    *identity = psk_identity;
    *size = sizeof psk_identity;
    return make_psk_session(ssl, session);
}

static int find_psk(SSL *ssl, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
    (void)identity, (void)size; /* each connection has one key */
    return make_psk_session(ssl, session);
}

/* ---- Contexts ---- */

static int refuse_file(const char *option, const char *path, parcel_error *error)
{
    const char *reason = openssl_take_error();
    parcel_error doing;
    fail(&doing, 0, "cannot use %s \"%s\"", option, path);
    return access(path, R_OK) != 0 ? fail_errno(error, PARCEL_EINVAL, doing.text)
                                   : fail(error, PARCEL_EINVAL, "%s: %s", doing.text, reason);
}

/* An authority in ca_file is trusted even if it is not a root. A name counts only where RFC 9525
 * puts it, or a client's certificate could pose as the server that its common name spells. */
static int load_certificates(SSL_CTX *made, const struct tls_context *context, parcel_error *error)
{
    static char no_password[] = ""; /* or else OpenSSL would ask the terminal for one */
    const char(*paths)[PATH_MAX] = context->paths;
    X509_VERIFY_PARAM *rules = openssl.SSL_CTX_get0_param(made);
    openssl.X509_VERIFY_PARAM_set_flags(rules, X509_V_FLAG_PARTIAL_CHAIN);
    openssl.X509_VERIFY_PARAM_set_hostflags(rules, X509_CHECK_FLAG_NEVER_CHECK_SUBJECT |
                                                       X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    openssl.SSL_CTX_set_default_passwd_cb_userdata(made, no_password);
    if (openssl.SSL_CTX_use_certificate_chain_file(made, paths[CERTIFICATE]) != 1)
        return refuse_file("certificate_file", paths[CERTIFICATE], error);
    if (openssl.SSL_CTX_use_PrivateKey_file(made, paths[PRIVATE_KEY], SSL_FILETYPE_PEM) != 1 ||
        openssl.SSL_CTX_check_private_key(made) != 1)
        return refuse_file("private_key_file", paths[PRIVATE_KEY], error);
    if (openssl.SSL_CTX_load_verify_locations(made, paths[AUTHORITIES], NULL) != 1)
        return refuse_file("ca_file", paths[AUTHORITIES], error);
    return key_file_keep_private(paths[PRIVATE_KEY], error);
}

/* Whatever the system's own configuration says. */
static bool restrict_protocol(SSL_CTX *context)
{
    openssl.SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
    openssl.SSL_CTX_ctrl(context, SSL_CTRL_MODE, SSL_MODE_RELEASE_BUFFERS, NULL);
    return openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) &&
           openssl.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
           openssl.SSL_CTX_set_num_tickets(context, 0);
}

static uint64_t version_of_files(const struct tls_context *context)
{
    uint64_t version = 0;
    for (int i = 0; context->has_files && i < FILES; i++) {
        struct stat file = {0};
        stat(context->paths[i], &file);
        version = hash_pair(hash_pair(version, file.st_ino), (uint64_t)file.st_size);
        version = hash_pair(version, hash_bytes(&file.st_ctim, sizeof file.st_ctim));
    }
    return version;
}

/* A failure keeps the old ones, since the files may be halfway through a renewal. */
int tls_context_refresh(struct tls_context *context, parcel_error *error)
{
    int status = 0;
    uint64_t version = version_of_files(context);
    if (context->current && version == context->version)
        return 0;
    openssl.ERR_clear_error();
    SSL_CTX *made = openssl.SSL_CTX_new(openssl.TLS_method());
    if (!made || !restrict_protocol(made)) {
        status = fail(error, PARCEL_ESYSTEM, "cannot set up TLS 1.3: %s", openssl_take_error());
    } else if (context->has_files) {
        status = load_certificates(made, context, error);
    } else {
        openssl.SSL_CTX_set_psk_use_session_callback(made, offer_psk);
        openssl.SSL_CTX_set_psk_find_session_callback(made, find_psk);
    }
    openssl.SSL_CTX_free(status < 0 ? made : context->current); /* connections hold their own */
    if (status == 0) {
        context->current = made;
        context->version = version;
    }
    return status;
}

int tls_context_create(const struct certificate_files *files, struct tls_context **context,
                       parcel_error *error)
{
    int status = openssl_load(error);
    if (status < 0)
        return status;
    struct tls_context *made = calloc(1, sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    made->has_files = files != NULL;
    if (files) {
        file_absolute_path(files->certificate, made->paths[CERTIFICATE]);
        file_absolute_path(files->private_key, made->paths[PRIVATE_KEY]);
        file_absolute_path(files->ca, made->paths[AUTHORITIES]);
    }
    status = tls_context_refresh(made, error);
    if (status < 0)
        free(made);
    else
        *context = made;
    return status;
}

void tls_context_free(struct tls_context *context)
{
    if (context)
        openssl.SSL_CTX_free(context->current);
    free(context);
}

/* ---- Connections ---- */

static bool expect_host(SSL *ssl, const char *host)
{
    return host[0] && (openssl.X509_VERIFY_PARAM_set1_ip_asc(openssl.SSL_get0_param(ssl), host) ||
                       openssl.SSL_set1_host(ssl, host));
}

/* With a pre-shared key no CA is loaded, so a server that shows a certificate instead is refused.
 */
static bool prepare(struct tls *tls, const struct tls_request *request)
{
    SSL *ssl = tls->ssl;
    openssl.SSL_set0_rbio(ssl, openssl.BIO_new(openssl.BIO_s_mem()));
    openssl.SSL_set0_wbio(ssl, openssl.BIO_new(openssl.BIO_s_mem()));
    (request->is_client ? openssl.SSL_set_connect_state : openssl.SSL_set_accept_state)(ssl);
    if (request->is_client || !request->psk)
        openssl.SSL_set_verify(ssl, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    if (request->psk)
        tls->psk = *request->psk;
    tls->key_name = request->key_name;
    tls->has_psk = request->psk != NULL;
    return openssl.SSL_get_rbio(ssl) && openssl.SSL_get_wbio(ssl) &&
           openssl.SSL_set_ex_data(ssl, 0, tls) &&
           (request->psk || !request->is_client || expect_host(ssl, request->host));
}

struct tls *tls_open(struct tls_context *context, const struct tls_request *request)
{
    struct tls *tls = calloc(1, sizeof *tls);
    if (tls && (tls->ssl = openssl.SSL_new(context->current)) != NULL && prepare(tls, request))
        return tls;
    tls_close(tls);
    openssl.ERR_clear_error();
    return NULL;
}

void tls_close(struct tls *tls)
{
    if (!tls)
        return;
    openssl.SSL_free(tls->ssl);
    explicit_bzero(tls, sizeof *tls);
    free(tls);
}

bool tls_is_established(const struct tls *tls)
{
    return tls->is_established;
}

static bool take_output(struct tls *tls, struct bytes *outgoing)
{
    BIO *bio = openssl.SSL_get_wbio(tls->ssl);
    int size = (int)openssl.BIO_ctrl_pending(bio);
    if (size == 0)
        return true;
    unsigned char *end = bytes_reserve(outgoing, (size_t)size);
    if (!end || openssl.BIO_read(bio, end, size) != size)
        return false;
    outgoing->size += (size_t)size;
    return true;
}

/* `result` is from a call that did not succeed, which may only need more input. */
static int explain(const struct tls *tls, int result, parcel_error *why)
{
    if (openssl.SSL_get_error(tls->ssl, result) == SSL_ERROR_WANT_READ)
        return 0;
    long verdict = openssl.SSL_get_verify_result(tls->ssl);
    const char *reason = openssl_take_error();
    if (verdict != X509_V_OK)
        return fail(why, PARCEL_EREFUSED, "has a certificate that is not accepted: %s",
                    openssl.X509_verify_cert_error_string(verdict));
    if (tls->has_psk && !tls->is_established)
        return fail(why, PARCEL_EREFUSED,
                    "has another %s, or the handshake was altered on the way (TLS: %s)",
                    tls->key_name, reason);
    return fail(why, PARCEL_EREFUSED, "%s (TLS: %s)",
                tls->has_psk ? "sent something that failed authentication"
                             : "refused this end's certificate, or sent something that failed "
                               "authentication",
                reason);
}

static int shake_hands(struct tls *tls, parcel_error *why)
{
    int result = openssl.SSL_do_handshake(tls->ssl);
    if (result != 1)
        return explain(tls, result, why);
    if (tls->has_psk && !openssl.SSL_session_reused(tls->ssl))
        return fail(why, PARCEL_EREFUSED, "did not use the access key in its TLS handshake");
    tls->is_established = true;
    explicit_bzero(&tls->psk, sizeof tls->psk);
    return 0;
}

static int decrypt(struct tls *tls, struct bytes *plaintext, parcel_error *why)
{
    enum { STEP = 4096 };
    for (unsigned char *end; (end = bytes_reserve(plaintext, STEP)) != NULL;) {
        int result = openssl.SSL_read(tls->ssl, end, STEP);
        if (result <= 0)
            return explain(tls, result, why);
        plaintext->size += (size_t)result;
    }
    return PARCEL_ENOMEM;
}

int tls_receive(struct tls *tls, struct bytes *incoming, struct bytes *plaintext,
                struct bytes *outgoing, parcel_error *why)
{
    int status = 0;
    openssl.ERR_clear_error();
    do { /* in parts, since a memory BIO never shrinks */
        int size = (int)min_u64(incoming->size, TLS_RECORD_SIZE);
        if (size > 0 &&
            openssl.BIO_write(openssl.SSL_get_rbio(tls->ssl), incoming->data, size) != size)
            return PARCEL_ENOMEM;
        bytes_consume(incoming, (size_t)size);
        if (!tls->is_established)
            status = shake_hands(tls, why);
        if (tls->is_established)
            status = decrypt(tls, plaintext, why);
    } while (status == 0 && incoming->size > 0);
    return take_output(tls, outgoing) ? status : PARCEL_ENOMEM;
}

bool tls_send(struct tls *tls, struct bytes *plaintext, struct bytes *outgoing)
{
    int size = (int)min_u64(plaintext->size, TLS_RECORD_SIZE);
    bool is_key_fresh = ++tls->records_sent % RECORDS_PER_KEY != 0 ||
                        openssl.SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    if (!is_key_fresh || openssl.SSL_write(tls->ssl, plaintext->data, size) != size) {
        openssl.ERR_clear_error();
        return false;
    }
    bytes_consume(plaintext, (size_t)size);
    return take_output(tls, outgoing);
}

bool tls_export(struct tls *tls, const char *label, struct digest *secret)
{
    return openssl.SSL_export_keying_material(tls->ssl, secret->bytes, DIGEST_SIZE, label,
                                              strlen(label), NULL, 0, 0) == 1;
}
