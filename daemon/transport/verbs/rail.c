#include "daemon/transport/verbs/rail.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define HOP_LIMIT 255
/* A window lasts this long on the wire: enough to cover a wake-up of the loop, and little for
 * another tensor to wait behind. */
#define WINDOW_NANOSECONDS 160000
/* Several drivers report 100 Gb/s at most, and their lowest speed when they do not know it. */
#define WINDOW_MIN (2 * MIB)
#define SOFTWARE_WINDOW_MIN (256 * KIB)
#define CHOSEN_CHUNK_MIN (128 * KIB)
#define CHOSEN_CHUNK_MAX MIB
/* A queue pair uses one port of a bond, and one route through a fabric that hashes flows. */
#define CHOSEN_LANES 2
/* A lane locks about 400 KiB on mlx5, for every peer. */
#define LIMIT_FOR_MORE_LANES GIB
#define LIMIT_PER_RAIL (32 * MIB)
#define RAILS_AT_ANY_LIMIT 2 /* so that a link survives the loss of one */

/* In rising order of preference. Only addresses of one kind can talk to each other. */
enum address_kind {
    ADDRESS_NONE,
    ADDRESS_ROCE_V1,
    ADDRESS_IPV4_LINK_LOCAL,
    ADDRESS_IPV6_LINK_LOCAL,
    ADDRESS_IPV6,
    ADDRESS_IPV4,
    ADDRESS_INFINIBAND,
};

const struct refusal *adapter_refusal(const char *name, const char *driver,
                                      enum ibv_transport_type transport)
{
    /* mlx4 takes its page size from the virtual address, and we register under offsets. */
    static const struct refusal mlx4 = {
        "ConnectX-3 and older adapters (mlx4) could write outside a registered region",
        "use a ConnectX-4 or later, or set daemon.transport = tcp"};
    static const struct refusal iwarp = {
        "iWARP is not supported",
        "switch the adapter to its RoCE mode if it has one, or set daemon.transport = tcp"};
    static const struct refusal efa = {"EFA is not supported, since it has no ordered queue pairs",
                                       "set daemon.transport = tcp"};
    static const struct refusal other = {"the device is neither InfiniBand nor RoCE",
                                         "use another adapter, or set daemon.transport = tcp"};
    if (strncmp(driver, "mlx4", 4) == 0 || strncmp(name, "mlx4_", 5) == 0)
        return &mlx4;
    if (strcmp(driver, "efa") == 0)
        return &efa;
    if (transport == IBV_TRANSPORT_IWARP)
        return &iwarp;
    return transport == IBV_TRANSPORT_IB ? NULL : &other;
}

static bool is_ipv4(const union ibv_gid *gid)
{
    static const uint8_t mapped[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, mapped, sizeof(mapped)) == 0;
}

static enum address_kind kind_of(const struct rail_address *address)
{
    const union ibv_gid *gid = &address->gid;
    /* Unused entries read as zeros, or as the link-local prefix alone. */
    bool link_local = gid->raw[0] == 0xfe && (gid->raw[1] & 0xc0) == 0x80;
    if (!gid->global.interface_id &&
        (address->type == IBV_GID_TYPE_IB || link_local || !gid->global.subnet_prefix))
        return ADDRESS_NONE;
    if (address->type == IBV_GID_TYPE_IB)
        return ADDRESS_INFINIBAND;
    if (address->type == IBV_GID_TYPE_ROCE_V1)
        return ADDRESS_ROCE_V1;
    if (is_ipv4(gid))
        return gid->raw[12] == 169 && gid->raw[13] == 254 ? ADDRESS_IPV4_LINK_LOCAL : ADDRESS_IPV4;
    return link_local ? ADDRESS_IPV6_LINK_LOCAL : ADDRESS_IPV6;
}

static bool is_better(const struct rail_address *a, const struct rail_address *b)
{
    return kind_of(a) != kind_of(b) ? kind_of(a) > kind_of(b) : a->index < b->index;
}

