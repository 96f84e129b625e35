#include "daemon/transport/tcp/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <unistd.h>

#define RECORD_SIZE ((size_t)SSL3_RT_MAX_PLAIN_LENGTH)
/* What one system call carries under TLS. It stays in a core's cache on its way. */
#define BATCH_SIZE (16 * RECORD_SIZE)
#define BATCH_BUFFER_SIZE (BATCH_SIZE + 2 * RECORD_SIZE)

/* Records that are not all sent yet. TLS only ever adds to them, so that a change of keys never
 * waits for the socket, which would stop reading too. */
struct batch {
    size_t sealed; /* how many of the caller's bytes they hold */
    size_t sent;
    size_t size;
    uint8_t records[BATCH_BUFFER_SIZE];
};

/* The least TCP_USER_TIMEOUT, which also runs while a healthy reader waits for a CPU. */
#define STALL_LIMIT_MIN (10 * SECOND)

static bool must_wait(int errno_value)
{
    return errno_value == EAGAIN || errno_value == EINTR;
}

/* OpenSSL's own socket BIO raises SIGPIPE. */
static int bio_write(BIO *bio, const char *data, int size)
{
    struct tcp_socket *socket = BIO_get_data(bio);
    struct batch *batch = socket->batch;
    if (batch && (size_t)size > sizeof(batch->records) - batch->size)
        return -1;
    if (batch) {
        memcpy(batch->records + batch->size, data, (size_t)size);
        batch->size += (size_t)size;
        return size;
    }
    ssize_t sent = send(socket->fd, data, (size_t)size, MSG_NOSIGNAL);
    socket->last_errno = sent < 0 ? errno : 0;
    BIO_clear_retry_flags(bio);
    if (must_wait(socket->last_errno))
        BIO_set_retry_write(bio);
    return (int)sent;
}

static int bio_read(BIO *bio, char *data, int size)
{
    struct tcp_socket *socket = BIO_get_data(bio);
    ssize_t received = recv(socket->fd, data, (size_t)size, 0);
    socket->last_errno = received < 0 ? errno : 0;
    BIO_clear_retry_flags(bio);
    if (must_wait(socket->last_errno))
        BIO_set_retry_read(bio);
    return (int)received;
}

static long bio_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio;
    (void)number;
    (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static BIO_METHOD *bio_method;

static void make_bio_method(void)
{
    bio_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "tensord socket");
    if (bio_method) {
        BIO_meth_set_write(bio_method, bio_write);
        BIO_meth_set_read(bio_method, bio_read);
        BIO_meth_set_ctrl(bio_method, bio_control);
    }
}

bool tcp_choose_congestion(int fd, const struct settings *settings, struct error *error)
{
    const char *name = settings->tcp.congestion;
    if (!name || setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name)) == 0)
        return true;
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "tcp.congestion = %s is ignored: it is not among the sysctl "
                     "net.ipv4.tcp_allowed_congestion_control",
                     name);
}

/* Neither of these is needed for correctness, so a refusal is let pass. */
static void tune(int fd, const struct settings *settings)
{
    int64_t stall_limit = MAX(2 * settings->timeouts.peer, STALL_LIMIT_MIN) / MILLISECOND;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){(int)MIN(stall_limit, INT_MAX)},
               sizeof(int));
}

struct tcp_socket *tcp_socket_new(int fd, const struct settings *settings, struct error *error)
{
    struct tcp_socket *socket = malloc(sizeof(*socket));
    if (!socket) {
        close(fd);
        error_no_memory(error);
        return NULL;
    }
    *socket = (struct tcp_socket){.fd = fd};
    tune(fd, settings);
    return socket;
}

void tcp_socket_free(struct tcp_socket *socket)
{
    if (!socket)
        return;
    SSL_free(socket->tls);
    free(socket->batch);
    close(socket->fd);
    free(socket);
}

