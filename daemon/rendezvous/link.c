/* Peers and their links. */
#include "daemon/rendezvous/inquiry.h"
#include "daemon/rendezvous/route.h"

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

static bool catch_up_one_serve(struct rv_peer *peer)
{
    struct serve *serve =
        peer->has_serves_behind
            ? serve_in_peer(ordered_at_or_after(&peer->serves, 0, peer->next_serve))
            : NULL;
    peer->has_serves_behind = serve && serve_id(serve) != UINT64_MAX;
    if (!serve)
        return false;
    peer->next_serve = serve_id(serve) + 1;
    serve_catch_up(serve);
    return true;
}

static bool review_one_receive(struct rv_peer *peer)
{
    struct receive *receive = peer->next_receive;
    if (receive) {
        peer->next_receive = TAILQ_NEXT(receive, link_in_peer);
        receive_review(receive);
    } else if (peer->is_forgotten && (receive = TAILQ_FIRST(&peer->receives))) {
        receive_attach(receive, NULL);
    }
    return receive != NULL;
}

static bool step(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct rv_peer *peer = CONTAINER_OF(sweep, struct rv_peer, sweep);
    return settles_forget_one(peer) || settles_resend_one(peer) || catch_up_one_serve(peer) ||
           review_one_receive(peer);
}

static void free_if_forgotten(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct rv_peer *peer = CONTAINER_OF(sweep, struct rv_peer, sweep);
    if (!peer->is_forgotten)
        return;
    LIST_REMOVE(peer, link_in_all);
    cause_unref(peer->loss);
    free(peer);
}

void peer_review_receives(struct rv_peer *peer)
{
    peer->next_receive = TAILQ_FIRST(&peer->receives);
    sweep_queue(peer->rv, &peer->sweep);
}

/* With the link down. */
static void begin_epoch(struct rv_peer *peer)
{
    peer->epoch++;
    peer->has_serves_behind = true;
    peer->next_serve = 0;
    peer->next_receive = TAILQ_FIRST(&peer->receives);
}

static void lapse_claims(struct rv_peer *peer, const char *reason)
{
    begin_epoch(peer);
    peer->lapse_epoch = peer->epoch;
    peer->lapse_reason = reason;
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
    TAILQ_INIT(&peer->unsent_settles);
    peer->sweep = (struct sweep){.step = step, .finish = free_if_forgotten};
    memcpy(peer->name, name, strlen(name) + 1);
    LIST_INSERT_HEAD(&rv->peers, peer, link_in_all);
    return peer;
}

void rendezvous_peer_free(struct rv_peer *peer)
{
    AUDIT(!peer->io);
    while (!LIST_EMPTY(&peer->routes))
        route_unbind_peer(LIST_FIRST(&peer->routes));
    peer->is_forgotten = true;
    lapse_claims(peer, "the reader's daemon has stopped, restarted or stayed out of reach");
    sweep_run(peer->rv, &peer->sweep);
}

bool rendezvous_peer_is_busy(const struct rv_peer *peer)
{
    return !TAILQ_EMPTY(&peer->receives) || !ordered_is_empty(&peer->serves);
}

bool rendezvous_peer_is_moving(const struct rv_peer *peer)
{
    if (!peer->io)
        return false;
    /* Until its first chunk is whole, only the transport knows that a transfer has begun. */
    const struct receive *receive;
    TAILQ_FOREACH (receive, &peer->rv->admission.early, permit.link)
        if (receive->peer == peer && receive->inbound.admitted)
            return true;
    return peer->moving != 0;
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
    LIST_FOREACH (peer, &rv->peers, link_in_all) {
        lapse_claims(peer, "this daemon stopped before the reader confirmed");
        sweep_queue(rv, &peer->sweep);
    }
    rendezvous_finish_sweeps(rv);
}

void rendezvous_peer_set_features(struct rv_peer *peer, uint64_t features)
{
    peer->features = features;
}

void rendezvous_link_up(struct rv_peer *peer, const struct link_io *io, void *link,
                        const char *transport, uint64_t session)
{
    if (session != peer->session)
        lapse_claims(peer, "the reader's daemon was out of reach for longer than its lease");
    peer->session = session;
    peer->inquired_at = 0;
    peer->io = io;
    peer->link = link;
    peer->transport = transport;
    sweep_run(peer->rv, &peer->sweep);
    struct rv_route *route;
    LIST_FOREACH (route, &peer->routes, link_in_peer)
        route_proceed(route);
}

void rendezvous_link_down(struct rv_peer *peer, const struct error *why)
{
    peer->io = NULL;
    peer->is_resetting = peer->is_stalled = false;
    struct rv_route *route;
    LIST_FOREACH (route, &peer->routes, link_in_peer)
        route_set_trouble(route, why);
    settles_on_link_down(peer);
    begin_epoch(peer);
    if (why) {
        cause_unref(peer->loss);
        peer->loss = cause_of_error(why);
        peer->loss_epoch = peer->epoch;
    }
    sweep_run(peer->rv, &peer->sweep);
}

void rendezvous_on_message(struct rv_peer *peer, const struct wire_message *message)
{
    if (peer->is_resetting)
        return;
    admission_on_heard(peer);
    peer->inquired_at = 0;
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
    case WIRE_INQUIRY:
        inquiry_on_message(peer, message);
        break;
    case WIRE_HINT:
        inquiry_on_hint(peer, message);
        break;
    case WIRE_PING:
    case WIRE_PONG:
    case WIRE_TCP_PATH:
        break;
    }
}
