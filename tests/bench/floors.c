/* floors KIND SIZE COUNT: the seconds that bare code needs for the same bytes. */
#include "common/util.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* As in tensord's runs. */
#define STREAMS 2
#define DESTINATIONS 2

static size_t size;
static size_t count;

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "floors: cannot %s\n", what);
        exit(EXIT_FAILURE);
    }
}

static uint8_t *touched_buffer(int fill)
{
    uint8_t *buffer = malloc(size);
    require(buffer, "allocate");
    return memset(buffer, fill, size);
}

static int64_t time_memcpy(void)
{
    uint8_t *source = touched_buffer(1);
    uint8_t *destination = touched_buffer(2);
    int64_t start = monotonic_now();
    for (size_t i = 0; i < count; i++) {
        source[i % size] = (uint8_t)i;
        memcpy(destination, source, size);
        __asm__ volatile("" : : "r"(destination) : "memory");
    }
    int64_t elapsed = monotonic_now() - start;
    require(memcmp(source, destination, size) == 0, "copy");
    free(source);
    free(destination);
    return elapsed;
}

static SSL *start_tls(int fd, bool is_server)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    if (is_server) {
        EVP_PKEY *key = EVP_EC_gen("P-256");
        X509 *certificate = X509_new();
        X509_set_pubkey(certificate, key);
        X509_gmtime_adj(X509_getm_notBefore(certificate), 0);
        X509_gmtime_adj(X509_getm_notAfter(certificate), 60);
        X509_sign(certificate, key, EVP_sha256());
        SSL_CTX_use_certificate(context, certificate);
        SSL_CTX_use_PrivateKey(context, key);
    }
    SSL *tls = SSL_new(context);
    BIO *batches = BIO_push(BIO_new(BIO_f_buffer()), BIO_new_socket(fd, BIO_NOCLOSE));
    BIO_set_buffer_size(batches, 256 * KIB);
    SSL_set_bio(tls, batches, batches);
    require((is_server ? SSL_accept(tls) : SSL_connect(tls)) == 1, "shake hands");
    return tls;
}

/* Forks a process that runs `serve` on one end of a new connection, and returns the other end. */
static int connect_to_child(void (*serve)(int fd))
{
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof(address);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, 1) == 0 &&
                getsockname(listener, (struct sockaddr *)&address, &length) == 0,
            "listen");
    if (fork() == 0) {
        serve(accept(listener, NULL, NULL));
        _exit(EXIT_SUCCESS);
    }
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(connect(fd, (struct sockaddr *)&address, length) == 0, "connect");
    return fd;
}

static void send_tls(int fd)
{
    uint8_t *source = touched_buffer(1);
    SSL *tls = start_tls(fd, true);
    size_t moved;
    uint8_t go;
    require(SSL_read_ex(tls, &go, 1, &moved), "read");
    for (size_t i = 0; i < count; i++)
        require(SSL_write_ex(tls, source, size, &moved), "write");
    require(BIO_flush(SSL_get_wbio(tls)) > 0, "write");
    free(source);
}

static int64_t time_tls(void)
{
    int fd = connect_to_child(send_tls);
    uint8_t *destination = touched_buffer(2);
    SSL *tls = start_tls(fd, false);

    int64_t start = monotonic_now();
    size_t moved;
    require(SSL_write_ex(tls, "!", 1, &moved) && BIO_flush(SSL_get_wbio(tls)) > 0, "write");
    for (size_t i = 0; i < count; i++)
        for (size_t at = 0; at < size; at += moved)
            require(SSL_read_ex(tls, destination + at, size - at, &moved), "read");
    int64_t elapsed = monotonic_now() - start;
    require(!memchr(destination, 2, size), "receive the bytes");
    free(destination);
    wait(NULL);
    return elapsed;
}

/* A memfd, in huge pages where the kernel gives them. */
static uint8_t *shared_buffer(size_t bytes, int fill, int *file)
{
    *file = memfd_create("floors", 0);
    uint8_t *place = aligned_alloc(2 * MIB, roundup(bytes, 2 * MIB));
    require(place && ftruncate(*file, (off_t)bytes) == 0 &&
                mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, *file, 0) ==
                    place,
            "allocate");
    madvise(memset(place, fill, bytes), bytes, MADV_COLLAPSE);
    return place;
}

