/* The peers' part in an upgrade: closing the links so that no receive fails, and handing what is
 * known of the peers to the next binary. */
#include "common/arena.h"
#include "common/proto_convert.h"
#include "daemon/peer/internal.h"
#include "daemon/peer/listener.h"
#include "proto/saved_peers.pb-c.h"

#include <stdlib.h>

#define SAVED_VERSION 1

void link_part_for_upgrade(struct link *link)
{
    /* Release 0.1.0 takes an unknown reason for a failure, and IDLE for none. */
    bool is_understood = link->their_features & PEER_FEATURE_UPGRADE;
    link_part(link, is_understood ? PB__GOODBYE__REASON__UPGRADING : PB__GOODBYE__REASON__IDLE);
}

void peers_pause(struct peers *peers)
{
    if (peers->is_paused || peers->is_stopping)
        return;
    peers->is_paused = true;
    peer_listener_pause(peers->listener);
    struct link *link;
    LIST_FOREACH (link, &peers->links, in_peers)
        link_part_for_upgrade(link);
}

bool peers_are_paused(const struct peers *peers)
{
    if (!peers->is_paused || !LIST_EMPTY(&peers->links) ||
        (peers->listener && peer_listener_is_greeting(peers->listener)))
        return false;
    const struct route *route;
    TAILQ_FOREACH (route, &peers->routes, in_peers)
        if (route->dial && monotonic_now() - route->dialled_at < GREETING_TIME)
            return false;
    return true;
}

void peers_resume(struct peers *peers)
{
    bool was_paused = peers->is_paused;
    peers->is_paused = false;
    if (!was_paused || peers->is_stopping)
        return;
    peer_listener_resume(peers->listener);
    peer_renew_lease(peers->local);
    for (struct peer *peer = peer_first(peers); peer; peer = peer_next(peer))
        peer_renew_lease(peer);
    struct route *route;
    TAILQ_FOREACH (route, &peers->routes, in_peers)
        start_timer(route->review, 0);
}

int peers_listener_fd(const struct peers *peers)
{
    return peers->listener ? peer_listener_fd(peers->listener) : -1;
}

struct rv_peer *peers_find(struct peers *peers, uint64_t boot)
{
    struct peer *peer = boot == peers->context->boot ? peers->local : peer_find(peers, boot);
    return peer ? peer->rv : NULL;
}

static bool save_peers(struct peers *peers, Pb__SavedPeers *saved, struct arena *arena)
{
    size_t count = (size_t)peers->peer_count + 1;
    Pb__SavedPeer *records = arena_allocate(arena, count * sizeof(*records));
    Pb__Hello *hellos = arena_allocate(arena, count * sizeof(*hellos));
    saved->peers = arena_allocate(arena, count * sizeof(*saved->peers));
    if (!records || !hellos || !saved->peers)
        return false;
    for (struct peer *peer = peer_first(peers); peer; peer = peer_next(peer), records++, hellos++) {
        *hellos = hello_to_message(&peer->hello);
        pb__saved_peer__init(records);
        records->hello = hellos;
        records->session = peer->session;
        records->sent_bytes = peer->sent_bytes;
        records->received_bytes = peer->received_bytes;
        saved->peers[saved->n_peers++] = records;
    }
    return true;
}

static bool save_routes(struct peers *peers, Pb__SavedPeers *saved, struct arena *arena)
{
    Pb__SavedRoute *records = arena_allocate(arena, (size_t)peers->route_count * sizeof(*records));
    saved->routes = arena_allocate(arena, (size_t)peers->route_count * sizeof(*saved->routes));
    if (!records || !saved->routes)
        return false;
    struct route *route;
    TAILQ_FOREACH (route, &peers->routes, in_peers) {
        if (route->is_retired)
            continue;
        pb__saved_route__init(records);
        records->text = bytes_to_proto(bytes_of_string(route->text));
        records->boot = route->peer ? route->peer->hello.boot : 0;
        records->is_watched = route->is_watched;
        saved->routes[saved->n_routes++] = records++;
    }
    return true;
}

