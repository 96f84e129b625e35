/* The survey and a channel's paths, as `status` shows them. */
#include "common/json.h"
#include "daemon/transport/verbs/rdma_channel.h"

static json_t *port_json(const struct port_facts *port, const struct port_choice *choice)
{
    const struct rail *rail = &choice->rail;
    bool used = choice->problem == PORT_FINE;
    const char *link_layer = port_is_ethernet(port) ? "ethernet" : "infiniband";
    return json_pack("{so si ss ss so so si sf sb so}", "device", json_of_string(port->device),
                     "port", port->number, "state", port_state_name(port->attributes.state),
                     "link_layer", port->number ? link_layer : "unknown", "address",
                     rail->address_count ? json_string(rail_best_address(rail).text) : json_null(),
                     "gid_index",
                     rail->address_count ? json_integer(rail->addresses[0].index) : json_null(),
                     "mtu", (int)rail->mtu, "gbps", rail->gbps, "used", used, "reason",
                     json_of_string(used ? NULL : choice->reason));
}

json_t *rdma_ports(struct rdma *rdma)
{
    const struct survey *survey = rdma_survey(rdma);
    json_t *ports = json_array();
    for (size_t i = 0; i < survey->port_count; i++)
        json_array_append_new(ports, port_json(&survey->ports[i], &survey->choices[i]));
    return ports;
}

static json_t *path_json(const struct path *path)
{
    const struct lane *lane = path->lanes[0];
    uint64_t sent = 0;
    uint64_t received = 0;
    for (size_t i = 0; i < path->lane_count; i++) {
        sent += path->ledgers[i].sent_bytes;
        received += path->ledgers[i].received_bytes;
    }
    return json_pack(
        "{so si si ss si so ss si si sf si sI sI}", "device", json_of_string(path->local.device),
        "port", path->local.port, "gid_index", (int)lane->local.address->index, "address",
        endpoint_text(lane->local).text, "mtu", (int)path->local.mtu, "peer_device",
        json_of_string(path->remote.device), "peer_address", endpoint_text(lane->remote).text,
        "peer_mtu", (int)path->remote.mtu, "path_mtu", (int)lane->pair.mtu, "gbps",
        path->local.gbps, "lanes", (int)path->lane_count, "sent_bytes", (json_int_t)sent,
        "received_bytes", (json_int_t)received);
}

json_t *rdma_channel_rails(struct channel *channel)
{
    json_t *rails = json_array();
    const struct path *path;
    TAILQ_FOREACH (path, &CONTAINER_OF(channel, struct rdma_channel, base)->paths, link)
        if (path_carries_bulk(path))
            json_array_append_new(rails, path_json(path));
    return rails;
}
