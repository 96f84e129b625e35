/* TLS 1.3 in which the cluster key is the only credential. Loop thread only. */
#pragma once

#include "common/cluster_key.h"
#include "daemon/transport/tcp/socket.h"

struct tls;

/* It has no key until tls_set_keys. */
struct tls *tls_new(struct error *error);

/* After every handshake has ended. Accepts NULL. */
void tls_free(struct tls *tls);

/* For handshakes from now on. Connections that are already made stay. */
void tls_set_keys(struct tls *tls, const struct cluster_keys *keys);

bool tls_has_keys(const struct tls *tls, const struct cluster_keys *keys);

/* Names the key that dials, and gives nothing of it away, so that two hosts can be compared. */
struct key_name {
    char text[17];
};
struct key_name tls_key_name(const struct tls *tls);

/* Whether a daemon that dials with this key is let in. */
bool tls_accepts(const struct tls *tls, struct key_name name);

size_t tls_key_count(const struct tls *tls);

/* The secret of the key that dials. */
struct bytes tls_first_key(const struct tls *tls);

bool tls_start(struct tls *tls, struct tcp_socket *socket, bool is_dialler, struct error *error);

enum handshake {
    HANDSHAKE_DONE,
    HANDSHAKE_WANTS_READ,
    HANDSHAKE_WANTS_WRITE,
    HANDSHAKE_FAILED, /* UNAUTHENTICATED if the other end speaks TLS but has none of our keys */
};

enum handshake tls_shake_hands(struct tcp_socket *socket, struct error *error);

/* Whether a handshake that has not ended yet began with one of our keys. */
bool tls_is_promising(const struct tcp_socket *socket);
