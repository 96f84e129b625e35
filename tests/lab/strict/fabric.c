#include "tests/lab/strict/fabric.h"

#include <endian.h>
#include <errno.h>
#include <string.h>

#define REAL_GIDS_MAX 32
#define SERVICE_LEVEL_MAX 15
#define DEFAULT_PARTITION 0xffff

/* Places in a GID. A copy's IPv4 address is 198.18.RAIL.HOST, and any other address has the copy's
 * number mixed into the 0xff at the middle of its interface ID. */
enum {
    GID_COPY = 11,
    GID_IPV4 = 12,
    GID_RAIL = 14,
    GID_HOST = 15,
};
static const uint8_t copies_network[] = {198, 18};

static bool is_ipv4(const union ibv_gid *gid)
{
    static const uint8_t mapped[GID_IPV4] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, mapped, sizeof(mapped)) == 0;
}

static ssize_t read_real_gids(const struct adapter *adapter, struct ibv_gid_entry *entries)
{
    return REAL(_ibv_query_gid_table)(adapter->context, entries, REAL_GIDS_MAX, 0,
                                      sizeof(*entries));
}

/* InfiniBand's packets travel between the cables' IPv4 addresses. */
static bool find_carrier(const struct adapter *adapter, struct ibv_gid_entry *carrier)
{
    struct ibv_gid_entry entries[REAL_GIDS_MAX];
    ssize_t count = read_real_gids(adapter, entries);
    for (ssize_t i = 0; i < count; i++) {
        if (is_ipv4(&entries[i].gid)) {
            *carrier = entries[i];
            return true;
        }
    }
    return false;
}

uint16_t fabric_lid(const struct adapter *adapter)
{
    struct ibv_gid_entry carrier;
    if (!find_carrier(adapter, &carrier))
        return 0;
    return (adapter_rail(adapter) + 1) << 8 | carrier.gid.raw[GID_HOST];
}

static union ibv_gid gid_of_lid(uint16_t lid)
{
    return (union ibv_gid){.global = {.subnet_prefix = htobe64(0xfe80ULL << 48),
                                      .interface_id = htobe64(0x0200ULL << 48 | lid)}};
}

static union ibv_gid gid_of_copy(const struct adapter *adapter, union ibv_gid gid)
{
    if (!is_ipv4(&gid)) {
        gid.raw[GID_COPY] ^= adapter->copy;
    } else if (adapter->copy) {
        memcpy(gid.raw + GID_IPV4, copies_network, sizeof(copies_network));
        gid.raw[GID_RAIL] = adapter_rail(adapter);
    }
    return gid;
}

/* On RoCE each address has two entries, for v1 and then v2. `shown` has room for them. */
static ssize_t read_shown_gids(const struct adapter *adapter, struct ibv_gid_entry *shown)
{
    if (adapter->profile->infiniband) {
        shown[0] = (struct ibv_gid_entry){
            .gid = gid_of_lid(fabric_lid(adapter)), .port_num = 1, .gid_type = IBV_GID_TYPE_IB};
        return 1;
    }
    struct ibv_gid_entry real[REAL_GIDS_MAX];
    ssize_t count = read_real_gids(adapter, real);
    for (ssize_t i = 0; i < 2 * count; i++) {
        shown[i] = real[i / 2];
        shown[i].gid = gid_of_copy(adapter, shown[i].gid);
        shown[i].gid_index = 2 * shown[i].gid_index + i % 2;
        shown[i].gid_type = i % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
    }
    return count < 0 ? count : 2 * count;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    struct ibv_gid_entry shown[2 * REAL_GIDS_MAX];
    ssize_t count = read_shown_gids(adapter_of(context), shown);
    if (count < 0)
        return count;
    if (flags || entry_size != sizeof(*entries) || (size_t)count > max_entries)
        return -EINVAL;
    memcpy(entries, shown, count * sizeof(*entries));
    return count;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    const struct adapter *adapter = adapter_of(context);
    if (flags || entry_size != sizeof(*entry) || port_num != 1 ||
        gid_index >= (uint32_t)adapter->profile->gid_table_length)
        return EINVAL;
    struct ibv_gid_entry shown[2 * REAL_GIDS_MAX];
    ssize_t count = read_shown_gids(adapter, shown);
    for (ssize_t i = 0; i < count; i++) {
        if (shown[i].gid_index == gid_index) {
            *entry = shown[i];
            return 0;
        }
    }
    return ENODATA;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry = {0};
    int failure = ibv_query_gid_ex(context, port_num, index, &entry, 0);
    *gid = entry.gid;
    return failure && failure != ENODATA ? -1 : 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    if (port_num != 1 || index < 0 || index >= adapter_of(context)->profile->pkey_table_length)
        return -1;
    *pkey = index ? 0 : DEFAULT_PARTITION;
    return 0;
}

