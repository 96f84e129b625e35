/* A non-blocking TCP connection, with or without TLS. One thread at a time may use it. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

#include <openssl/types.h>
#include <sys/uio.h>

struct tcp_socket {
    int fd;
    SSL *tls;            /* NULL: in the clear */
    struct batch *batch; /* of a lane with TLS */
    int last_errno;      /* of the last system call under TLS; 0 after the end of the stream */
    uint32_t records;    /* written under the present TLS key */
};

/* AES-GCM is safe for about 2^24.5 full records under one key (RFC 8446, section 5.5). */
#define TLS_RECORDS_PER_KEY (1U << 23)

/* Applies tcp.congestion. BBR's pacing outlives a change, so call this before connecting or
 * listening. A socket works without it. */
bool tcp_choose_congestion(int fd, const struct settings *settings, struct error *error);

/* Takes `fd`, on failure too. */
struct tcp_socket *tcp_socket_new(int fd, const struct settings *settings, struct error *error);

/* Accepts NULL. */
void tcp_socket_free(struct tcp_socket *socket);

/* The handshake is the caller's to drive. */
bool tcp_socket_start_tls(struct tcp_socket *socket, SSL_CTX *tls, struct error *error);

/* Readies an authenticated connection for content. Without `encrypt`, TLS ends here. */
bool tcp_socket_become_lane(struct tcp_socket *socket, bool encrypt, struct error *error);

/* Each returns how many bytes moved, 0 if it would have to wait, and -1 with `error` filled. The
 * end of the stream is an error. A write that stopped short must go on with the bytes it left. */
ssize_t tcp_socket_read(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                        struct error *error);
ssize_t tcp_socket_write(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                         struct error *error);

/* Like a write, in the clear only, with no copy: the kernel goes on reading the file's pages after
 * this returns, even after a reset, until the other end has read the bytes. */
ssize_t tcp_socket_lend(struct tcp_socket *socket, int file, uint64_t offset, size_t size,
                        struct error *error);

/* The same for the pages that a pipe holds. */
ssize_t tcp_socket_splice(struct tcp_socket *socket, int pipe, size_t size, struct error *error);

/* Whether TLS holds bytes that no readiness event will tell of. */
bool tcp_socket_has_unread(const struct tcp_socket *socket);

/* Fills `error` after a TLS call on the socket has failed for good. Returns false. */
bool tcp_socket_tls_error(const struct tcp_socket *socket, struct error *error);
