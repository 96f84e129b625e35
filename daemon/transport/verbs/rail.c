#include "daemon/transport/verbs/rail.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define HOP_LIMIT 255
/* A window lasts this long on the wire: enough to cover a wake-up of the loop, and little for
 * another tensor to wait behind. */
#define WINDOW_NANOSECONDS 160000
#define WINDOW_MIN (256 * KIB)
#define CHOSEN_CHUNK_MIN (128 * KIB)
#define CHOSEN_CHUNK_MAX MIB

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

static bool is_ethernet(const struct port_facts *port)
{
    return port->attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static struct rail describe(const struct port_facts *port, const struct rdma_settings *settings)
{
    const struct ibv_port_attr *attributes = &port->attributes;
    struct rail rail = {
        .port = port->number,
        .lid = is_ethernet(port) ? 0 : attributes->lid,
        .needs_grh = is_ethernet(port) || (attributes->flags & IBV_QPF_GRH_REQUIRED),
        .mtu = attributes->active_mtu ? 128U << MIN(attributes->active_mtu, IBV_MTU_4096) : 0,
        .max_message = attributes->max_msg_sz,
        .gbps = gbps_of(attributes),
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
    else if (!is_ethernet(port) && !attributes->lid)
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

size_t rails_choose(const struct port_facts *ports, size_t count,
                    const struct rdma_settings *settings, struct port_choice *choices,
                    size_t used[RAILS_MAX])
{
    for (size_t i = 0; i < count; i++)
        judge(&ports[i], settings, &choices[i]);

    size_t used_count = 0;
    for (size_t n = 0; n < MAX(settings->device.count, 1); n++) {
        const char *item = settings->device.count ? settings->device.items[n] : NULL;
        bool found = false;
        for (size_t i = 0; i < count; i++) {
            if (!is_wanted(&ports[i], item, settings))
                continue;
            choices[i].wanted = true;
            if (found || choices[i].problem != PORT_FINE || used_count == RAILS_MAX)
                continue;
            found = true;
            if (!is_among(used, used_count, i))
                used[used_count++] = i;
        }
    }

    for (size_t i = 0; i < count; i++) {
        if (!choices[i].wanted)
            reject(&choices[i], PORT_NOT_CHOSEN, "rdma.device or rdma.port leaves it out");
        else if (choices[i].problem == PORT_FINE && !is_among(used, used_count, i))
            reject(&choices[i], PORT_NOT_CHOSEN,
                   "an earlier port is used: list up to %d in rdma.device to use several",
                   RAILS_MAX);
    }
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

unsigned rails_match(const struct rail *a, const struct rail *b, uint8_t *address_a,
                     uint8_t *address_b)
{
    unsigned best = 0;
    for (size_t i = 0; i < a->address_count; i++) {
        for (size_t j = 0; j < b->address_count; j++) {
            enum address_kind kind = kind_of(&a->addresses[i]);
            if (kind == ADDRESS_NONE || kind != kind_of(&b->addresses[j]))
                continue;
            unsigned score = kind * 128 + shared_prefix(&a->addresses[i].gid, &b->addresses[j].gid);
            if (score > best) {
                best = score;
                *address_a = (uint8_t)i;
                *address_b = (uint8_t)j;
            }
        }
    }
    return best;
}

struct ibv_ah_attr rail_route(struct endpoint from, struct endpoint to,
                              const struct rdma_settings *settings)
{
    struct ibv_ah_attr route = {
        .dlid = to.rail->lid,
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
        for (window = WINDOW_MIN; (double)window * 8 < local->gbps * WINDOW_NANOSECONDS;)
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
