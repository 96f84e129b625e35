/* Which ports and addresses to use. A rail is one port of one device. These are pure functions of
 * what adapters report, so they can be tested for hardware that is not at hand. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

#include <infiniband/verbs.h>

#define RAILS_MAX 16
#define RAIL_ADDRESSES_MAX 8
#define RAIL_LANES_MAX 4

/* A bit for each position in an offer. */
typedef uint32_t rail_set;
#define RAIL_BIT(position) ((rail_set)1 << (position))
#define ALL_RAILS (RAIL_BIT(RAILS_MAX) - 1)

/* Of a set that is not empty. */
static inline size_t first_rail(rail_set rails)
{
    return (size_t)__builtin_ctz(rails);
}

struct rail_address {
    union ibv_gid gid;
    enum ibv_gid_type type;
    uint32_t index; /* in the port's table; not known for a peer */
};

struct rail {
    char device[IBV_SYSFS_NAME_MAX];
    uint8_t port;
    uint16_t lid; /* 0 on RoCE */
    bool needs_grh;
    bool is_down; /* since it was first offered */
    uint32_t mtu; /* bytes */
    uint32_t max_message;
    size_t address_count;
    struct rail_address addresses[RAIL_ADDRESSES_MAX]; /* best first */

    /* Not known for a peer. */
    double gbps;
    bool is_software;
    uint16_t pkey_index;
    size_t lanes; /* how many bulk lanes this end wants on each path */
};

/* Why a kind of adapter is never used. */
struct refusal {
    const char *why;
    const char *remedy;
};

/* NULL for an adapter that we can use. `driver` is the kernel's, or "" if it is not known. */
const struct refusal *adapter_refusal(const char *name, const char *driver,
                                      enum ibv_transport_type transport);

/* What a port reports. A device that cannot be asked has one of these, with number 0. */
struct port_facts {
    const char *device;
    const struct error *fault; /* why the whole device is of no use, or NULL */
    uint8_t number;
    bool is_software;        /* Soft-RoCE */
    bool has_default_route;  /* so it faces the site's ordinary network */
    uint16_t full_partition; /* the index of the first full membership; 0 if there is none */
    struct ibv_port_attr attributes;
    const struct ibv_gid_entry *gids; /* those of other ports are ignored */
    size_t gid_count;
};

enum port_problem {
    PORT_FINE,
    PORT_NOT_CHOSEN,
    PORT_DEVICE_FAULT,
    PORT_NOT_ACTIVE,
    PORT_NO_ADDRESS,
};

struct port_choice {
    bool wanted; /* the settings do not rule it out */
    enum port_problem problem;
    char reason[512]; /* empty for PORT_FINE */
    struct rail rail; /* as far as it is known */
};

/* Gives each port a choice, and returns how many are used. `used` gets their positions: in the
 * order of the settings' device list, or without one, those of the best class. Queue pairs are
 * locked memory too, so under a low `locking_limit` only the settings can ask for many. */
size_t rails_choose(const struct port_facts *ports, size_t count,
                    const struct rdma_settings *settings, uint64_t locking_limit,
                    struct port_choice *choices, size_t used[RAILS_MAX]);

/* Whether an item of the device list, "mlx5_0" or "mlx5_0:1", names this device. */
bool rail_item_names(const char *item, const char *device);

/* Finds the two addresses that are likeliest to reach each other. The result is higher for a
 * likelier pair, and 0 if the rails have no kind of address in common. */
unsigned rails_match(const struct rail *a, const struct rail *b, uint8_t *address_a,
                     uint8_t *address_b);

/* Moves on from a pair of addresses to the next likeliest. After the last, it returns to the first
 * and the result is false. It never falls from a routable kind to a link-local one or to RoCE v1,
 * which may work and yet lack the fabric's congestion control. */
bool rails_next_match(const struct rail *a, const struct rail *b, uint8_t *address_a,
                      uint8_t *address_b);

/* One rail with one of its addresses. */
struct endpoint {
    const struct rail *rail;
    const struct rail_address *address;
};

struct ibv_ah_attr rail_route(struct endpoint from, struct endpoint to,
                              const struct rdma_settings *settings);

struct pacing {
    uint64_t window; /* bytes in flight on a lane */
    uint32_t chunk;
};

struct pacing rail_pacing(const struct rail *local, const struct rail *remote,
                          const struct rdma_settings *settings);

/* "192.0.2.1", "fe80::1" or "LID 12". */
struct endpoint_text {
    char text[48];
};
struct endpoint_text endpoint_text(struct endpoint endpoint);

/* "mlx5_0:1". */
struct rail_name {
    char text[IBV_SYSFS_NAME_MAX + 4];
};
struct rail_name rail_name(const struct rail *rail);

/* "active", "down". */
const char *port_state_name(enum ibv_port_state state);

static inline bool port_is_ethernet(const struct port_facts *port)
{
    return port->attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static inline struct endpoint_text rail_best_address(const struct rail *rail)
{
    return endpoint_text((struct endpoint){rail, &rail->addresses[0]});
}