static void keep_if_among_best(struct rail *rail, const struct rail_address *address)
{
    size_t at = rail->address_count;
    for (; at > 0 && is_better(address, &rail->addresses[at - 1]); at--)
        if (at < RAIL_ADDRESSES_MAX)
            rail->addresses[at] = rail->addresses[at - 1];
    if (at < RAIL_ADDRESSES_MAX)
        rail->addresses[at] = *address;
    rail->address_count = MIN(rail->address_count + 1, RAIL_ADDRESSES_MAX);
}

static double gbps_of(const struct ibv_port_attr *attributes)
{
    /* Both fields have one bit set. */
    static const double lane_speeds[] = {2.5, 5, 10, 10, 14, 25, 50, 100};
    static const int lane_counts[8] = {1, 4, 8, 12, 2};
    if (!attributes->active_speed || !attributes->active_width)
        return 0;
    return lane_speeds[__builtin_ctz(attributes->active_speed)] *
           lane_counts[__builtin_ctz(attributes->active_width)];
}

static struct rail describe(const struct port_facts *port, const struct rdma_settings *settings)
{
    const struct ibv_port_attr *attributes = &port->attributes;
    struct rail rail = {
        .port = port->number,
        .lid = port_is_ethernet(port) ? 0 : attributes->lid,
        .needs_grh = port_is_ethernet(port) || (attributes->flags & IBV_QPF_GRH_REQUIRED),
        .mtu = attributes->active_mtu ? 128U << MIN(attributes->active_mtu, IBV_MTU_4096) : 0,
        .max_message = attributes->max_msg_sz,
        .gbps = gbps_of(attributes),
        .is_software = port->is_software,
        .pkey_index = settings->pkey_index == SETTING_AUTO ? port->full_partition
                                                           : (uint16_t)settings->pkey_index,
    };
    snprintf(rail.device, sizeof(rail.device), "%s", port->device);
    if (settings->mtu != SETTING_AUTO)
        rail.mtu = MIN(rail.mtu, (uint32_t)settings->mtu);
    for (size_t i = 0; i < port->gid_count; i++) {
        const struct ibv_gid_entry *entry = &port->gids[i];
        struct rail_address address = {entry->gid, entry->gid_type, entry->gid_index};
        if (entry->port_num == port->number && kind_of(&address) != ADDRESS_NONE &&
            (settings->gid_index == SETTING_AUTO || settings->gid_index == entry->gid_index))
            keep_if_among_best(&rail, &address);
    }
    return rail;
}

PRINTF_LIKE(3)
static void reject(struct port_choice *choice, enum port_problem problem, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(choice->reason, sizeof(choice->reason), format, arguments);
    va_end(arguments);
    choice->problem = problem;
}

static void judge(const struct port_facts *port, const struct rdma_settings *settings,
                  struct port_choice *choice)
{
    const struct ibv_port_attr *attributes = &port->attributes;
    *choice = (struct port_choice){.rail = describe(port, settings)};
    if (port->fault)
        reject(choice, PORT_DEVICE_FAULT, "%s", port->fault->message);
    else if (attributes->state != IBV_PORT_ACTIVE)
        reject(choice, PORT_NOT_ACTIVE, "the port is %s", port_state_name(attributes->state));
    else if (!port_is_ethernet(port) && !attributes->lid)
        reject(choice, PORT_NO_ADDRESS, "the port has no LID");
    else if (!choice->rail.address_count && settings->gid_index != SETTING_AUTO)
        reject(choice, PORT_NO_ADDRESS, "the port has no GID at rdma.gid_index %" PRId64,
               settings->gid_index);
    else if (!choice->rail.address_count)
        reject(choice, PORT_NO_ADDRESS, "the port has no GID");
    else if (settings->pkey_index >= MAX(attributes->pkey_tbl_len, 1))
        reject(choice, PORT_NO_ADDRESS, "the port has no partition at rdma.pkey_index %" PRId64,
               settings->pkey_index);
}

bool rail_item_names(const char *item, const char *device)
{
    size_t length = strcspn(item, ":");
    return strlen(device) == length && memcmp(item, device, length) == 0;
}