static BIO *bio_new(struct tcp_socket *socket)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_bio_method);
    BIO *bio = bio_method ? BIO_new(bio_method) : NULL;
    if (bio)
        BIO_set_data(bio, socket);
    return bio;
}

bool tcp_socket_start_tls(struct tcp_socket *socket, SSL_CTX *tls, struct error *error)
{
    socket->tls = SSL_new(tls);
    BIO *bio = socket->tls ? bio_new(socket) : NULL;
    if (!bio)
        return error_no_memory(error);
    SSL_set_bio(socket->tls, bio, bio);
    SSL_set_mode(socket->tls, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    return true;
}

/* Reading goes through a buffer of its own, since with a long read-ahead OpenSSL 3.0 moves what is
 * left of that for every record. */
bool tcp_socket_become_lane(struct tcp_socket *socket, bool encrypt, struct error *error)
{
    if (!encrypt) {
        SSL_free(socket->tls);
        socket->tls = NULL;
        return true;
    }
    BIO *buffer = BIO_new(BIO_f_buffer());
    bool is_sized = buffer && BIO_set_read_buffer_size(buffer, BATCH_BUFFER_SIZE) > 0;
    if (is_sized && (socket->batch = malloc(sizeof(*socket->batch))))
        memset(socket->batch, 0, offsetof(struct batch, records));
    BIO *bio = socket->batch ? bio_new(socket) : NULL;
    if (!bio) {
        BIO_free(buffer);
        return error_no_memory(error);
    }
    SSL_set0_rbio(socket->tls, BIO_push(buffer, bio));
    SSL_clear_mode(socket->tls, SSL_MODE_RELEASE_BUFFERS);
    return true;
}

static bool connection_lost(int errno_value, struct error *error)
{
    if (errno_value == 0)
        return error_set(error, STATUS_UNAVAILABLE, "the connection was closed");
    error_set_errno(error, errno_value, "the connection was lost");
    error->status = STATUS_UNAVAILABLE;
    return false;
}

bool tcp_socket_tls_error(const struct tcp_socket *socket, struct error *error)
{
    unsigned long code = ERR_peek_error();
    const char *reason = code ? ERR_reason_error_string(code) : NULL;
    ERR_clear_error();
    if (!reason || ERR_GET_REASON(code) == SSL_R_UNEXPECTED_EOF_WHILE_READING)
        return connection_lost(socket->last_errno, error);
    return error_set(error, STATUS_UNAVAILABLE, "TLS failed: %s", reason);
}

/* What a call returns when TLS has stopped it after `done` bytes. */
static ssize_t tls_stopped(struct tcp_socket *socket, size_t done, struct error *error)
{
    int cause = SSL_get_error(socket->tls, 0);
    if (cause == SSL_ERROR_WANT_READ || cause == SSL_ERROR_WANT_WRITE)
        return (ssize_t)done;
    tcp_socket_tls_error(socket, error);
    return -1;
}

static ssize_t system_call_result(ssize_t moved, struct error *error)
{
    if (moved > 0)
        return moved;
    if (moved < 0 && must_wait(errno))
        return 0;
    connection_lost(moved < 0 ? errno : 0, error);
    return -1;
}

bool tcp_socket_has_unread(const struct tcp_socket *socket)
{
    return socket->tls && (SSL_has_pending(socket->tls) || BIO_pending(SSL_get_rbio(socket->tls)));
}

static ssize_t read_tls(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                        struct error *error)
{
    size_t done = 0;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        for (size_t filled = 0, got; filled < part->iov_len; filled += got, done += got) {
            /* Once TLS has no bytes buffered, another read would most likely find none. */
            if (done && !tcp_socket_has_unread(socket))
                return (ssize_t)done;
            if (!SSL_read_ex(socket->tls, (uint8_t *)part->iov_base + filled,
                             part->iov_len - filled, &got))
                return tls_stopped(socket, done, error);
        }
    }
    return (ssize_t)done;
}

