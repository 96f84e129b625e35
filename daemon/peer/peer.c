/* The record of one run of another daemon, from its first hello until its lease is over. */
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"

#include <inttypes.h>
#include <stdlib.h>

#define SELF_RELINK_DELAY (10 * MILLISECOND)

static bool is_local(const struct peer *peer)
{
    return peer->hello.boot == peer->peers->context->boot;
}

static void on_lease_end(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct peer *peer = argument;
    struct error error;
    if (peer->link_count || peer->peers->is_stopping || peer->peers->is_paused)
        return;
    if (!is_local(peer)) {
        log_debug("forgetting %s, which has had no link for timeouts.lease", peer->hello.name);
        peer_free(peer);
    } else if (!link_to_self(peer, &error)) {
        start_timer(peer->lease, SELF_RELINK_DELAY);
    }
}

void peer_renew_lease(struct peer *peer)
{
    int64_t lease = is_local(peer) ? 0 : settings_of(peer->peers)->timeouts.lease;
    peer->lease_end = monotonic_now() + lease;
    start_timer(peer->lease, lease);
}

struct peer *peer_new(struct peers *peers, const struct hello *hello, struct error *error)
{
    struct peer *peer = calloc(1, sizeof(*peer));
    if (!peer || !(peer->lease = evtimer_new(peers->context->base, on_lease_end, peer)) ||
        !(peer->rv = rendezvous_peer_new(peers->rv, hello->boot, hello->name))) {
        if (peer && peer->lease)
            event_free(peer->lease);
        free(peer);
        error_no_memory(error);
        return NULL;
    }
    peer->peers = peers;
    peer->hello = *hello;
    /* The local one stays the same across an upgrade. */
    peer->session = is_local(peer) ? hello->boot : random_token();
    if (!is_local(peer)) {
        ordered_insert(&peers->by_boot, &peer->by_boot, 0, hello->boot);
        peers->peer_count++;
        peer_renew_lease(peer);
    }
    return peer;
}

void peer_free(struct peer *peer)
{
    AUDIT(peer->link_count == 0);
    while (!LIST_EMPTY(&peer->routes))
        route_unbind(LIST_FIRST(&peer->routes));
    if (!is_local(peer)) {
        ordered_remove(&peer->peers->by_boot, &peer->by_boot);
        peer->peers->peer_count--;
    }
    rendezvous_peer_free(peer->rv);
    event_free(peer->lease);
    free(peer->rdma_failure);
    free(peer->fallback_reason);
    free(peer->error);
    free(peer);
}

struct peer *peer_find(struct peers *peers, uint64_t boot)
{
    return ORDERED_OWNER(ordered_find(&peers->by_boot, 0, boot), struct peer, by_boot);
}

struct peer *peer_first(struct peers *peers)
{
    return ORDERED_OWNER(ordered_first(&peers->by_boot), struct peer, by_boot);
}

struct peer *peer_next(struct peer *peer)
{
    return ORDERED_OWNER(ordered_next(&peer->by_boot), struct peer, by_boot);
}

/* Frees the newcomer's earlier runs, and at the limit a peer that nothing needs. */
static bool make_room(struct peers *peers, const struct hello *newcomer, struct error *error)
{
    int64_t limit = settings_of(peers)->limits.peers;
    struct peer *spare = NULL;
    for (struct peer *peer = peer_first(peers), *next; peer; peer = next) {
        next = peer_next(peer);
        if (peer->link_count)
            continue;
        if (strcmp(peer->hello.name, newcomer->name) == 0 &&
            strcmp(peer->hello.address.text, newcomer->address.text) == 0) {
            log_info("%s has restarted", peer->hello.name);
            peer_free(peer);
        } else if (!rendezvous_peer_is_busy(peer->rv)) {
            spare = peer;
        }
    }
    if (peers->peer_count < limit)
        return true;
    if (!spare)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "%s has %" PRId64 " peers, and limits.peers is %" PRId64,
                         settings_of(peers)->name, peers->peer_count, limit);
    peer_free(spare);
    return true;
}

struct peer *peer_meet(struct peers *peers, const struct hello *hello, struct error *error)
{
    if (hello->boot == peers->context->boot)
        return peers->local;
    struct peer *peer = peer_find(peers, hello->boot);
    if (peer)
        peer->hello = *hello;
    else if (make_room(peers, hello, error))
        peer = peer_new(peers, hello, error);
    return peer;
}

void peer_on_link_ended(struct peer *peer, const struct ending *ending, int64_t lasted)
{
    int64_t now = monotonic_now();
    if (lasted >= 0 && !is_local(peer))
        peer->lease_end = now + settings_of(peer->peers)->timeouts.lease;
    if (peer->link_count == 0)
        start_timer(peer->lease, peer->lease_end - now);
    struct route *route;
    LIST_FOREACH (route, &peer->routes, in_peer)
        route_on_link_ended(route, ending, lasted);
    if (lasted >= 0 && is_fault(ending) && !is_local(peer))
        routes_watch_named(peer);
}
