#include "common/address.h"

#include "common/text.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <netdb.h>
#include <stdio.h>

#define SHOWN_MAX 80

static bool refuse(struct bytes text, const char *reason, struct error *error)
{
    return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.*s\" is not an address: %s",
                     BYTES_FORMAT(utf8_cut(text, SHOWN_MAX)), reason);
}

static bool parse_port(const uint8_t *digit, const uint8_t *end, uint16_t *port)
{
    uint32_t value = 0;
    if (digit == end)
        return false;
    for (; digit < end; digit++) {
        if (!isdigit(*digit) || (value = value * 10 + (*digit - '0')) > UINT16_MAX)
            return false;
    }
    *port = (uint16_t)value;
    return true;
}

/* Takes a zone too, as in fe80::1%eth0. */
static bool parse_ipv6(const char *host, struct in6_addr *parsed)
{
    char plain[INET6_ADDRSTRLEN];
    size_t size = strcspn(host, "%");
    if (size >= sizeof(plain))
        return false;
    memcpy(plain, host, size);
    plain[size] = '\0';
    return inet_pton(AF_INET6, plain, parsed) == 1;
}

static bool copy_host(struct bytes host, bool is_ipv6, char *copy)
{
    bool in_zone = false;
    for (size_t i = 0; i < host.size; i++) {
        uint8_t c = host.data[i];
        bool fits = (c < 0x80 && isalnum(c)) || c == '.' || c == '-' || c == '_' ||
                    (is_ipv6 && (c == ':' || c == '%'));
        if (!fits)
            return false;
        in_zone |= c == '%';
        copy[i] = (char)(in_zone ? c : tolower(c));
    }
    copy[host.size] = '\0';
    return true;
}

bool address_parse(struct bytes text, uint16_t default_port, struct address *address,
                   struct error *error)
{
    if (text.size == 0)
        return refuse(text, "it is empty", error);
    const uint8_t *end = text.data + text.size;
    const uint8_t *colon = memchr(text.data, ':', text.size);
    struct bytes host = text;
    bool is_ipv6 = colon && colon != memrchr(text.data, ':', text.size);

    if (text.data[0] == '[') {
        const uint8_t *bracket = memchr(text.data, ']', text.size);
        if (!bracket || (bracket + 1 < end && bracket[1] != ':'))
            return refuse(text, "write an IPv6 one as [address]:port", error);
        host = (struct bytes){text.data + 1, (size_t)(bracket - text.data) - 1};
        colon = bracket + 1 < end ? bracket + 1 : NULL;
        is_ipv6 = true;
    } else if (is_ipv6) {
        colon = NULL;
    } else if (colon) {
        host.size = (size_t)(colon - text.data);
    }

    address->port = default_port;
    if (colon && !parse_port(colon + 1, end, &address->port))
        return refuse(text, "the port must be a number up to 65535", error);
    if (host.size == 0)
        return refuse(text, "the host is missing", error);
    if (host.size > ADDRESS_HOST_MAX)
        return refuse(text, "the host name is too long", error);
    if (!copy_host(host, is_ipv6, address->host) ||
        (is_ipv6 && !parse_ipv6(address->host, &(struct in6_addr){0})))
        return refuse(text, "write host, host:port or [IPv6 address]:port", error);
    return true;
}

struct address_text address_format(const struct address *address)
{
    struct address_text result;
    bool is_ipv6 = strchr(address->host, ':');
    snprintf(result.text, sizeof(result.text), is_ipv6 ? "[%s]:%u" : "%s:%u", address->host,
             address->port);
    return result;
}

int address_resolve(const struct address *address, int flags, struct addrinfo **candidates)
{
    char port[sizeof("65535")];
    snprintf(port, sizeof(port), "%u", address->port);
    struct addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    *candidates = NULL;
    return getaddrinfo(address->host, port, &hints, candidates);
}

struct address address_of_socket(const struct sockaddr *socket_address)
{
    struct address address = {.host = "unknown"};
    if (socket_address->sa_family == AF_INET) {
        const struct sockaddr_in *v4 = (const void *)socket_address;
        inet_ntop(AF_INET, &v4->sin_addr, address.host, sizeof(address.host));
        address.port = ntohs(v4->sin_port);
    } else if (socket_address->sa_family == AF_INET6) {
        const struct sockaddr_in6 *v6 = (const void *)socket_address;
        if (IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr))
            inet_ntop(AF_INET, &v6->sin6_addr.s6_addr[12], address.host, sizeof(address.host));
        else
            getnameinfo(socket_address, sizeof(*v6), address.host, sizeof(address.host), NULL, 0,
                        NI_NUMERICHOST);
        address.port = ntohs(v6->sin6_port);
    }
    return address;
}

bool address_is_wildcard(const struct address *address)
{
    struct in6_addr v6;
    return strcmp(address->host, "0.0.0.0") == 0 ||
           (parse_ipv6(address->host, &v6) && IN6_IS_ADDR_UNSPECIFIED(&v6));
}

bool address_is_loopback(const struct address *address)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, address->host, &v4) == 1)
        return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (parse_ipv6(address->host, &v6))
        return IN6_IS_ADDR_LOOPBACK(&v6) ||
               (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
    return strcmp(address->host, "localhost") == 0;
}