ssize_t tcp_socket_read(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                        struct error *error)
{
    if (socket->tls)
        return read_tls(socket, parts, count, error);
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    return system_call_result(recvmsg(socket->fd, &message, 0), error);
}

struct cursor {
    const struct iovec *part;
    const struct iovec *end;
    size_t offset;
};

static struct bytes cursor_take(struct cursor *cursor, size_t limit)
{
    struct bytes taken = {(uint8_t *)cursor->part->iov_base + cursor->offset,
                          MIN(cursor->part->iov_len - cursor->offset, limit)};
    cursor->offset += taken.size;
    if (cursor->offset == cursor->part->iov_len)
        *cursor = (struct cursor){cursor->part + 1, cursor->end, 0};
    return taken;
}

/* Small parts share a record, put together in `spare`. */
static struct bytes next_record(struct cursor *cursor, uint8_t *spare)
{
    struct bytes part = cursor_take(cursor, RECORD_SIZE);
    if (part.size == RECORD_SIZE || cursor->part == cursor->end)
        return part;
    size_t size = 0;
    while (true) {
        memcpy(spare + size, part.data, part.size);
        size += part.size;
        if (size == RECORD_SIZE || cursor->part == cursor->end)
            return (struct bytes){spare, size};
        part = cursor_take(cursor, RECORD_SIZE - size);
    }
}

/* Encrypts up to a batch. */
static ssize_t seal(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                    struct error *error)
{
    uint8_t spare[RECORD_SIZE];
    size_t done = 0;
    for (struct cursor cursor = {parts, parts + count, 0};
         cursor.part < cursor.end && done < BATCH_SIZE;) {
        struct bytes record = next_record(&cursor, spare);
        size_t written;
        if (!SSL_write_ex(socket->tls, record.data, record.size, &written))
            return tls_stopped(socket, done, error);
        done += written;
        if (++socket->records >= TLS_RECORDS_PER_KEY &&
            SSL_key_update(socket->tls, SSL_KEY_UPDATE_NOT_REQUESTED))
            socket->records = 0;
        /* A record that had to wait is finished as it was, though more has been queued since. */
        if (written < record.size)
            break;
    }
    return (ssize_t)done;
}

/* Bytes count as written only once the kernel has them, so that the caller comes back for the rest.
 */
static ssize_t write_batch(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                           struct error *error)
{
    struct batch *batch = socket->batch;
    if (!batch->sealed) {
        ssize_t sealed = seal(socket, parts, count, error);
        if (sealed <= 0)
            return sealed;
        batch->sealed = (size_t)sealed;
    }
    ssize_t sent = system_call_result(
        send(socket->fd, batch->records + batch->sent, batch->size - batch->sent, MSG_NOSIGNAL),
        error);
    if (sent < 0 || (batch->sent += (size_t)sent) < batch->size)
        return MIN(sent, 0);
    size_t written = batch->sealed;
    batch->sealed = batch->sent = batch->size = 0;
    return (ssize_t)written;
}

ssize_t tcp_socket_write(struct tcp_socket *socket, const struct iovec *parts, size_t count,
                         struct error *error)
{
    if (socket->tls)
        return (socket->batch ? write_batch : seal)(socket, parts, count, error);
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    return system_call_result(sendmsg(socket->fd, &message, MSG_NOSIGNAL), error);
}

ssize_t tcp_socket_lend(struct tcp_socket *socket, int file, uint64_t offset, size_t size,
                        struct error *error)
{
    return system_call_result(sendfile(socket->fd, file, &(off_t){(off_t)offset}, size), error);
}

ssize_t tcp_socket_splice(struct tcp_socket *socket, int pipe, size_t size, struct error *error)
{
    return system_call_result(splice(pipe, NULL, socket->fd, NULL, size, SPLICE_F_NONBLOCK), error);
}