/* `item` is NULL for any device. */
static bool is_wanted(const struct port_facts *port, const char *item,
                      const struct rdma_settings *settings)
{
    if (item && !rail_item_names(item, port->device))
        return false;
    const char *suffix = item ? strchr(item, ':') : NULL;
    int64_t number = suffix ? strtol(suffix + 1, NULL, 10) : settings->port;
    return number == SETTING_AUTO || number == port->number || port->number == 0;
}

static bool is_among(const size_t *positions, size_t count, size_t position)
{
    for (size_t i = 0; i < count; i++)
        if (positions[i] == position)
            return true;
    return false;
}

static size_t choose_listed(const struct port_facts *ports, size_t count,
                            const struct rdma_settings *settings, struct port_choice *choices,
                            size_t used[RAILS_MAX])
{
    size_t used_count = 0;
    for (size_t n = 0; n < settings->device.count; n++) {
        bool found = false;
        for (size_t i = 0; i < count; i++) {
            if (!is_wanted(&ports[i], settings->device.items[n], settings))
                continue;
            choices[i].wanted = true;
            if (found || choices[i].problem != PORT_FINE || used_count == RAILS_MAX)
                continue;
            found = true;
            if (!is_among(used, used_count, i))
                used[used_count++] = i;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (choices[i].wanted && choices[i].problem == PORT_FINE && !is_among(used, used_count, i))
            reject(&choices[i], PORT_NOT_CHOSEN,
                   "an earlier port is used: list up to %d in rdma.device, as NAME:PORT",
                   RAILS_MAX);
    return used_count;
}

/* What puts a port in a lower class than another, the weightiest first. */
enum trait {
    TRAIT_HARDWARE,
    TRAIT_INFINIBAND,
    TRAIT_ROUTABLE,
    TRAIT_SPEED,
    TRAIT_BACK_END,
    TRAIT_COUNT,
};

static double trait_of(const struct port_facts *port, const struct rail *rail, enum trait trait)
{
    const double traits[TRAIT_COUNT] = {
        [TRAIT_HARDWARE] = !port->is_software,
        [TRAIT_INFINIBAND] = !port_is_ethernet(port),
        [TRAIT_ROUTABLE] = kind_of(&rail->addresses[0]) >= ADDRESS_IPV6,
        [TRAIT_SPEED] = rail->gbps,
        [TRAIT_BACK_END] = !port->has_default_route,
    };
    return traits[trait];
}

static bool is_candidate(const struct port_choice *choice)
{
    return choice->wanted && choice->problem == PORT_FINE;
}

static void keep_best(const struct port_facts *ports, size_t count, struct port_choice *choices,
                      enum trait trait)
{
    static const char *const reasons[TRAIT_COUNT] = {
        [TRAIT_HARDWARE] = "it is Soft-RoCE, and the host has an adapter",
        [TRAIT_INFINIBAND] = "InfiniBand ports are preferred",
        [TRAIT_ROUTABLE] = "other ports have routable addresses",
        [TRAIT_SPEED] = "other ports are faster",
        [TRAIT_BACK_END] = "it has the default route, so it counts as a front-end adapter",
    };
    double best = 0;
    size_t candidates = 0;
    for (size_t i = 0; i < count; i++) {
        if (is_candidate(&choices[i])) {
            best = MAX(best, trait_of(&ports[i], &choices[i].rail, trait));
            candidates++;
        }
    }
    /* Of two equal ports, the other may well be the one that leads nowhere. */
    if (trait == TRAIT_BACK_END && candidates <= 2)
        return;
    for (size_t i = 0; i < count; i++)
        if (is_candidate(&choices[i]) && trait_of(&ports[i], &choices[i].rail, trait) < best)
            reject(&choices[i], PORT_NOT_CHOSEN, "%s: name it in rdma.device to use it",
                   reasons[trait]);
}

static size_t choose_best_class(const struct port_facts *ports, size_t count,
                                const struct rdma_settings *settings, uint64_t locking_limit,
                                struct port_choice *choices, size_t used[RAILS_MAX])
{
    for (size_t i = 0; i < count; i++)
        choices[i].wanted = is_wanted(&ports[i], NULL, settings);
    for (enum trait trait = 0; trait < TRAIT_COUNT; trait++)
        keep_best(ports, count, choices, trait);
    size_t used_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_candidate(&choices[i]))
            continue;
        if (used_count == RAILS_MAX)
            reject(&choices[i], PORT_NOT_CHOSEN, "%d earlier ports are used", RAILS_MAX);
        else if (used_count >= MAX(locking_limit / LIMIT_PER_RAIL, RAILS_AT_ANY_LIMIT))
            reject(&choices[i], PORT_NOT_CHOSEN,
                   "the locked-memory limit is too low for more rails: raise it, or name the port "
                   "in rdma.device");
        else
            used[used_count++] = i;
    }
    return used_count;
}

