/* floors memcpy|tls SIZE COUNT: what bare code needs for the same bytes. Prints the seconds. */
#include "common/util.h"

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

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
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 256 * KIB);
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
    SSL_set_fd(tls, fd);
    require((is_server ? SSL_accept(tls) : SSL_connect(tls)) == 1, "shake hands");
    return tls;
}

static void send_all(int listener)
{
    uint8_t *source = touched_buffer(1);
    SSL *tls = start_tls(accept(listener, NULL, NULL), true);
    size_t moved;
    uint8_t go;
    require(SSL_read_ex(tls, &go, 1, &moved), "read");
    for (size_t i = 0; i < count; i++)
        require(SSL_write_ex(tls, source, size, &moved), "write");
    free(source);
}

static int64_t time_tls(void)
{
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof(address);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, 1) == 0 &&
                getsockname(listener, (struct sockaddr *)&address, &length) == 0,
            "listen");
    if (fork() == 0) {
        send_all(listener);
        _exit(EXIT_SUCCESS);
    }
    uint8_t *destination = touched_buffer(2);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(connect(fd, (struct sockaddr *)&address, length) == 0, "connect");
    SSL *tls = start_tls(fd, false);

    int64_t start = monotonic_now();
    size_t moved;
    require(SSL_write_ex(tls, "!", 1, &moved), "write");
    for (size_t i = 0; i < count; i++)
        for (size_t at = 0; at < size; at += moved)
            require(SSL_read_ex(tls, destination + at, size - at, &moved), "read");
    int64_t elapsed = monotonic_now() - start;
    require(!memchr(destination, 2, size), "receive the bytes");
    free(destination);
    wait(NULL);
    return elapsed;
}

int main(int argument_count, char **arguments)
{
    require(argument_count == 4, "run without memcpy|tls SIZE COUNT");
    size = strtoull(arguments[2], NULL, 10);
    count = strtoull(arguments[3], NULL, 10);
    require(size && count, "time nothing");
    int64_t elapsed = strcmp(arguments[1], "tls") == 0 ? time_tls() : time_memcpy();
    printf("%.9f\n", (double)elapsed / SECOND);
    return EXIT_SUCCESS;
}