static bool is_dead(unsigned rail)
{
    return layer_settings()->dead_rails >> rail & 1;
}

/* Nothing checks a LID: packets for a wrong one are lost, and the first write times out. */
static int route_infiniband(const struct adapter *adapter, struct ibv_qp_attr *attributes,
                            bool *lost)
{
    struct ibv_ah_attr *route = &attributes->ah_attr;
    if (route->is_global && route->grh.sgid_index)
        return finding(EINVAL, "a route starts at GID index %u, which is empty",
                       route->grh.sgid_index);
    if (!route->dlid)
        return finding(EINVAL, "a route on InfiniBand has no LID");
    struct ibv_gid_entry carrier;
    if (!find_carrier(adapter, &carrier))
        return ENODATA;

    unsigned rail = (attributes->dest_qp_num >> COPY_SHIFT) * CABLES + adapter->cable;
    union ibv_gid peer = gid_of_lid(route->dlid);
    *lost = route->dlid >> 8 != rail + 1 || is_dead(rail) || is_dead(adapter_rail(adapter)) ||
            (route->is_global && memcmp(route->grh.dgid.raw, peer.raw, sizeof(peer.raw)) != 0);
    if (!*lost)
        carrier.gid.raw[GID_HOST] = route->dlid & 0xff;
    *route = (struct ibv_ah_attr){
        .grh = {.dgid = carrier.gid, .sgid_index = carrier.gid_index, .hop_limit = 1},
        .is_global = 1,
        .port_num = route->port_num,
    };
    return 0;
}

/* Whether `peer` is on the adapter's rail. If so, it becomes Soft-RoCE's address. */
static bool find_neighbour(const struct adapter *adapter, const union ibv_gid *own,
                           union ibv_gid *peer)
{
    if (!is_ipv4(peer))
        return (peer->raw[GID_COPY] ^= adapter->copy) == own->raw[GID_COPY];
    if (!adapter->copy)
        return memcmp(peer->raw + GID_IPV4, copies_network, sizeof(copies_network)) != 0;
    union ibv_gid shown = gid_of_copy(adapter, *own);
    bool is_near = memcmp(shown.raw, peer->raw, GID_HOST) == 0;
    memcpy(peer->raw, own->raw, GID_HOST);
    return is_near;
}

static bool is_first_look_up(const struct adapter *adapter, const union ibv_gid *peer)
{
    static bool asked[CABLES * COPIES][256];
    LOCKED;
    bool *known = &asked[adapter_rail(adapter)][peer->raw[GID_HOST]];
    bool first = !*known;
    *known = true;
    return first;
}

static int route_roce(const struct adapter *adapter, struct ibv_qp_attr *attributes, bool *lost)
{
    struct ibv_global_route *header = &attributes->ah_attr.grh;
    if (!attributes->ah_attr.is_global)
        return finding(EINVAL, "a route on RoCE has no global route header");
    header->sgid_index /= 2;
    struct ibv_gid_entry own;
    int failure =
        REAL(_ibv_query_gid_ex)(adapter->context, 1, header->sgid_index, &own, 0, sizeof(own));
    if (failure)
        return failure;
    if (!find_neighbour(adapter, &own.gid, &header->dgid) || is_dead(adapter_rail(adapter)) ||
        (layer_settings()->slow_neighbours && is_first_look_up(adapter, &header->dgid))) {
        /* The kernel waits this long for a neighbour's answer (core/addr.c). */
        sleep_for(SECOND);
        return ETIMEDOUT;
    }
    *lost = attributes->dest_qp_num >> COPY_SHIFT != adapter->copy;
    return 0;
}

int fabric_route(const struct adapter *adapter, struct ibv_qp_attr *attributes, bool *lost)
{
    if (attributes->ah_attr.sl > SERVICE_LEVEL_MAX)
        return finding(EINVAL, "a route has service level %u", attributes->ah_attr.sl);
    int failure = adapter->profile->infiniband ? route_infiniband(adapter, attributes, lost)
                                               : route_roce(adapter, attributes, lost);
    attributes->dest_qp_num = *lost ? NO_QUEUE_PAIR : attributes->dest_qp_num & REAL_NUMBER_MASK;
    return failure;
}
