/* The peers in `tensorctl status`: those of [peers] first, then the other daemons that are known,
 * then addresses that have not led to one. */
#include "common/json.h"
#include "daemon/peer/internal.h"

#include <inttypes.h>

struct listing {
    json_t *entries;
    const char *likely_transport; /* for a peer that has had no link yet */
};

static const char *state_of(const struct route *route, const struct peer *peer, const char *error)
{
    if (working_link(peer))
        return "up";
    if (error && ((route && route->error) || !peer->has_stopped))
        return "down";
    return (route && route->dial) || (peer && peer->link_count) ? "connecting" : "idle";
}

static json_t *feature_names(uint64_t features)
{
    json_t *names = json_array();
    for (uint64_t bit = 1; bit <= PEER_FEATURES_KNOWN; bit <<= 1)
        if (features & bit)
            json_array_append_new(names, json_string(peer_feature_name(bit)));
    return names;
}

/* Either of `route` and `peer` may be NULL. */
static void add_entry(struct listing *listing, const char *name, const char *address,
                      struct route *route, struct peer *peer)
{
    static const struct peer nobody;
    const struct peer *known = peer ? peer : &nobody;
    const struct link *link = working_link(peer);
    const char *error = link ? NULL : route && route->error ? route->error : known->error;
    bool has_travelled = peer && peer->last_transport && peer != peer->peers->local;
    json_t *rails =
        link && link->terms.uses_rdma ? rdma_channel_rails(link->channel) : json_array();
    json_array_append_new(
        listing->entries,
        json_pack("{s:o, s:o, s:s, s:s, s:b, s:o, s:o, s:o, s:I, s:I, s:o, s:o, s:o}", "name",
                  json_of_string(name), "address", json_of_string(address), "state",
                  state_of(route, peer, error), "transport",
                  has_travelled ? known->last_transport : listing->likely_transport, "encrypted",
                  link && link_is_encrypted(link), "fallback_reason",
                  json_of_string(known->fallback_reason), "error", json_of_string(error), "rails",
                  rails, "sent_bytes", (json_int_t)known->sent_bytes, "received_bytes",
                  (json_int_t)known->received_bytes, "release",
                  json_of_string(peer ? peer->hello.release : NULL), "features",
                  feature_names(known->hello.features), "boot",
                  peer ? json_sprintf("%016" PRIx64, peer->hello.boot) : json_null()));
    if (peer)
        peer->is_listed = true;
}

/* Boot identities by address and by name, so that a long [peers] costs no square. */
static json_t *index_peers(struct peers *peers)
{
    json_t *index = json_object();
    for (struct peer *peer = peer_first(peers); peer; peer = peer_next(peer)) {
        peer->is_listed = false;
        const char *keys[] = {peer->hello.address.text, peer->hello.name};
        for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
            if (working_link(peer) || !json_object_get(index, keys[i]))
                json_object_set_new_nocheck(index, keys[i],
                                            json_integer((json_int_t)peer->hello.boot));
        }
    }
    return index;
}

/* A daemon that dialled this one is known by what it advertises, or else by its name. */
static struct peer *find_named(struct peers *peers, json_t *index, const struct named_peer *named)
{
    struct address address;
    struct error ignored;
    json_t *boot = NULL;
    if (address_parse(bytes_of_string(named->address), ADDRESS_DEFAULT_PORT, &address, &ignored))
        boot = json_object_get(index, address_format(&address).text);
    if (!boot)
        boot = json_object_get(index, named->name);
    return boot ? peer_find(peers, (uint64_t)json_integer_value(boot)) : NULL;
}

static void list_named(struct peers *peers, struct listing *listing)
{
    const struct settings *settings = settings_of(peers);
    json_t *index = index_peers(peers);
    for (size_t i = 0; i < settings->peer_count; i++) {
        const struct named_peer *named = &settings->peers[i];
        struct route *route = route_find(peers, bytes_of_string(named->name));
        struct peer *peer = route ? route->peer : NULL;
        if (!working_link(peer)) {
            struct peer *caller = find_named(peers, index, named);
            peer = !peer || working_link(caller) ? caller : peer;
        }
        add_entry(listing, named->name, named->address, route, peer);
    }
    json_decref(index);
}

void peers_describe(struct peers *peers, json_t *status)
{
    struct error ignored;
    bool has_rdma =
        settings_of(peers)->transport != TRANSPORT_TCP && rdma_is_usable(peers->rdma, &ignored);
    struct listing listing = {json_array(), has_rdma ? "rdma" : "tcp"};
    list_named(peers, &listing);
    for (struct peer *peer = peer_first(peers); peer; peer = peer_next(peer)) {
        if (!peer->is_listed)
            add_entry(&listing, peer->hello.name, peer->hello.address.text,
                      LIST_FIRST(&peer->routes), peer);
    }
    struct route *route;
    TAILQ_FOREACH (route, &peers->routes, in_peers) {
        if (!route->peer && !route->is_retired && (route->dial || route->error) &&
            !named_address(peers, bytes_of_string(route->text)))
            add_entry(&listing, route->text, address_format(&route->address).text, route, NULL);
    }
    json_object_set_new(status, "key", json_string(tls_key_name(peers->tls).text));
    json_object_set_new(status, "key_count", json_integer((json_int_t)tls_key_count(peers->tls)));
    json_object_set_new(status, "ports", rdma_ports(peers->rdma));
    json_object_set_new(status, "peers", listing.entries);
}