size_t rails_choose(const struct port_facts *ports, size_t count,
                    const struct rdma_settings *settings, uint64_t locking_limit,
                    struct port_choice *choices, size_t used[RAILS_MAX])
{
    for (size_t i = 0; i < count; i++) {
        judge(&ports[i], settings, &choices[i]);
        size_t lanes =
            locking_limit < LIMIT_FOR_MORE_LANES || ports[i].is_software ? 1 : CHOSEN_LANES;
        choices[i].rail.lanes =
            settings->lanes_per_rail > 0 ? (size_t)settings->lanes_per_rail : lanes;
    }
    size_t used_count =
        settings->device.count
            ? choose_listed(ports, count, settings, choices, used)
            : choose_best_class(ports, count, settings, locking_limit, choices, used);
    for (size_t i = 0; i < count; i++)
        if (!choices[i].wanted)
            reject(&choices[i], PORT_NOT_CHOSEN, "rdma.device or rdma.port leaves it out");
    return used_count;
}

/* Netmasks are not known, so this counts the equal bits within the usual size of a subnet. */
static unsigned shared_prefix(const union ibv_gid *a, const union ibv_gid *b)
{
    unsigned first = is_ipv4(a) ? 96 : 0;
    unsigned limit = is_ipv4(a) ? 24 : 64;
    for (unsigned bits = 0; bits < limit; bits++) {
        unsigned at = first + bits;
        if ((a->raw[at / 8] ^ b->raw[at / 8]) & (0x80 >> at % 8))
            return bits;
    }
    return limit;
}

/* 0 if the two cannot talk to each other. */
static unsigned score_of(const struct rail_address *a, const struct rail_address *b)
{
    enum address_kind kind = kind_of(a);
    if (kind == ADDRESS_NONE || kind != kind_of(b))
        return 0;
    return kind * 128 + shared_prefix(&a->gid, &b->gid);
}

/* Orders all pairs: by score, and then the earlier first. */
static unsigned rank_of(const struct rail *a, const struct rail *b, size_t i, size_t j)
{
    unsigned score = score_of(&a->addresses[i], &b->addresses[j]);
    unsigned pairs = RAIL_ADDRESSES_MAX * RAIL_ADDRESSES_MAX;
    return score ? score * pairs - (unsigned)(i * RAIL_ADDRESSES_MAX + j) : 0;
}

/* False, with the positions untouched, if no pair ranks below `ceiling`. */
static bool best_below(const struct rail *a, const struct rail *b, unsigned ceiling,
                       uint8_t *address_a, uint8_t *address_b)
{
    unsigned best = 0;
    for (size_t i = 0; i < a->address_count; i++) {
        for (size_t j = 0; j < b->address_count; j++) {
            unsigned rank = rank_of(a, b, i, j);
            if (rank > best && rank < ceiling) {
                best = rank;
                *address_a = (uint8_t)i;
                *address_b = (uint8_t)j;
            }
        }
    }
    return best != 0;
}

unsigned rails_match(const struct rail *a, const struct rail *b, uint8_t *address_a,
                     uint8_t *address_b)
{
    if (!best_below(a, b, UINT_MAX, address_a, address_b))
        return 0;
    return score_of(&a->addresses[*address_a], &b->addresses[*address_b]);
}

