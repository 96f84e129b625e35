#include "daemon/peer/own_address.h"

#include "daemon/peer/lookup.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define LOOKUP_WAIT_MILLISECONDS 1000

static bool is_dialable(const struct sockaddr *candidate, bool has_ipv6)
{
    if (candidate->sa_family == AF_INET6) {
        const struct sockaddr_in6 *v6 = (const void *)candidate;
        if (!has_ipv6 || IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr))
            return false;
    } else if (candidate->sa_family != AF_INET) {
        return false;
    }
    struct address address = address_of_socket(candidate);
    return !address_is_loopback(&address) && !address_is_wildcard(&address);
}

static bool name_is_dialable(const struct address *name, bool has_ipv6)
{
    struct error ignored;
    struct lookup *lookup = lookup_start(name, &ignored);
    if (!lookup)
        return false;
    poll(&(struct pollfd){.fd = lookup_fd(lookup), .events = POLLIN}, 1, LOOKUP_WAIT_MILLISECONDS);
    const struct addrinfo *candidate;
    lookup_result(lookup, &candidate);
    while (candidate && !is_dialable(candidate->ai_addr, has_ipv6))
        candidate = candidate->ai_next;
    bool is_found = candidate != NULL;
    lookup_free(lookup);
    return is_found;
}

/* Leaves `name` empty if there is no default route. The kernel lists the lowest metric first. */
static void find_default_interface(char name[IF_NAMESIZE])
{
    FILE *routes = fopen("/proc/net/route", "re");
    char line[256];
    char mask[9];
    bool is_found = false;
    while (routes && !is_found && fgets(line, sizeof(line), routes))
        is_found = sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %8s", name, mask) == 2 &&
                   strcmp(mask, "00000000") == 0;
    if (routes)
        fclose(routes);
    if (!is_found)
        name[0] = '\0';
}

/* Leaves `address` alone if no interface has one that others could dial. */
static void take_interface_address(struct address *address, bool has_ipv6)
{
    char preferred[IF_NAMESIZE];
    find_default_interface(preferred);
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) < 0)
        return;
    int best_rank = -1;
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
        if (!each->ifa_addr || !(each->ifa_flags & IFF_UP) ||
            !is_dialable(each->ifa_addr, has_ipv6))
            continue;
        int rank = 8 * (strcmp(each->ifa_name, preferred) == 0) +
                   4 * !(each->ifa_flags & IFF_LOOPBACK) + 2 * !!(each->ifa_flags & IFF_RUNNING) +
                   (each->ifa_addr->sa_family == AF_INET);
        if (rank > best_rank) {
            best_rank = rank;
            *address = address_of_socket(each->ifa_addr);
        }
    }
    freeifaddrs(interfaces);
}

struct address own_address_find(const struct address *bound)
{
    if (!address_is_wildcard(bound))
        return *bound;
    bool has_ipv6 = strchr(bound->host, ':') != NULL;
    char name[ADDRESS_HOST_MAX + 1] = "";
    struct address address;
    struct error ignored;
    gethostname(name, ADDRESS_HOST_MAX);
    if (!address_parse(bytes_of_string(name), 0, &address, &ignored))
        address = (struct address){.host = "localhost"};
    if (!name_is_dialable(&address, has_ipv6))
        take_interface_address(&address, has_ipv6);
    address.port = bound->port;
    return address;
}
