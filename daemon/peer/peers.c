#include "daemon/config/key_file.h"
#include "daemon/peer/internal.h"
#include "daemon/peer/listener.h"
#include "daemon/peer/own_address.h"
#include "daemon/report/log.h"

#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

bool error_stopping(struct error *error)
{
    return error_set(error, STATUS_UNAVAILABLE, "this daemon is stopping");
}

bool remember_text(char **kept, const char *text)
{
    if (*kept && text ? strcmp(*kept, text) == 0 : *kept == text)
        return false;
    free(*kept);
    *kept = text ? strdup(text) : NULL;
    return true;
}

/* The daemon starts only where the kernel gives random numbers, so this does not fail. */
static void fill_randomly(void *secret, size_t size)
{
    if (getentropy(secret, size) < 0)
        abort();
}

uint64_t random_token(void)
{
    uint64_t token;
    fill_randomly(&token, sizeof(token));
    return token | 1;
}

struct hello peers_hello(const struct peers *peers)
{
    return hello_of_daemon(peers->context, peers->address.text, tls_key_name(peers->tls));
}

const char *named_address(const struct peers *peers, struct bytes name)
{
    const struct settings *settings = settings_of(peers);
    for (size_t i = 0; i < settings->peer_count; i++) {
        const struct named_peer *named = &settings->peers[i];
        if (strlen(named->name) == name.size &&
            strncasecmp(named->name, (const char *)name.data, name.size) == 0)
            return named->address;
    }
    return NULL;
}

/* An upgrade keeps the `inherited` address: references hold it, and a pause must not wait for a
 * name server. */
static void choose_address(struct peers *peers, struct bytes inherited)
{
    struct error ignored;
    struct bytes given =
        inherited.size ? inherited : bytes_of_string(settings_of(peers)->advertise);
    if (!address_parse(given, 0, &peers->advertised, &ignored))
        peers->advertised = own_address_find(&peers->bound);
    if (peers->advertised.port == 0)
        peers->advertised.port = peers->bound.port;
    peers->address = address_format(&peers->advertised);
}

void peers_set_keys(struct peers *peers, const struct cluster_keys *keys)
{
    if (keys->count == 0 || tls_has_keys(peers->tls, keys))
        return;
    bool is_change = tls_key_count(peers->tls) > 0;
    peers->key_has_no_file = false;
    tls_set_keys(peers->tls, keys);
    if (is_change)
        log_info("the cluster keys have changed: dialling with %s, and accepting %zu",
                 tls_key_name(peers->tls).text, keys->count);
}

static bool load_keys(struct peers *peers, struct error *error)
{
    struct cluster_keys keys;
    bool is_loaded = key_file_load(settings_of(peers), &keys, error);
    if (is_loaded)
        peers_set_keys(peers, &keys);
    explicit_bzero(&keys, sizeof(keys));
    return is_loaded;
}

/* `inherited` is the key of the binary before an upgrade, or empty. */
static void use_key_without_file(struct peers *peers, struct bytes inherited)
{
    struct cluster_keys keys = {.count = 1};
    if (inherited.size)
        memcpy(keys.secrets[0], inherited.data, CLUSTER_KEY_SIZE);
    else
        fill_randomly(keys.secrets[0], CLUSTER_KEY_SIZE);
    peers_set_keys(peers, &keys);
    explicit_bzero(&keys, sizeof(keys));
    peers->key_has_no_file = true;
    log_message(address_is_loopback(&peers->bound) ? LEVEL_INFO : LEVEL_WARNING,
                "there is no home to keep a cluster key in, so no other daemon can link to this "
                "one: set daemon.key_file for that");
}

static bool meet_self(struct peers *peers, struct error *error)
{
    struct hello hello = peers_hello(peers);
    if (!(peers->local = peer_new(peers, &hello, error)) ||
        !(peers->local_route = route_new(peers, bytes_of_string(hello.name), error)))
        return false;
    route_bind(peers->local_route, peers->local);
    return link_to_self(peers->local, error);
}

static bool start(struct peers *peers, const struct peers_inheritance *inherited,
                  struct error *error)
{
    const struct settings *settings = settings_of(peers);
    if (!(peers->tls = tls_new(error)) || !load_keys(peers, error) ||
        !(peers->rdma = rdma_new(peers->context, error)))
        return false;
    if (settings->transport == TRANSPORT_RDMA && !rdma_is_usable(peers->rdma, error))
        return error_prefix(error, "transport = rdma, but RDMA cannot be used");
    peers->listener = peer_listener_new(peers->context, peers->tls, inherited->listener_fd,
                                        link_on_arrival, peers, error);
    if (!peers->listener)
        return false;
    peers->bound = peer_listener_address(peers->listener);
    if (tls_key_count(peers->tls) == 0)
        use_key_without_file(peers, inherited->key_without_file);
    choose_address(peers, inherited->address);
    return meet_self(peers, error);
}

struct peers *peers_start(struct context *context, struct rendezvous *rv,
                          const struct peers_inheritance *inherited, struct error *error)
{
    struct peers *peers = calloc(1, sizeof(*peers));
    if (!peers) {
        error_no_memory(error);
        return NULL;
    }
    peers->context = context;
    peers->rv = rv;
    peers->text_seed = random_token();
    TAILQ_INIT(&peers->routes);
    if (start(peers, inherited, error))
        return peers;
    peers_free(peers);
    return NULL;
}

struct peers *peers_new(struct context *context, struct rendezvous *rv, struct error *error)
{
    return peers_start(context, rv, &(struct peers_inheritance){.listener_fd = -1}, error);
}

struct rdma *peers_rdma(const struct peers *peers)
{
    return peers->rdma;
}

const char *peers_address(const struct peers *peers)
{
    return peers->address.text;
}

struct rv_route *peers_route(struct peers *peers, struct bytes peer, struct error *error)
{
    struct route *route = route_use(peers, peer, error);
    return route ? route->rv : NULL;
}

void peers_reload(struct peers *peers)
{
    if (peers->listener)
        peer_listener_reload(peers->listener);
    struct route *route;
    TAILQ_FOREACH (route, &peers->routes, in_peers)
        route_on_reload(route);
}

void peers_stop(struct peers *peers)
{
    if (peers->is_stopping)
        return;
    peers->is_stopping = true;
    peer_listener_free(peers->listener);
    peers->listener = NULL;
    doctors_stop(peers);
    probes_stop(peers);
    struct route *route;
    TAILQ_FOREACH (route, &peers->routes, in_peers)
        route_on_stop(route);
    struct link *link;
    LIST_FOREACH (link, &peers->links, in_peers)
        link_part(link, PB__GOODBYE__REASON__STOPPING);
}

bool peers_are_stopped(const struct peers *peers)
{
    return peers->is_stopping && LIST_EMPTY(&peers->links);
}

void peers_free(struct peers *peers)
{
    if (!peers)
        return;
    AUDIT(LIST_EMPTY(&peers->links));
    peer_listener_free(peers->listener);
    struct route *route;
    struct route *next;
    TAILQ_FOREACH_SAFE (route, &peers->routes, in_peers, next)
        route_free(route);
    for (struct peer *peer; (peer = peer_first(peers));)
        peer_free(peer);
    if (peers->local)
        peer_free(peers->local);
    rdma_free(peers->rdma);
    tls_free(peers->tls);
    free(peers);
}
