/* A route dials its address whenever it is needed and has no link. Every decision is made in
 * `review`, on a turn of its own; the rest of the file only says when that should be. */
#include "daemon/limits.h"
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#define BACKOFF_MIN (10 * MILLISECOND)
#define BACKOFF_MAX SECOND
/* A link that is lost sooner than this counts as a failed dial, so that no fault makes a spin. */
#define STEADY_LINK SECOND

static bool is_needed(const struct route *route)
{
    return route->must_relink || route->probe_count || rendezvous_route_is_wanted(route->rv) ||
           (route->peer && rendezvous_peer_is_busy(route->peer->rv));
}

static void review_after_backoff(struct route *route)
{
    /* The jitter keeps two daemons that dial each other from doing so in step. */
    int64_t jitter = (int64_t)(random_token() % (uint64_t)(route->backoff / 2 + 1));
    start_timer(route->review, route->backoff - jitter);
    int64_t longest = MIN(BACKOFF_MAX, settings_of(route->peers)->timeouts.peer / 4);
    route->backoff = MAX(MIN(2 * route->backoff, longest), BACKOFF_MIN);
}

static void tell_waiters(struct route *route, const struct error *why, enum give_up who)
{
    probes_on_route_failed(route, why);
    rendezvous_route_failed(route->rv, why, who);
}

static void name_route(const struct route *route, struct error *error)
{
    struct address_text address = address_format(&route->address);
    if (strcmp(address.text, route->text) == 0)
        error_prefix(error, "cannot reach %s", route->text);
    else
        error_prefix(error, "cannot reach %s at %s", route->text, address.text);
}

/* A daemon that is starting refuses connections for a moment. Only after timeouts.peer of refusals
 * does it count as absent. */
static enum give_up weigh_refusals(struct route *route, enum give_up who)
{
    int64_t now = monotonic_now();
    if (route->refused_since == 0)
        route->refused_since = now;
    if (who == GIVE_UP_ASKED &&
        now - route->refused_since >= settings_of(route->peers)->timeouts.peer)
        who = GIVE_UP_REFUSED;
    if (who != GIVE_UP_ASKED)
        route->refused_since = 0;
    return who;
}

static void on_dial_failed(void *owner, const struct error *cause, enum give_up who)
{
    struct route *route = owner;
    route->dial = NULL;
    review_after_backoff(route);
    if (working_link(route->peer))
        return;
    route->is_watched = true;
    struct error error = *cause;
    name_route(route, &error);
    if (remember_text(&route->error, error.message))
        log_warning("%s: %s", status_name(error.status), error.message);
    tell_waiters(route, &error, weigh_refusals(route, who));
}

static bool meet(struct route *route, struct control_connection *connection,
                 const Pb__Control *answer, struct error *error)
{
    struct hello hello;
    struct peer *peer =
        hello_from_answer(answer, &hello, error) ? peer_meet(route->peers, &hello, error) : NULL;
    if (!peer)
        return false;
    if (peer == route->peers->local)
        connection_free(connection);
    else if (!link_offer(peer, connection, true, &route->our_hello, error))
        return false;
    route_bind(route, peer);
    return true;
}

static void on_dial_answered(void *owner, struct control_connection *connection,
                             const Pb__Control *answer)
{
    struct route *route = owner;
    route->dial = NULL;
    route->refused_since = 0;
    struct error error;
    if (meet(route, connection, answer, &error)) {
        remember_text(&route->error, NULL);
        return;
    }
    connection_say_goodbye(connection, PB__GOODBYE__REASON__REFUSED, &error);
    connection_free(connection);
    on_dial_failed(route, &error, GIVE_UP_ALL);
}

static const struct dial_events dial_events = {on_dial_answered, on_dial_failed};

static void dial(struct route *route)
{
    struct peers *peers = route->peers;
    route->must_relink = false;
    route->dialled_at = monotonic_now();
    route->our_hello = peers_hello(peers);
    Pb__Hello hello = hello_to_message(&route->our_hello);
    struct error error;
    route->dial = dial_start(peers->context, peers->tls, &route->address,
                             &CONTROL_OF(HELLO, hello, &hello), &dial_events, route, &error);
    if (!route->dial)
        on_dial_failed(route, &error, GIVE_UP_IMPATIENT);
}