static void send_share(int fd)
{
    int file;
    size_t share = size / STREAMS;
    shared_buffer(share, 1, &file);
    uint8_t go;
    require(write(fd, "!", 1) == 1 && read(fd, &go, 1) == 1, "start");
    for (size_t i = 0; i < count; i++)
        for (off_t at = 0; (size_t)at < share;)
            require(sendfile(fd, file, &at, share - (size_t)at) > 0, "send");
    require(read(fd, &go, 1) <= 0, "end");
}

struct share {
    int fd;
    uint8_t *destinations;
    pthread_t thread;
};

static void *receive_share(void *argument)
{
    struct share *share = argument;
    size_t bytes = size / STREAMS;
    require(write(share->fd, "!", 1) == 1, "start");
    for (size_t i = 0; i < count; i++)
        require(recv(share->fd, share->destinations + i % DESTINATIONS * bytes, bytes,
                     MSG_WAITALL) == (ssize_t)bytes,
                "read");
    return NULL;
}

/* tensord's way of moving lent bytes, with no protocol and no clients. */
static int64_t time_sendfile(void)
{
    struct share shares[STREAMS];
    for (struct share *share = shares; share < shares + STREAMS; share++)
        share->fd = connect_to_child(send_share);
    for (struct share *share = shares; share < shares + STREAMS; share++) {
        share->destinations = shared_buffer(DESTINATIONS * (size / STREAMS), 2, &(int){0});
        require(read(share->fd, &(uint8_t){0}, 1) == 1, "start");
    }
    int64_t start = monotonic_now();
    for (struct share *share = shares; share < shares + STREAMS; share++)
        require(pthread_create(&share->thread, NULL, receive_share, share) == 0, "start a thread");
    for (struct share *share = shares; share < shares + STREAMS; share++)
        pthread_join(share->thread, NULL);
    int64_t elapsed = monotonic_now() - start;
    for (struct share *share = shares; share < shares + STREAMS; share++) {
        require(!memchr(share->destinations, 2, size / STREAMS), "receive the bytes");
        shutdown(share->fd, SHUT_WR);
        wait(NULL);
    }
    return elapsed;
}

/* Passes bytes both ways, sleeping between them, until either end closes. */
static void relay(int first, int second)
{
    struct pollfd ends[] = {{first, POLLIN, 0}, {second, POLLIN, 0}};
    uint8_t *buffer = touched_buffer(0);
    for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
        setsockopt(ends[i].fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    for (ssize_t got = 1; got > 0 && poll(ends, ARRAY_SIZE(ends), -1) > 0;) {
        int from = !ends[0].revents;
        got = read(ends[from].fd, buffer, size);
        require(got <= 0 || write(ends[!from].fd, buffer, (size_t)got) == got, "pass on");
    }
    free(buffer);
}

/* Like connect_to_child, over a Unix socket. */
static int pair_with_child(void (*serve)(int fd))
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "make a socket");
    if (fork() == 0) {
        close(ends[0]);
        serve(ends[1]);
        _exit(EXIT_SUCCESS);
    }
    close(ends[1]);
    return ends[0];
}

static void far_client(int fd)
{
    relay(fd, fd);
}

static void far_daemon(int fd)
{
    relay(fd, pair_with_child(far_client));
}

static void near_daemon(int fd)
{
    relay(fd, connect_to_child(far_daemon));
}

/* Round trips through tensord's four processes, with no protocol. */
static int64_t time_relay(void)
{
    int fd = pair_with_child(near_daemon);
    uint8_t *buffer = touched_buffer(1);
    int64_t start = 0;
    for (size_t i = 0; i <= count; i++) {
        require(write(fd, buffer, size) == (ssize_t)size &&
                    recv(fd, buffer, size, MSG_WAITALL) == (ssize_t)size,
                "get an answer");
        start = i ? start : monotonic_now();
    }
    free(buffer);
    return monotonic_now() - start;
}

int main(int argument_count, char **arguments)
{
    static const struct {
        const char *name;
        int64_t (*time)(void);
    } kinds[] = {{"memcpy", time_memcpy},
                 {"tls", time_tls},
                 {"sendfile", time_sendfile},
                 {"relay", time_relay}};
    require(argument_count == 4, "run without memcpy|tls|sendfile|relay SIZE COUNT");
    size = strtoull(arguments[2], NULL, 10);
    count = strtoull(arguments[3], NULL, 10);
    require(size && count, "time nothing");
    size_t kind = 0;
    while (strcmp(arguments[1], kinds[kind].name) != 0)
        require(++kind < ARRAY_SIZE(kinds), "time that");
    printf("%.9f\n", (double)kinds[kind].time() / SECOND);
    return EXIT_SUCCESS;
}
