/* Peers, their links, and the routes that lead to them. */
#include "daemon/rendezvous/receive.h"
#include "daemon/rendezvous/serve.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void peer_send(struct rv_peer *peer, const struct wire_message *message, bool lazy)
{
    if (peer->io)
        peer->io->send(peer->link, message, lazy);
}

void peer_reset(struct rv_peer *peer, enum status status, const char *format, ...)
{
    if (!peer->io || peer->is_resetting)
        return;
    struct error why = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why.message, sizeof(why.message), format, arguments);
    va_end(arguments);
    peer->is_resetting = true;
    peer->io->reset(peer->link, &why);
}

struct rv_peer *rendezvous_peer_new(struct rendezvous *rv, uint64_t boot, const char *name)
{
    struct rv_peer *peer = calloc(1, sizeof(*peer) + strlen(name) + 1);
    if (!peer)
        return NULL;
    peer->rv = rv;
    peer->boot = boot;
    TAILQ_INIT(&peer->receives);
    TAILQ_INIT(&peer->settles);
    memcpy(peer->name, name, strlen(name) + 1);
    LIST_INSERT_HEAD(&rv->peers, peer, link_in_all);
    return peer;
}

static void unbind(struct rv_route *route)
{
    if (route->peer)
        LIST_REMOVE(route, link_in_peer);
    route->peer = NULL;
}

void rendezvous_peer_free(struct rv_peer *peer)
{
    AUDIT(!peer->io);
    serves_lapse(peer, "the reader's daemon has stopped, restarted or stayed out of reach");
    settles_forget(peer, UINT64_MAX);
    while (!TAILQ_EMPTY(&peer->receives))
        receive_attach(TAILQ_FIRST(&peer->receives), NULL);
    while (!LIST_EMPTY(&peer->routes))
        unbind(LIST_FIRST(&peer->routes));
    LIST_REMOVE(peer, link_in_all);
    free(peer);
}

bool rendezvous_peer_is_busy(const struct rv_peer *peer)
{
    return !TAILQ_EMPTY(&peer->receives) || !ordered_is_empty(&peer->serves);
}

bool rendezvous_peer_is_moving(const struct rv_peer *peer)
{
    if (!peer->io)
        return false;
    const struct receive *receive;
    TAILQ_FOREACH (receive, &peer->receives, link_in_peer) {
        bool has_begun = receive->attempt.is_matched || receive->attempt.has_content ||
                         receive->inbound.admitted;
        if (receive->state < RECEIVE_TOLD && has_begun)
            return true;
    }
    struct ordered_node *node = ordered_first(&peer->serves);
    for (; node; node = ordered_next(node)) {
        const struct serve *serve = serve_in_peer(node);
        if (serve->state == SERVE_MATCHED && mode_moves_bytes(serve->options.mode))
            return true;
    }
    return false;
}

bool rendezvous_is_moving(struct rendezvous *rv)
{
    const struct rv_peer *peer;
    LIST_FOREACH (peer, &rv->peers, link_in_all)
        if (rendezvous_peer_is_moving(peer))
            return true;
    return false;
}

void rendezvous_drop_claims(struct rendezvous *rv)
{
    struct rv_peer *peer;
    LIST_FOREACH (peer, &rv->peers, link_in_all)
        serves_lapse(peer, "this daemon stopped before the reader confirmed");
}

static void set_trouble(struct rv_route *route, const struct error *why)
{
    verdict_unref(route->trouble);
    route->trouble = why ? verdict_of_error(why) : NULL;
}

static void route_proceed(struct rv_route *route)
{
    set_trouble(route, NULL);
    struct receive *receive;
    struct receive *next;
    TAILQ_FOREACH_SAFE (receive, &route->receives, link_in_route, next)
        receive_proceed(receive);
}

void rendezvous_link_up(struct rv_peer *peer, const struct link_io *io, void *link,
                        const char *transport, uint64_t session)
{
    if (session != peer->session)
        serves_lapse(peer, "the reader's daemon was out of reach for longer than its lease");
    peer->session = session;
    peer->io = io;
    peer->link = link;
    peer->transport = transport;
    settles_resend(peer);
    struct rv_route *route;
    LIST_FOREACH (route, &peer->routes, link_in_peer)
        route_proceed(route);
}

void rendezvous_link_down(struct rv_peer *peer, const struct error *why)
{
    peer->io = NULL;
    peer->is_resetting = false;
    timer_clear(peer->rv, &peer->acknowledge_timer);
    struct rv_route *route;
    LIST_FOREACH (route, &peer->routes, link_in_peer)
        set_trouble(route, why);
    serves_on_link_down(peer);
    struct receive *receive;
    struct receive *next;
    TAILQ_FOREACH_SAFE (receive, &peer->receives, link_in_peer, next)
        receive_on_link_down(receive, why);
}

void rendezvous_on_message(struct rv_peer *peer, const struct wire_message *message)
{
    if (peer->is_resetting)
        return;
    switch (message->type) {
    case WIRE_TENSOR_REQUEST:
    case WIRE_TENSOR_RE_REQUEST:
        serve_on_request(peer, message);
        break;
    case WIRE_SETTLE:
        serve_on_settle(peer, message);
        settles_count_one_seen(peer);
        break;
    case WIRE_META_DATA_UPDATE:
        receive_on_update(peer, message);
        break;
    case WIRE_ERROR_STATUS:
        receive_on_error(peer, message);
        break;
    case WIRE_SETTLED:
        receive_on_settled(peer, message);
        break;
    case WIRE_SETTLE_ACK:
        settles_forget(peer, message->number);
        break;
    case WIRE_PING:
    case WIRE_PONG:
        break;
    }
}

struct rv_route *rendezvous_route_new(struct rendezvous *rv, const char *name)
{
    (void)rv;
    struct rv_route *route = calloc(1, sizeof(*route) + strlen(name) + 1);
    if (route) {
        TAILQ_INIT(&route->receives);
        memcpy(route->name, name, strlen(name) + 1);
    }
    return route;
}

void rendezvous_route_free(struct rv_route *route)
{
    AUDIT(!rendezvous_route_is_wanted(route));
    unbind(route);
    set_trouble(route, NULL);
    free(route);
}

bool rendezvous_route_is_wanted(const struct rv_route *route)
{
    return !TAILQ_EMPTY(&route->receives);
}

void rendezvous_route_bind(struct rv_route *route, struct rv_peer *peer)
{
    if (route->peer == peer)
        return;
    unbind(route);
    route->peer = peer;
    LIST_INSERT_HEAD(&peer->routes, route, link_in_peer);
    if (peer->io)
        route_proceed(route);
}

void rendezvous_route_failed(struct rv_route *route, const struct error *why, enum give_up who)
{
    set_trouble(route, why);
    struct receive *receive;
    struct receive *next;
    TAILQ_FOREACH_SAFE (receive, &route->receives, link_in_route, next) {
        if (receive->state != RECEIVE_UNSENT || receive->attempt.has_asked)
            continue;
        bool has_ended = who == GIVE_UP_ASKED && (receive->asked_boot || receive->required_boot);
        if (has_ended)
            receive_fail_with(receive, why->status, "%s has stopped, and its table is gone: %s",
                              route->name, why->message);
        else if (who == GIVE_UP_ALL || receive->fail_fast)
            receive_fail(receive, verdict_of_error(why));
    }
}
