/* Network addresses as users write them: host, host:port, [v6], [v6]:port, or a bare IPv6 one. */
#pragma once

#include "common/error.h"

#include <sys/socket.h>

#define ADDRESS_DEFAULT_PORT 7470
#define ADDRESS_HOST_MAX 253

struct address {
    char host[ADDRESS_HOST_MAX + 1]; /* in lower case, without brackets */
    uint16_t port;                   /* 0 only if the text says so */
};

struct address_text {
    char text[ADDRESS_HOST_MAX + sizeof("[]:65535")];
};

/* Looks nothing up. Fails with INVALID_ARGUMENT. */
bool address_parse(struct bytes text, uint16_t default_port, struct address *address,
                   struct error *error);

/* "host:port" or "[v6]:port". */
struct address_text address_format(const struct address *address);

/* getaddrinfo for TCP, with its result and its AI_ `flags`. Without AI_NUMERICHOST it may block. */
struct addrinfo;
int address_resolve(const struct address *address, int flags, struct addrinfo **candidates);

/* The numeric address of an IPv4 or IPv6 socket. An IPv4-mapped one comes out as IPv4. */
struct address address_of_socket(const struct sockaddr *socket_address);

/* Whether the host is 127.x.x.x, ::1 or localhost, which means another host to each that dials it.
 */
bool address_is_loopback(const struct address *address);

/* Whether the host is 0.0.0.0 or ::, which can be listened on but not dialled. */
bool address_is_wildcard(const struct address *address);