static bool is_named(const struct route *route)
{
    return !route->is_retired && named_address(route->peers, bytes_of_string(route->text));
}

/* A peer of [peers] that has failed is dialled now and then, so that status and the metrics show
 * whether it is back. Any other route that leads nowhere is kept for a while, to say why. */
static void rest(struct route *route)
{
    route->backoff = 0;
    route->refused_since = 0;
    if (route->peer && (working_link(route->peer) || route->peer == route->peers->local))
        route->is_watched = false;
    if (route->is_watched && is_named(route)) {
        int64_t wait =
            route->dialled_at + settings_of(route->peers)->timeouts.peer - monotonic_now();
        if (wait > 0 || (route->peer && route->peer->link_count))
            start_timer(route->review, wait > 0 ? wait : settings_of(route->peers)->timeouts.peer);
        else
            dial(route);
        return;
    }
    int64_t left = route->dialled_at + settings_of(route->peers)->timeouts.lease - monotonic_now();
    if (route->is_surplus || route->is_retired || (!route->peer && left <= 0))
        route_free(route);
    else if (!route->peer)
        start_timer(route->review, left);
}

static void review(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct route *route = argument;
    struct peers *peers = route->peers;
    if (route->dial || peers->is_stopping || peers->is_paused || route == peers->local_route)
        return;
    if (route->peer && (route->peer->link_count || route->peer == peers->local))
        route->must_relink = false;
    else if (is_needed(route))
        dial(route);
    if (!route->dial && !is_needed(route))
        rest(route);
}

static XXH128_hash_t hash_text(const struct peers *peers, struct bytes text)
{
    return XXH3_128bits_withSeed(text.data, text.size, peers->text_seed);
}

struct route *route_find(struct peers *peers, struct bytes text)
{
    XXH128_hash_t hash = hash_text(peers, text);
    return ORDERED_OWNER(ordered_find(&peers->by_text, (int64_t)hash.high64, hash.low64),
                         struct route, by_text);
}

struct route *route_new(struct peers *peers, struct bytes text, struct error *error)
{
    struct route *route = calloc(1, sizeof(*route) + text.size + 1);
    if (route && text.size)
        memcpy(route->text, text.data, text.size);
    if (!route || !(route->review = evtimer_new(peers->context->base, review, route)) ||
        !(route->rv = rendezvous_route_new(peers->rv, route->text))) {
        if (route && route->review)
            event_free(route->review);
        free(route);
        error_no_memory(error);
        return NULL;
    }
    route->peers = peers;
    route->is_retired = true;
    TAILQ_INSERT_TAIL(&peers->routes, route, in_peers);
    peers->route_count++;
    return route;
}

static void retire(struct route *route)
{
    if (!route->is_retired)
        ordered_remove(&route->peers->by_text, &route->by_text);
    route->is_retired = true;
}

void route_free(struct route *route)
{
    retire(route);
    route_unbind(route);
    TAILQ_REMOVE(&route->peers->routes, route, in_peers);
    route->peers->route_count--;
    dial_cancel(route->dial);
    rendezvous_route_free(route->rv);
    event_free(route->review);
    free(route->error);
    free(route);
}

static bool find_address(const struct peers *peers, struct bytes text, struct address *address,
                         struct error *error)
{
    const char *named = named_address(peers, text);
    return address_parse(named ? bytes_of_string(named) : text, ADDRESS_DEFAULT_PORT, address,
                         error);
}

/* Each new route past the limit has an old one looked at, in turn. */
static bool make_room(struct peers *peers, struct error *error)
{
    int64_t limit = settings_of(peers)->limits.peers;
    for (int i = 0; i < 2 && peers->route_count > limit; i++) {
        struct route *oldest = TAILQ_FIRST(&peers->routes);
        TAILQ_REMOVE(&peers->routes, oldest, in_peers);
        TAILQ_INSERT_TAIL(&peers->routes, oldest, in_peers);
        oldest->is_surplus = true;
        if (!is_needed(oldest))
            start_timer(oldest->review, 0);
    }
    return peers->route_count - limit <= ROUTES_SURPLUS ||
           error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "%" PRId64 " addresses are in use, and limits.peers is %" PRId64,
                     peers->route_count, limit);
}