bool peers_save(struct peers *peers, struct byte_queue *output, struct error *error)
{
    Pb__SavedPeers saved = PB__SAVED_PEERS__INIT;
    saved.version = SAVED_VERSION;
    saved.listener_fd = peers_listener_fd(peers);
    saved.address = bytes_to_proto(bytes_of_string(peers->address.text));
    if (peers->key_has_no_file)
        saved.key_without_file = bytes_to_proto(tls_first_key(peers->tls));
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    uint8_t *room = save_peers(peers, &saved, &arena) && save_routes(peers, &saved, &arena)
                        ? byte_queue_extend(output, pb__saved_peers__get_packed_size(&saved))
                        : NULL;
    if (room)
        pb__saved_peers__pack(&saved, room);
    arena_release(&arena);
    return room || error_no_memory(error);
}

static bool is_readable(const Pb__SavedPeers *saved, struct error *error)
{
    if (!saved || (saved->key_without_file.len && saved->key_without_file.len != CLUSTER_KEY_SIZE))
        return error_set(error, STATUS_DATA_LOSS, "the saved peers are damaged");
    if (saved->version != SAVED_VERSION)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the peers were saved in version %u, and this binary reads version %d",
                         saved->version, SAVED_VERSION);
    for (size_t i = 0; i < saved->n_peers; i++) {
        if (!saved->peers[i]->hello)
            return error_set(error, STATUS_DATA_LOSS, "a saved peer has no hello");
        if (!hello_from_message(saved->peers[i]->hello, &(struct hello){0}, error))
            return error_prefix(error, "a saved peer");
    }
    return true;
}

static Pb__SavedPeers *read_saved(struct bytes input, struct error *error)
{
    Pb__SavedPeers *saved = pb__saved_peers__unpack(NULL, input.size, input.data);
    if (is_readable(saved, error))
        return saved;
    pb__saved_peers__free_unpacked(saved, NULL);
    return NULL;
}

bool peers_check_saved(struct bytes input, struct error *error)
{
    Pb__SavedPeers *saved = read_saved(input, error);
    bool is_good = saved != NULL;
    pb__saved_peers__free_unpacked(saved, NULL);
    return is_good;
}

static void restore_peer(struct peers *peers, const Pb__SavedPeer *saved)
{
    struct hello hello;
    struct error ignored;
    if (!hello_from_message(saved->hello, &hello, &ignored) || peers_find(peers, hello.boot))
        return;
    struct peer *peer = peer_new(peers, &hello, &ignored);
    if (!peer)
        return;
    peer->session = saved->session;
    peer->sent_bytes = saved->sent_bytes;
    peer->received_bytes = saved->received_bytes;
}

static void restore_route(struct peers *peers, const Pb__SavedRoute *saved)
{
    struct error ignored;
    struct route *route = route_use(peers, bytes_from_proto(saved->text), &ignored);
    if (!route || route == peers->local_route)
        return;
    struct peer *peer =
        saved->boot == peers->context->boot ? peers->local : peer_find(peers, saved->boot);
    if (peer)
        route_bind(route, peer);
    route->is_watched = saved->is_watched;
}

/* The old binary is gone by now, so a peer or a route that cannot be restored is only left out. */
struct peers *peers_take_over(struct context *context, struct rendezvous *rv, struct bytes input,
                              struct error *error)
{
    Pb__SavedPeers *saved = read_saved(input, error);
    if (!saved)
        return NULL;
    struct peers_inheritance inherited = {
        .listener_fd = saved->listener_fd,
        .key_without_file = bytes_from_proto(saved->key_without_file),
        .address = bytes_from_proto(saved->address),
    };
    struct peers *peers = peers_start(context, rv, &inherited, error);
    for (size_t i = 0; peers && i < saved->n_peers; i++)
        restore_peer(peers, saved->peers[i]);
    for (size_t i = 0; peers && i < saved->n_routes; i++)
        restore_route(peers, saved->routes[i]);
    pb__saved_peers__free_unpacked(saved, NULL);
    return peers;
}
