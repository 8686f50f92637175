/* OpenSSL, loaded when a port first encrypts, so that no other program pays for it. Only what 1.1.1
 * has is used. */
#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <parcel/parcel.h>

// clang-format off
#define OPENSSL_FUNCTIONS(X) \
    X(BIO_ctrl_pending) X(BIO_new) X(BIO_read) X(BIO_s_mem) X(BIO_write) \
    X(ERR_clear_error) X(ERR_peek_error) X(ERR_reason_error_string) \
    X(EVP_CIPHER_CTX_ctrl) X(EVP_CIPHER_CTX_free) X(EVP_CIPHER_CTX_new) X(EVP_CipherFinal_ex) \
    X(EVP_CipherInit_ex) X(EVP_CipherUpdate) X(EVP_aes_128_gcm) X(OPENSSL_init_ssl) \
    X(SSL_CIPHER_find) X(SSL_CTX_check_private_key) X(SSL_CTX_clear_options) X(SSL_CTX_ctrl) \
    X(SSL_CTX_free) X(SSL_CTX_load_verify_locations) X(SSL_CTX_new) X(SSL_CTX_set_ciphersuites) \
    X(SSL_CTX_set_default_passwd_cb_userdata) X(SSL_CTX_set_num_tickets) \
    X(SSL_CTX_set_psk_find_session_callback) X(SSL_CTX_set_psk_use_session_callback) \
    X(SSL_CTX_use_PrivateKey_file) X(SSL_CTX_use_certificate_chain_file) \
    X(SSL_SESSION_free) X(SSL_SESSION_new) X(SSL_SESSION_set1_master_key) \
    X(SSL_SESSION_set_cipher) X(SSL_SESSION_set_protocol_version) \
    X(SSL_do_handshake) X(SSL_export_keying_material) X(SSL_free) X(SSL_get0_param) \
    X(SSL_get_error) X(SSL_get_ex_data) X(SSL_get_rbio) X(SSL_get_verify_result) X(SSL_get_wbio) \
    X(SSL_key_update) X(SSL_new) X(SSL_read) X(SSL_session_reused) X(SSL_set0_rbio) \
    X(SSL_set0_wbio) X(SSL_set1_host) X(SSL_set_accept_state) X(SSL_set_connect_state) \
    X(SSL_set_ex_data) X(SSL_set_verify) X(SSL_write) X(TLS_method) \
    X(SSL_CTX_get0_param) X(X509_VERIFY_PARAM_set_flags) X(X509_VERIFY_PARAM_set_hostflags) \
    X(X509_VERIFY_PARAM_set1_ip_asc) X(X509_verify_cert_error_string)
// clang-format on

#define OPENSSL_POINTER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)

extern struct openssl {
    OPENSSL_FUNCTIONS(OPENSSL_POINTER)
} openssl;

/* Fails with ESYSTEM. */
int openssl_load(parcel_error *error);
/* Why this thread's last call failed. It empties the thread's queue of errors. */
const char *openssl_take_error(void);
