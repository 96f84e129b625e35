#include "daemon/peer/tls.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>

/* The suite's hash must be the key's, so there is only one. */
#define SUITE_NAME "TLS_AES_128_GCM_SHA256"
static const uint8_t suite_id[] = {0x13, 0x01};

struct tls {
    SSL_CTX *context;
    struct cluster_keys keys;
    struct key_name names[CLUSTER_KEYS_MAX]; /* the identities that go in the clear */
};

static struct tls *tls_of(const SSL *ssl)
{
    return SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl));
}

static SSL_SESSION *make_session(SSL *ssl, const uint8_t *secret)
{
    SSL_SESSION *session = SSL_SESSION_new();
    const SSL_CIPHER *suite = SSL_CIPHER_find(ssl, suite_id);
    if (session && suite && SSL_SESSION_set1_master_key(session, secret, CLUSTER_KEY_SIZE) &&
        SSL_SESSION_set_cipher(session, suite) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *hash, const unsigned char **identity, size_t *size,
                     SSL_SESSION **session)
{
    (void)hash;
    const struct tls *tls = tls_of(ssl);
    *identity = (const unsigned char *)tls->names[0].text;
    *size = strlen(tls->names[0].text);
    *session = make_session(ssl, tls->keys.secrets[0]);
    return *session != NULL;
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
    const struct tls *tls = tls_of(ssl);
    *session = NULL;
    for (size_t i = 0; i < tls->keys.count && !*session; i++) {
        if (bytes_equal((struct bytes){identity, size}, bytes_of_string(tls->names[i].text)))
            *session = make_session(ssl, tls->keys.secrets[i]);
    }
    return 1;
}

static bool configure(SSL_CTX *context)
{
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, SUITE_NAME) && SSL_CTX_set_num_tickets(context, 0);
}

/* OpenSSL builds its tables of algorithms at their first use, which would otherwise take
 * milliseconds of the loop's time in the first handshake. */
static void load_algorithms(void)
{
    EVP_PKEY_free(EVP_PKEY_Q_keygen(NULL, NULL, "X25519"));
    EVP_KDF_free(EVP_KDF_fetch(NULL, "TLS13-KDF", NULL));
    EVP_MAC_free(EVP_MAC_fetch(NULL, "HMAC", NULL));
    ERR_clear_error();
}

struct tls *tls_new(struct error *error)
{
    struct tls *tls = calloc(1, sizeof(*tls));
    if (!tls) {
        error_no_memory(error);
        return NULL;
    }
    load_algorithms();
    tls->context = SSL_CTX_new(TLS_method());
    if (tls->context && configure(tls->context) && SSL_CTX_set_app_data(tls->context, tls))
        return tls;
    const char *reason = ERR_reason_error_string(ERR_get_error());
    error_set(error, STATUS_INTERNAL, "cannot set up TLS: %s", reason ? reason : "no reason given");
    tls_free(tls);
    return NULL;
}

void tls_free(struct tls *tls)
{
    if (!tls)
        return;
    SSL_CTX_free(tls->context);
    explicit_bzero(tls, sizeof(*tls));
    free(tls);
}

static struct key_name name_key(const uint8_t *secret)
{
    struct bytes label = bytes_of_string("tensord key name");
    uint8_t digest[EVP_MAX_MD_SIZE] = {0};
    HMAC(EVP_sha256(), secret, CLUSTER_KEY_SIZE, label.data, label.size, digest, NULL);
    struct key_name name;
    for (size_t i = 0; i < sizeof(name.text) / 2; i++)
        snprintf(name.text + 2 * i, 3, "%02x", digest[i]);
    return name;
}

void tls_set_keys(struct tls *tls, const struct cluster_keys *keys)
{
    explicit_bzero(&tls->keys, sizeof(tls->keys));
    tls->keys.count = keys->count;
    for (size_t i = 0; i < keys->count; i++) {
        memcpy(tls->keys.secrets[i], keys->secrets[i], CLUSTER_KEY_SIZE);
        tls->names[i] = name_key(keys->secrets[i]);
    }
}

bool tls_has_keys(const struct tls *tls, const struct cluster_keys *keys)
{
    return keys->count == tls->keys.count &&
           CRYPTO_memcmp(keys->secrets, tls->keys.secrets, keys->count * CLUSTER_KEY_SIZE) == 0;
}

struct key_name tls_key_name(const struct tls *tls)
{
    return tls->names[0];
}

bool tls_accepts(const struct tls *tls, struct key_name name)
{
    for (size_t i = 0; i < tls->keys.count; i++)
        if (strcmp(tls->names[i].text, name.text) == 0)
            return true;
    return false;
}

size_t tls_key_count(const struct tls *tls)
{
    return tls->keys.count;
}

struct bytes tls_first_key(const struct tls *tls)
{
    return (struct bytes){tls->keys.secrets[0], CLUSTER_KEY_SIZE};
}

bool tls_start(struct tls *tls, struct tcp_socket *socket, bool is_dialler, struct error *error)
{
    if (!tcp_socket_start_tls(socket, tls->context, error))
        return false;
    if (is_dialler) {
        /* With no trust roots, every certificate fails, so only the key can end a handshake. */
        SSL_set_verify(socket->tls, SSL_VERIFY_PEER, NULL);
        SSL_set_connect_state(socket->tls);
    } else {
        SSL_set_accept_state(socket->tls);
    }
    return true;
}

/* OpenSSL has many errors for a wrong key, none of which mentions a key. */
static bool means_wrong_key(unsigned long code)
{
    switch (ERR_GET_REASON(code)) {
    case SSL_R_NO_SUITABLE_SIGNATURE_ALGORITHM:
    case SSL_R_NO_SHARED_SIGNATURE_ALGORITHMS:
    case SSL_R_NO_SHARED_CIPHER:
    case SSL_R_BINDER_DOES_NOT_VERIFY:
    case SSL_R_CERTIFICATE_VERIFY_FAILED:
    case SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE:
    case SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER:
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
        return true;
    default:
        return false;
    }
}

enum handshake tls_shake_hands(struct tcp_socket *socket, struct error *error)
{
    ERR_clear_error();
    int result = SSL_do_handshake(socket->tls);
    if (result == 1 && SSL_session_reused(socket->tls))
        return HANDSHAKE_DONE;
    int cause = SSL_get_error(socket->tls, result);
    if (cause == SSL_ERROR_WANT_READ)
        return HANDSHAKE_WANTS_READ;
    if (cause == SSL_ERROR_WANT_WRITE)
        return HANDSHAKE_WANTS_WRITE;

    if (result != 1 && !means_wrong_key(ERR_peek_error()))
        tcp_socket_tls_error(socket, error);
    else if (SSL_is_server(socket->tls))
        error_set(error, STATUS_UNAUTHENTICATED,
                  "it does not have this daemon's cluster key: give both hosts the same key_file");
    else
        error_set(error, STATUS_UNAUTHENTICATED,
                  "it does not accept this daemon's cluster key (%s): give both hosts the same "
                  "key_file",
                  tls_key_name(tls_of(socket->tls)).text);
    ERR_clear_error();
    return HANDSHAKE_FAILED;
}

bool tls_is_promising(const struct tcp_socket *socket)
{
    return SSL_session_reused(socket->tls);
}