bool rails_next_match(const struct rail *a, const struct rail *b, uint8_t *address_a,
                      uint8_t *address_b)
{
    enum address_kind lowest = MIN(kind_of(&a->addresses[*address_a]), ADDRESS_IPV6);
    if (best_below(a, b, rank_of(a, b, *address_a, *address_b), address_a, address_b) &&
        kind_of(&a->addresses[*address_a]) >= lowest)
        return true;
    rails_match(a, b, address_a, address_b);
    return false;
}

/* A LID means nothing in another subnet. Where routers join subnets, a GID's prefix ends with a
 * forwarding LID and the subnet's number, of 16 bits each. */
static uint16_t destination_lid(struct endpoint from, struct endpoint to)
{
    const uint8_t *own = from.address->gid.raw;
    const uint8_t *peer = to.address->gid.raw;
    uint16_t forwarding = (uint16_t)(peer[4] << 8 | peer[5]);
    bool is_routed = to.rail->lid && forwarding && memcmp(own + 6, peer + 6, 2) != 0;
    return is_routed ? forwarding : to.rail->lid;
}

struct ibv_ah_attr rail_route(struct endpoint from, struct endpoint to,
                              const struct rdma_settings *settings)
{
    struct ibv_ah_attr route = {
        .dlid = destination_lid(from, to),
        .sl = (uint8_t)settings->service_level,
        .port_num = from.rail->port,
    };
    if (from.rail->needs_grh || to.rail->needs_grh ||
        from.address->gid.global.subnet_prefix != to.address->gid.global.subnet_prefix) {
        route.is_global = 1;
        route.grh = (struct ibv_global_route){
            .dgid = to.address->gid,
            .sgid_index = (uint8_t)from.address->index,
            .hop_limit = HOP_LIMIT,
            .traffic_class = (uint8_t)settings->traffic_class,
        };
    }
    return route;
}

struct pacing rail_pacing(const struct rail *local, const struct rail *remote,
                          const struct rdma_settings *settings)
{
    uint64_t window = settings->bulk_window;
    if (!window) {
        window = local->is_software ? SOFTWARE_WINDOW_MIN : WINDOW_MIN;
        while ((double)window * 8 < local->gbps * WINDOW_NANOSECONDS)
            window *= 2;
        window = MAX(window, 2 * MIN(settings->chunk_size, GIB));
    }
    uint64_t chunk = settings->chunk_size;
    if (!chunk)
        chunk = MIN(MAX(window / 4, CHOSEN_CHUNK_MIN), CHOSEN_CHUNK_MAX);
    uint32_t port_limit = MIN(local->max_message, remote->max_message);
    return (struct pacing){window, (uint32_t)MIN(MIN(chunk, window), port_limit)};
}

struct endpoint_text endpoint_text(struct endpoint endpoint)
{
    struct endpoint_text result = {""};
    const union ibv_gid *gid = &endpoint.address->gid;
    if (endpoint.rail->lid)
        snprintf(result.text, sizeof(result.text), "LID %u", endpoint.rail->lid);
    else if (is_ipv4(gid))
        inet_ntop(AF_INET, gid->raw + 12, result.text, sizeof(result.text));
    else
        inet_ntop(AF_INET6, gid->raw, result.text, sizeof(result.text));
    return result;
}

const char *port_state_name(enum ibv_port_state state)
{
    static const char *const names[] = {
        [IBV_PORT_NOP] = "unknown",       [IBV_PORT_DOWN] = "down",
        [IBV_PORT_INIT] = "initializing", [IBV_PORT_ARMED] = "armed",
        [IBV_PORT_ACTIVE] = "active",     [IBV_PORT_ACTIVE_DEFER] = "recovering",
    };
    return names[(size_t)state < ARRAY_SIZE(names) ? state : IBV_PORT_NOP];
}

struct rail_name rail_name(const struct rail *rail)
{
    struct rail_name name;
    snprintf(name.text, sizeof(name.text), "%s:%u", rail->device, rail->port);
    return name;
}