static struct route *add_route(struct peers *peers, struct bytes text, struct error *error)
{
    struct address address;
    struct route *route = find_address(peers, text, &address, error) && make_room(peers, error)
                              ? route_new(peers, text, error)
                              : NULL;
    if (route) {
        XXH128_hash_t hash = hash_text(peers, text);
        ordered_insert(&peers->by_text, &route->by_text, (int64_t)hash.high64, hash.low64);
        route->is_retired = false;
        route->address = address;
    }
    return route;
}

struct route *route_use(struct peers *peers, struct bytes text, struct error *error)
{
    if (peers->is_stopping) {
        error_stopping(error);
        return NULL;
    }
    if (text.size == 0 || bytes_equal(text, bytes_of_string("local")))
        return peers->local_route;
    struct route *route = route_find(peers, text);
    if (!route && !(route = add_route(peers, text, error)))
        return NULL;
    route->is_surplus = false;
    /* A new request does not sit out a long backoff. */
    if (!working_link(route->peer) && !route->dial)
        start_timer(route->review, route->dialled_at + BACKOFF_MIN - monotonic_now());
    return route;
}

/* A daemon that dialled this one is known by what it advertises, or else by its name. */
static bool is_same_daemon(const struct named_peer *named, const struct hello *hello)
{
    struct address address;
    struct error ignored;
    return strcmp(named->name, hello->name) == 0 ||
           (address_parse(bytes_of_string(named->address), ADDRESS_DEFAULT_PORT, &address,
                          &ignored) &&
            strcmp(address_format(&address).text, hello->address.text) == 0);
}

void routes_watch_named(struct peer *peer)
{
    const struct settings *settings = settings_of(peer->peers);
    for (size_t i = 0; i < settings->peer_count; i++) {
        struct error ignored;
        struct route *route =
            is_same_daemon(&settings->peers[i], &peer->hello)
                ? route_use(peer->peers, bytes_of_string(settings->peers[i].name), &ignored)
                : NULL;
        if (route)
            route->is_watched = true;
    }
}

void route_bind(struct route *route, struct peer *peer)
{
    if (route->peer == peer)
        return;
    route_unbind(route);
    route->peer = peer;
    LIST_INSERT_HEAD(&peer->routes, route, in_peer);
    rendezvous_route_bind(route->rv, peer->rv);
    probes_on_link_up(route);
}

void route_unbind(struct route *route)
{
    if (!route->peer)
        return;
    LIST_REMOVE(route, in_peer);
    route->peer = NULL;
    start_timer(route->review, 0);
}

void route_on_link_ended(struct route *route, const struct ending *ending, int64_t lasted)
{
    if (route->peers->is_stopping) {
        route_on_stop(route);
        return;
    }
    bool is_deliberate = ending->reason == PB__GOODBYE__REASON__RDMA_RETRY ||
                         ending->reason == PB__GOODBYE__REASON__RDMA_FAILED;
    route->must_relink |= is_deliberate && !route->peer->link;
    route->is_watched |= is_fault(ending) && !route->peer->link;
    if (lasted >= STEADY_LINK)
        route->backoff = 0;
    review_after_backoff(route);
    /* Rendezvous has already heard of a link that was up. */
    if (lasted < 0 && ending->has_error && !route->peer->link) {
        struct error error = ending->error;
        name_route(route, &error);
        bool is_final = ending->reason == PB__GOODBYE__REASON__REFUSED;
        tell_waiters(route, &error, is_final ? GIVE_UP_ALL : GIVE_UP_IMPATIENT);
    }
}

void route_on_reload(struct route *route)
{
    struct address address;
    struct error ignored;
    if (route->is_retired ||
        (find_address(route->peers, bytes_of_string(route->text), &address, &ignored) &&
         address.port == route->address.port && strcmp(address.host, route->address.host) == 0))
        return;
    retire(route);
    start_timer(route->review, 0);
}

void route_on_stop(struct route *route)
{
    dial_cancel(route->dial);
    route->dial = NULL;
    struct error error;
    error_stopping(&error);
    if (!route->peer || !route->peer->link)
        tell_waiters(route, &error, GIVE_UP_ALL);
}
