/* The checks of `tensorctl doctor`, but for those of the devices, which the transport makes. */
#include "common/json.h"
#include "common/text.h"
#include "daemon/peer/internal.h"
#include "daemon/transport/verbs/rdma.h"

#include <stdarg.h>

/* A check has passed if it needs no remedy. */
PRINTF_LIKE(4)
static void add_check(json_t *checks, const char *name, const char *remedy, const char *format, ...)
{
    char detail[ERROR_MESSAGE_SIZE + 256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof(detail), format, arguments);
    va_end(arguments);
    json_array_append_new(checks, json_pack("{s:s, s:b, s:o, s:s?}", "check", name, "ok", !remedy,
                                            "detail", json_of_string(detail), "remedy", remedy));
}

static void check_key(struct peers *peers, json_t *checks)
{
    const char *path = settings_of(peers)->key_file;
    struct cluster_keys keys;
    struct error error;
    if (!path)
        return;
    if (!cluster_keys_read(path, &keys, &error))
        add_check(checks, "key",
                  "put the cluster's key file back, with mode 600: the daemon will not start or "
                  "reload without it",
                  "%s", error.message);
    else if (!tls_has_keys(peers->tls, &keys))
        add_check(checks, "key", "reload the daemon (SIGHUP, or `systemctl reload tensord`)",
                  "%s has changed since the daemon read it", path);
    else
        add_check(checks, "key", NULL, "dials with key %s, of %zu in %s",
                  tls_key_name(peers->tls).text, keys.count, path);
    explicit_bzero(&keys, sizeof(keys));
}

static bool is_loopback(const struct address *address)
{
    return strncmp(address->host, "127.", 4) == 0 || strcmp(address->host, "::1") == 0 ||
           strcmp(address->host, "localhost") == 0;
}

static bool has_distant_peer(const struct peers *peers, const struct route *route)
{
    const struct settings *settings = settings_of(peers);
    for (size_t i = 0; i < settings->peer_count; i++) {
        struct address address;
        struct error ignored;
        if (address_parse(bytes_of_string(settings->peers[i].address), 0, &address, &ignored) &&
            !is_loopback(&address))
            return true;
    }
    return route && route != peers->local_route && !is_loopback(&route->address);
}

static void check_listening(const struct peers *peers, const struct route *route, json_t *checks)
{
    struct address_text bound = address_format(&peers->bound);
    if (is_loopback(&peers->bound) && has_distant_peer(peers, route))
        add_check(checks, "listen",
                  "set daemon.listen to an address that the other hosts can reach",
                  "listens only on %s, so no other host can dial this one", bound.text);
    else
        add_check(checks, "listen", NULL, "listens on %s, and advertises %s", bound.text,
                  peers->address.text);
}

static void check_rails(struct link *link, json_t *checks)
{
    json_t *rails = rdma_channel_rails(link->channel);
    size_t i;
    json_t *rail;
    json_array_foreach (rails, i, rail) {
        const char *device, *address, *peer_device, *peer_address;
        int port, mtu, peer_mtu, path_mtu;
        if (json_unpack(rail, "{s:s, s:i, s:s, s:i, s:s, s:s, s:i, s:i}", "device", &device, "port",
                        &port, "address", &address, "mtu", &mtu, "peer_device", &peer_device,
                        "peer_address", &peer_address, "peer_mtu", &peer_mtu, "path_mtu",
                        &path_mtu) == 0)
            add_check(checks, "path", NULL, "%s port %d (%s, MTU %d) to %s (%s, MTU %d), at MTU %d",
                      device, port, address, mtu, peer_device, peer_address, peer_mtu, path_mtu);
    }
    json_decref(rails);
}

static const char rdma_remedy[] =
    "run `tensorctl doctor` on both hosts; then check that their ports share a network or "
    "partition, that the switches pass the MTU, and that UDP port 4791 is open for RoCE. Or set "
    "transport = tcp";

static void check_link(struct link *link, int64_t round_trip, json_t *checks)
{
    const struct hello *hello = &link->peer->hello;
    add_check(checks, "reachability", NULL, "%s answered over %s in %s", hello->name,
              link->channel->ops->name, text_of_duration(round_trip).text);
    if (!link->control)
        return;
    add_check(checks, "peer key", NULL, "%s has the same cluster key", hello->name);
    if (link->terms.uses_rdma) {
        check_rails(link, checks);
        add_check(checks, "RDMA write", NULL, "a write to %s and one back both arrived",
                  hello->name);
    } else if (link->terms.fallback_reason[0]) {
        add_check(checks, "RDMA write", rdma_remedy, "the link fell back to TCP: %s",
                  link->terms.fallback_reason);
    }
}

static void explain_failure(const struct route *route, const struct error *failure, json_t *checks)
{
    const char *name = "reachability";
    const char *remedy = "check the address, that tensord runs there and listens on it "
                         "(daemon.listen), and that no firewall blocks the port";
    if (failure->status == STATUS_UNAUTHENTICATED) {
        name = "peer key";
        remedy = "copy one host's key file to the other, with mode 600, and reload that daemon";
    } else if (failure->status == STATUS_RESOURCE_EXHAUSTED) {
        remedy = "raise the limit that is named, and reload that daemon";
    } else if (route->peer && !route->error && route->peer->is_rdma_to_blame) {
        add_check(checks, name, NULL, "%s answered over TCP, with the same cluster key",
                  route->peer->hello.name);
        name = "RDMA write";
        remedy = rdma_remedy;
    } else if (failure->status == STATUS_FAILED_PRECONDITION) {
        remedy = "install the same version of tensord on both hosts";
    }
    add_check(checks, name, remedy, "%s", failure->message);
}

json_t *doctor_report(struct peers *peers, const struct route *route, const struct error *failure,
                      int64_t round_trip)
{
    json_t *checks = json_array();
    if (!checks)
        return NULL;
    if (settings_of(peers)->transport == TRANSPORT_TCP)
        add_check(checks, "transport", NULL, "transport = tcp, so no RDMA device is needed");
    else
        rdma_diagnose(peers->rdma, checks);
    check_key(peers, checks);
    check_listening(peers, route, checks);
    if (route && failure)
        explain_failure(route, failure, checks);
    else if (route)
        check_link(route->peer->link, round_trip, checks);
    return json_pack("{s:o}", "checks", checks);
}
